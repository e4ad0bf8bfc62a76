"""What is kept of one request."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, cast, select, true

from partywall.core.jobs import Usage
from partywall.tenancy.database import Database
from partywall.tenancy.schema import usage

Outcome = Literal["completed", "aborted", "failed"]


class UsageRecord(NamedTuple):
    """A new field goes last, as programs may read the columns by their place."""

    at_ms: int  # when the request ended
    request_id: str
    tenant: str
    key_id: str
    model: str
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    output_tokens: int
    outcome: Outcome
    cache_write_tokens: int = 0  # of the prompt's
    price: str | None = None  # the model's `Price` at the time, if it had one

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt_tokens, self.cached_tokens, self.output_tokens, self.cache_write_tokens)


def write_usage(database: Database, connection: Connection, records: Sequence[UsageRecord]) -> None:
    """Writing a record twice is harmless, so a batch whose fate is unknown can be sent again."""
    record = database.each([tuple(record) for record in records])
    values = [
        cast(record[index].as_string(), usage.c[name].type) for index, name in enumerate(UsageRecord._fields)
    ]
    # Without a WHERE, SQLite reads ON CONFLICT as part of a join.
    insert = database.insert(usage).from_select(UsageRecord._fields, select(*values).where(true()))
    connection.execute(insert.on_conflict_do_nothing())
