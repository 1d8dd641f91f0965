"""Alembic's migrations. A released one never changes: add the next, and raise `database.REVISION`."""
