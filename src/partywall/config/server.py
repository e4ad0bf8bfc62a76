"""The top level of the config file."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, HttpUrl, PositiveInt, model_validator

from partywall.config.disk import DiskCacheConfig
from partywall.config.models import ModelConfig
from partywall.config.monitor import MonitorConfig
from partywall.config.section import Section
from partywall.config.sign_in import OidcConfig, Origin

DEFAULT_DATA_DIR = Path("partywall-data")
DEFAULT_STORE_GRACE = 5.0

# A reload applies these. The other keys need a restart.
RELOADED_KEYS = ("models", "oidc", "cors_origins", "monitor", "drain_timeout", "log_level")


class ServerConfig(Section):
    models: list[ModelConfig] = Field(default=[], description="The models to serve")
    data_dir: Path = Field(
        default=DEFAULT_DATA_DIR,
        description="The folder of the SQLite store, private to its owner. The default is in the current "
        "folder",
    )
    host: str = Field(default="127.0.0.1", description="The address for tenants")
    port: int = Field(default=8000, ge=0, le=65535, description="The port for tenants. 0 picks a free one")
    admin_host: str = Field(
        default="127.0.0.1", description="The address of [the admin port](operations.md#admin-port)"
    )
    admin_port: int = Field(default=8001, ge=0, le=65535, description="The port for the operator")
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Threads of the embedded engine. Unset: the physical cores that the process may use",
    )
    disk_cache: DiskCacheConfig | None = Field(
        default=None, description="Keeps [on disk](disk-cache.md) the pages that embedded decoders evict"
    )
    max_body_bytes: PositiveInt = Field(
        default=16 * 2**20, description="The largest request. A larger one is a 413"
    )
    kept_response_bytes: PositiveInt = Field(
        default=64 * 2**20,
        description="Each tenant's allowance for [kept responses](responses.md#kept-responses)",
    )
    database_url: str | None = Field(
        default=None,
        repr=False,
        description="A PostgreSQL store, for [several servers](operations.md#several-servers). Unset: "
        "SQLite in `data_dir`",
    )
    valkey_url: str | None = Field(
        default=None,
        repr=False,
        description="Valkey or Redis, through which servers share limits and kept responses. Unset: each "
        "process has its own",
    )
    store_grace: float = Field(
        default=DEFAULT_STORE_GRACE,
        ge=0,
        le=3600,
        description="Seconds for which known keys are served while [the store "
        "fails](operations.md#when-something-is-down)",
    )
    tenant_queue: int = Field(
        default=1024,
        ge=0,
        le=100_000,
        description="Requests that may wait under one tenant's concurrency limit",
    )
    drain_timeout: float = Field(
        default=25, ge=0, le=3600, description="Seconds for running requests to finish after SIGTERM"
    )
    log_format: Literal["auto", "json", "text"] = Field(
        default="auto", description="`auto` is text on a terminal, and JSON elsewhere"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least severe events that are logged"
    )
    monitor: MonitorConfig = Field(
        default=MonitorConfig(),
        description="[The probe monitor](probe-monitor.md), which raises alerts about enumeration",
    )
    oidc: OidcConfig | None = Field(
        default=None, description="Lets end users call the API with tokens from your OIDC issuer"
    )
    cors_origins: list[Origin] = Field(
        default=[],
        max_length=1000,
        description="The browser origins that may call the tenants' port, such as `https://app.example.com`",
    )
    otlp_endpoint: HttpUrl | None = Field(
        default=None,
        repr=False,
        description="An OpenTelemetry collector's OTLP/HTTP address, such as `http://localhost:4318`. Needs "
        "`partywall[otel]`",
    )

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.name for model in self.models]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are named {repeated[0]}")
        return self

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.port and (self.host, self.port) == (self.admin_host, self.admin_port):
            raise ValueError(f"port and admin_port are both {self.port}: choose another with --admin-port")
        return self
