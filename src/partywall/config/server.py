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
    models: list[ModelConfig] = []
    data_dir: Path = DEFAULT_DATA_DIR
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    admin_host: str = "127.0.0.1"
    admin_port: int = Field(default=8001, ge=0, le=65535)
    threads: int | None = Field(default=None, ge=1, le=1024)
    disk_cache: DiskCacheConfig | None = None
    max_body_bytes: PositiveInt = 16 * 2**20
    kept_response_bytes: PositiveInt = 64 * 2**20  # for each tenant
    database_url: str | None = Field(default=None, repr=False)  # PostgreSQL; None is SQLite in data_dir
    valkey_url: str | None = Field(
        default=None, repr=False
    )  # None keeps limits and responses in this process
    store_grace: float = Field(default=DEFAULT_STORE_GRACE, ge=0, le=3600)
    tenant_queue: int = Field(default=1024, ge=0, le=100_000)  # requests waiting under a concurrency limit
    drain_timeout: float = Field(default=25, ge=0, le=3600)
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    monitor: MonitorConfig = MonitorConfig()
    oidc: OidcConfig | None = None
    cors_origins: list[Origin] = Field(default=[], max_length=1000)
    otlp_endpoint: HttpUrl | None = Field(default=None, repr=False)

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
