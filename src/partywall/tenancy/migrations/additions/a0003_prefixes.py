"""Shared prefixes that are declared while servers run, and what each server says of its models."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, String

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "prefixes",
        Column("name", String, primary_key=True),
        Column("model", String, nullable=False),
        Column("audience", JSON(none_as_null=True)),
        Column("tokens", BigInteger, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("revision", BigInteger, nullable=False),
        Column("content", JSON, nullable=False),
    )
    op.create_table(
        "model_reports",
        Column("server", String, primary_key=True),
        Column("model", String, primary_key=True),
        Column("report", JSON, nullable=False),
    )
