"""Sealed records that a tenant keeps for a while, within an allowance of its own. None reaches the store."""

from partywall.tenancy.kept.sealing import Sealer
from partywall.tenancy.kept.shelf import LocalShelf, Shelf

__all__ = ["Sealer", "Shelf", "open_shelf"]


def open_shelf(valkey_url: str | None, allowance: int) -> Shelf:
    """`allowance` is in bytes, for each tenant."""
    if valkey_url is None:
        return LocalShelf(allowance)
    from partywall.tenancy.kept.shared import SharedShelf  # late, since its client is an extra

    return SharedShelf(valkey_url, allowance)
