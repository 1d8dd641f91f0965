"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "versions",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("project", "name")),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("digest", "created")),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("manifest", "packages")),
        sa.Column("deleted", sa.Text),
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("hash", sa.Text, nullable=False, unique=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "created")),
        sa.Column("projects", sa.JSON, nullable=False),
        sa.Column("write", sa.Boolean, nullable=False),
        sa.Column("revoked", sa.Text),
    )
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("project", "model")),
        sa.Column("name", sa.Text, index=True),
        sa.Column("state", sa.Text, nullable=False, index=True),
        sa.Column("queued", sa.Float, nullable=False),
    )
    op.create_table(
        "run_envs",
        sa.Column("run", sa.Text, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("env", sa.Text, primary_key=True, index=True),
    )
