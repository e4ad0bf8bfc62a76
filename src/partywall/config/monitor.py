"""The `monitor` section."""

from pydantic import Field, PositiveInt

from partywall.config.section import Section


class MonitorConfig(Section):
    enabled: bool = Field(default=True, description="Whether requests are watched for probing")
    threshold: int = Field(
        default=28,
        ge=4,
        le=10_000,
        description="The score at which a run of probes is flagged: about that many guesses",
    )
    tiny_output: PositiveInt = Field(
        default=8, description="A request is looked at if its client waited for at most this many tokens"
    )
    throttle_rpm: PositiveInt | None = Field(
        default=None, description="Slows a flagged run to this many requests a minute. Unset: alerts only"
    )
