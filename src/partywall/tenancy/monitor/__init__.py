"""Notices a tenant or an end user that tests guesses against the cache. Nothing here does I/O."""

from partywall.tenancy.monitor.alerts import Alert, Observation, Pattern
from partywall.tenancy.monitor.monitor import ProbeMonitor

__all__ = ["Alert", "Observation", "Pattern", "ProbeMonitor"]
