"""Holds each tenant to its budget, on every server that shares the store.

What a tenant has used of its budget is the cost of its usage records in the period, plus its reservations.
A reservation is in the store before its request starts, and leaves in the transaction that brings the
request's record. So a server that dies leaves its reservations standing, and no moment counts one twice.
"""

from partywall.tenancy.budgets.balances import Balance, read_balances
from partywall.tenancy.budgets.ledger import Hold, Ledger

__all__ = ["Balance", "Hold", "Ledger", "read_balances"]
