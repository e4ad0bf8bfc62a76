"""The store's tables as they are now. Each change to them needs a migration. Times are Unix time."""

from sqlalchemy import JSON, BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, String, Table

# There are two histories. An earlier release refuses a store that is ahead of it in the first, so a table
# that such a release can do without is added in the second, and both releases can share one store.
HEAD = "0001"
ADDITIONS_HEAD = "0006"

metadata = MetaData()

_Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only an INTEGER key by itself

# One row, which every change increments first. That puts changes in one order on any database, and lets
# a server fetch just the tenants and keys whose revision is newer than its own.
revision = Table("revision", metadata, Column("value", BigInteger, nullable=False))

tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    Column("status", String, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("secret", LargeBinary, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Column("rotated_at", Double, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
)

# The settings that the first release doesn't know, and would refuse in `tenants`. A tenant may have no row.
added_settings = Table(
    "added_settings",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("settings", JSON, nullable=False),
)

keys = Table(
    "keys",
    metadata,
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

audit_log = Table(
    "audit_log",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("actor", String, nullable=False),
    Column("action", String, nullable=False),
    Column("tenant", String),
    Column("detail", JSON, nullable=False),
)

usage = Table(
    "usage",
    metadata,
    Column("at_ms", BigInteger, primary_key=True),
    Column("request_id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("key_id", String, nullable=False),
    Column("model", String, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("outcome", String, nullable=False),
    Column("cache_write_tokens", BigInteger, nullable=False, server_default="0"),
    Column("price", String),
    sqlite_with_rowid=False,
)

USAGE_COUNTS = (
    *("requests", "prompt_tokens", "cached_tokens", "output_tokens"),
    *("aborted", "failed", "cache_write_tokens"),
)

# Triggers add each usage record to its month and its day, and to its hour, where the tenant is "".
usage_totals = Table(
    "usage_totals",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("span", "period", "tenant", "model", "price")),
    *(Column(name, BigInteger, nullable=False) for name in USAGE_COUNTS),
    Index("ix_usage_totals_tenant", "tenant", "span", "period"),
    sqlite_with_rowid=False,
)

# All that one server holds of a tenant's budget for the requests of one day. The amount is a decimal.
reservations = Table(
    "reservations",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("day", String, primary_key=True),
    Column("server", String, primary_key=True),
    Column("amount", String, nullable=False),
)

clock = Table("clock", metadata, Column("latest", Double, nullable=False))  # one row

alerts = Table(
    "alerts",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("at", Double, nullable=False),
    Column("kind", String, nullable=False),
    Column("tenant", String),
    Column("user", String),
    Column("model", String),
    Column("message", String, nullable=False),
    Column("evidence", JSON, nullable=False),
    Index("ix_alerts_at", "at"),
)

leases = Table(
    "leases",
    metadata,
    Column("name", String, primary_key=True),
    Column("holder", String, nullable=False),
    Column("expires_at", Double, nullable=False),
)

passes = Table(
    "passes",
    metadata,
    Column("name", String, primary_key=True),
    Column("evidence", JSON, nullable=False),
    Column("expires_at", Double, nullable=False),
)

# A null audience is every tenant. The content comes last, so that SQLite reads the rest without it.
prefixes = Table(
    "prefixes",
    metadata,
    Column("name", String, primary_key=True),
    Column("model", String, nullable=False),
    Column("audience", JSON(none_as_null=True)),
    Column("tokens", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("content", JSON, nullable=False),
)

model_reports = Table(
    "model_reports",
    metadata,
    Column("server", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("report", JSON, nullable=False),
)

# What each server did about a tenant's erasure. The report is null until the server has done it.
erasures = Table(
    "erasures",
    metadata,
    Column("tenant", String, primary_key=True),
    Column("server", String, primary_key=True),
    Column("report", JSON(none_as_null=True)),
    Column("disk", JSON(none_as_null=True)),  # apart, since the first release refuses a report with a new key
)
