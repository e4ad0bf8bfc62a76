"""The first tables."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, LargeBinary, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    counter = op.create_table("revision", Column("value", BigInteger, nullable=False))
    op.bulk_insert(counter, [{"value": 0}])
    op.create_table(
        "tenants",
        Column("name", String, primary_key=True),
        Column("status", String, nullable=False),
        Column("settings", JSON, nullable=False),
        Column("secret", LargeBinary, nullable=False),
        Column("epoch", BigInteger, nullable=False),
        Column("rotated_at", Double, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revision", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "keys",
        Column("id", String, primary_key=True),
        Column("digest", LargeBinary, nullable=False),
        Column("kind", String, nullable=False),
        Column("tenant", String, index=True),
        Column("label", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double),
        Column("revoked_at", Double),
        Column("last_used_at", Double),
        Column("revision", BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "audit_log",
        Column("revision", BigInteger, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("tenant", String),
        Column("detail", JSON, nullable=False),
    )
    op.create_table(
        "usage",
        Column("at_ms", BigInteger, primary_key=True),
        Column("request_id", String, primary_key=True),
        Column("tenant", String, nullable=False),
        Column("key_id", String, nullable=False),
        Column("model", String, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("cached_tokens", BigInteger, nullable=False),
        Column("output_tokens", BigInteger, nullable=False),
        Column("outcome", String, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "alerts",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("at", Double, nullable=False, index=True),
        Column("kind", String, nullable=False),
        Column("tenant", String),
        Column("user", String),
        Column("model", String),
        Column("message", String, nullable=False),
        Column("evidence", JSON, nullable=False),
    )
    op.create_table(
        "leases",
        Column("name", String, primary_key=True),
        Column("holder", String, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "erasures",
        Column("tenant", String, primary_key=True),
        Column("server", String, primary_key=True),
        Column("report", JSON(none_as_null=True)),
    )
