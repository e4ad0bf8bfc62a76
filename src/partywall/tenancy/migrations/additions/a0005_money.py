"""Prices on usage records, running totals of those records, and what budgets have reserved.

Triggers keep the totals, so they also count the records of a release that doesn't know of them.
"""

from alembic import op
from sqlalchemy import BigInteger, Column, String

revision = "0005"
down_revision = "0004"

_KEY = ("span", "period", "tenant", "model", "price")
_COUNTS = {  # what one record adds to each
    "requests": "1",
    "prompt_tokens": "{row}.prompt_tokens",
    "cached_tokens": "{row}.cached_tokens",
    "output_tokens": "{row}.output_tokens",
    "aborted": "CASE {row}.outcome WHEN 'aborted' THEN 1 ELSE 0 END",
    "failed": "CASE {row}.outcome WHEN 'failed' THEN 1 ELSE 0 END",
    "cache_write_tokens": "{row}.cache_write_tokens",
}
_SQLITE_PERIODS = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_POSTGRESQL_PERIODS = {"hour": 'YYYY-MM-DD"T"HH24', "day": "YYYY-MM-DD", "month": "YYYY-MM"}
# Those of a large store. With none, SQLite reads every tenant's rows to find one's.
_SQLITE_STATISTICS = (
    "('usage_totals', 'usage_totals', '1000000 333333 10000 2 1 1'), "
    "('usage_totals', 'ix_usage_totals_tenant', '1000000 200 100 2')"
)
_ADDING = f"ON CONFLICT ({', '.join(_KEY)}) DO UPDATE SET " + ", ".join(
    f"{name} = usage_totals.{name} + excluded.{name}" for name in _COUNTS
)


def upgrade() -> None:
    op.add_column("usage", Column("price", String))
    op.create_table(
        "reservations",
        Column("tenant", String, primary_key=True),
        Column("day", String, primary_key=True),
        Column("server", String, primary_key=True),
        Column("amount", String, nullable=False),
    )
    op.create_table(
        "usage_totals",
        *(Column(name, String, primary_key=True) for name in _KEY),
        *(Column(name, BigInteger, nullable=False) for name in _COUNTS),
        sqlite_with_rowid=False,
    )
    op.execute(_add_rows("usage", "hour"))
    op.execute(_add_rows("usage", "day"))
    op.execute(
        "INSERT INTO usage_totals SELECT 'month', substr(period, 1, 7), tenant, model, price, "
        f"{', '.join(f'sum({name})' for name in _COUNTS)} FROM usage_totals WHERE span = 'day' "
        "GROUP BY 2, 3, 4, 5"
    )
    op.create_index("ix_usage_totals_tenant", "usage_totals", ["tenant", "span", "period"])
    if _is_sqlite():
        op.execute("ANALYZE sqlite_master")  # which only makes the table of statistics
        op.execute(f"INSERT INTO sqlite_stat1 VALUES {_SQLITE_STATISTICS}")
        op.execute("ANALYZE sqlite_master")  # and now reads it
        statements = "".join(f"{_add_new_row(span)}; " for span in _SQLITE_PERIODS)
        op.execute(f"CREATE TRIGGER total_usage AFTER INSERT ON usage BEGIN {statements} END")
    else:
        statements = "".join(f"{_add_rows('added', span)} {_ADDING}; " for span in _POSTGRESQL_PERIODS)
        op.execute(
            "CREATE FUNCTION total_usage() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {statements} RETURN NULL; END $$"
        )
        op.execute(
            "CREATE TRIGGER total_usage AFTER INSERT ON usage REFERENCING NEW TABLE AS added "
            "FOR EACH STATEMENT EXECUTE FUNCTION total_usage()"
        )


def _add_new_row(span: str) -> str:
    counts = ", ".join(_COUNTS.values()).format(row="NEW")
    return f"INSERT INTO usage_totals VALUES ({_key('NEW', span)}, {counts}) {_ADDING}"


def _add_rows(table: str, span: str) -> str:
    """In order, so that two servers lock the same rows one after the other, and never deadlock."""
    sums = ", ".join(f"sum({count})" for count in _COUNTS.values()).format(row=table)
    return (
        f"INSERT INTO usage_totals SELECT {_key(table, span)}, {sums} FROM {table} "
        "GROUP BY 2, 3, 4, 5 ORDER BY 2, 3, 4, 5"
    )


def _key(row: str, span: str) -> str:
    if _is_sqlite():
        period = f"strftime('{_SQLITE_PERIODS[span]}', {row}.at_ms / 1000, 'unixepoch')"
    else:
        period = (
            f"to_char(to_timestamp({row}.at_ms / 1000) AT TIME ZONE 'UTC', '{_POSTGRESQL_PERIODS[span]}')"
        )
    tenant = "''" if span == "hour" else f"{row}.tenant"
    return f"'{span}', {period}, {tenant}, {row}.model, coalesce({row}.price, '')"


def _is_sqlite() -> bool:
    return op.get_bind().dialect.name == "sqlite"
