"""Requests and tokens a minute, and requests at once."""

from partywall.tenancy.limits.limiter import Limiter, Permit

__all__ = ["Limiter", "Permit"]
