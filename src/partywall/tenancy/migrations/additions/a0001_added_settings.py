"""A table for the settings that came after the first release."""

from alembic import op
from sqlalchemy import JSON, Column, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "added_settings",
        Column("tenant", String, primary_key=True),
        Column("settings", JSON, nullable=False),
    )
