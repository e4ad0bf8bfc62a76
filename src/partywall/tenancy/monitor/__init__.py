"""Notices a tenant or an end user that tests guesses against the cache. Nothing here does I/O."""

from partywall.tenancy.monitor.alerts import Alert, Observation, Pattern
from partywall.tenancy.monitor.monitor import ProbeMonitor
from partywall.tenancy.monitor.patience import Patience

__all__ = ["Alert", "Observation", "Patience", "Pattern", "ProbeMonitor"]
