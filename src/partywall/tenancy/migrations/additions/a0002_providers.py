"""What providers need: a count of the tokens written to their caches, and their verifications."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, String

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # With a default, so that a release which doesn't know the column can still add rows.
    op.add_column("usage", Column("cache_write_tokens", BigInteger, nullable=False, server_default="0"))
    op.create_table(
        "passes",
        Column("name", String, primary_key=True),
        Column("evidence", JSON, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
