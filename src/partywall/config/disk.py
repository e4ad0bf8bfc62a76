"""The `disk_cache` section."""

from pathlib import Path

from pydantic import ByteSize, Field, ValidationInfo, field_validator

from partywall.config.section import Section


class DiskCacheConfig(Section):
    path: Path = Field(description="The cache's folder, on a local disk")
    size: ByteSize = Field(
        gt=0, le=2**50, description="The most that all embedded decoders together keep there, such as `20GiB`"
    )

    @field_validator("path", mode="before")
    @classmethod
    def _is_a_name(cls, path: object) -> object:
        if isinstance(path, str) and not (path.strip() and path.isprintable()):
            raise ValueError("give a folder, such as /var/cache/partywall")
        return path

    @field_validator("path")
    @classmethod
    def _beside_the_config_file(cls, path: Path, info: ValidationInfo) -> Path:
        folder: Path = (info.context or {}).get("folder", Path())
        try:
            return folder / path.expanduser()
        except RuntimeError:
            raise ValueError(f"there is no home folder {path.parts[0]}") from None
