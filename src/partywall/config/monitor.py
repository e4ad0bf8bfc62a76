"""The `monitor` section."""

from pydantic import Field, PositiveInt

from partywall.config.section import Section


class MonitorConfig(Section):
    enabled: bool = True
    threshold: int = Field(default=28, ge=4, le=10_000)  # the score at which a run of probes is flagged
    tiny_output: PositiveInt = 8  # a prompt with a larger max_tokens is not looked at
    throttle_rpm: PositiveInt | None = None  # None: alert only
