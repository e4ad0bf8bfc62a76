"""The top level of the config file."""

from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from partywall.config.models import ModelConfig
from partywall.config.section import Section

DEFAULT_DATA_DIR = Path("partywall-data")


class ServerConfig(Section):
    models: list[ModelConfig] = []
    data_dir: Path = DEFAULT_DATA_DIR
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    admin_port: int = Field(default=8001, ge=0, le=65535)
    threads: int | None = Field(default=None, ge=1, le=1024)
    max_body_bytes: PositiveInt = 16 * 2**20

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.name for model in self.models]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are named {repeated[0]}")
        return self
