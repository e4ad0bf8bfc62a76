"""One record for each request that was let in, and totals over them."""

from partywall.tenancy.usage.records import Outcome, UsageRecord, write_usage
from partywall.tenancy.usage.report import Period, UsageReport
from partywall.tenancy.usage.totals import Sums

__all__ = ["Outcome", "Period", "Sums", "UsageRecord", "UsageReport", "write_usage"]
