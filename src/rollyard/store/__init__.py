"""What Rollyard keeps on disk."""
