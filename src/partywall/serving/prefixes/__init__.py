"""Shared prefixes while the server runs: their room, their upkeep, and what an operator can do to them."""
