"""Usage records, put straight into a store."""

from partywall.tenancy.usage import write_usage


def write_records(store, records):
    with store.database.write() as connection:
        write_usage(store.database, connection, records)
