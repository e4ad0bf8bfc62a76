"""What an erasure did on each server's disk. The first release refuses a report with any new key."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("erasures", Column("disk", JSON(none_as_null=True)))
