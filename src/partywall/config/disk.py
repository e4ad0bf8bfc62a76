"""The `disk_cache` section."""

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field, ValidationInfo, field_validator

from partywall.config.section import Section


class DiskCacheConfig(Section):
    path: Path
    size: Annotated[ByteSize, Field(gt=0, le=2**50)]  # for all embedded decoders together

    @field_validator("path")
    @classmethod
    def _beside_the_config_file(cls, path: Path, info: ValidationInfo) -> Path:
        folder: Path = (info.context or {}).get("folder", Path())
        return folder / path.expanduser()
