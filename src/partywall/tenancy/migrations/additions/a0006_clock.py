"""The latest time that any server has seen, so that no scheduled rotation is ever undone."""

from alembic import op
from sqlalchemy import Column, Double

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    clock = op.create_table("clock", Column("latest", Double, nullable=False))
    op.bulk_insert(clock, [{"latest": 0}])
