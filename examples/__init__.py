"""The example environments. They ship as `rollyard.examples`, from where `rollyard init` copies them."""
