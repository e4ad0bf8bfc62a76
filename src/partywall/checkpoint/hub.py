"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its small files."""

import json
import sys
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from partywall.core.errors import SetupError

SETTINGS_FILES = [
    "*.json",
    "*.jinja",
    "artifact.metadata",
    "tiktoken.model",
    "tokenization_*.py",
    "vocab.txt",
]
WEIGHT_FILES = ["model*.safetensors", "*/model.safetensors"]
# Where a multimodal config keeps its language model's. One may hold another, as in Qwen's Omni models.
_NESTED_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")

AS_A_PROVIDER = (
    "let vLLM render and tokenize, with a `provider` that has `isolation: cache_salt` in place of `source`"
)


@dataclass(frozen=True)
class Checkpoint:
    source: str
    folder: Path
    commit: str | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if not config and (self.folder / "params.json").exists():
            raise SetupError(
                f"{self.source} is in Mistral's own format, with no config.json: {AS_A_PROVIDER}"
            )
        if not isinstance(config, dict) or not config:
            raise SetupError(f"{self.source} has no config.json, so it is not a Transformers checkpoint")
        return config

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint nests."""
        merged, level = dict(self.config), self.config
        while inner := [level[key] for key in _NESTED_TEXT_CONFIGS if isinstance(level.get(key), dict)]:
            level = inner[0]
            merged |= {key: value for key, value in level.items() if value is not None}
        return merged

    @property
    def vocab_size(self) -> int | None:
        """None if the config leaves it to its class's default, as Gemma 3's does."""
        size = self.text_config.get("vocab_size") or self.text_config.get("padded_vocab_size")
        return size if isinstance(size, int) else None

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or ["none named"])[0])

    @property
    def revision(self) -> str:
        """The same for every process that loads this checkpoint."""
        return self.commit or sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()

    @property
    def longest_window(self) -> int | None:
        """YaRN is often switched on without raising `max_position_embeddings`, which it outreaches."""
        window: int | None = self.text_config.get("max_position_embeddings")
        rope = self.text_config.get("rope_scaling") or self.text_config.get("rope_parameters") or {}
        if window and rope.get("rope_type", rope.get("type")) == "yarn":
            return max(
                window, int(rope.get("original_max_position_embeddings", window) * (rope.get("factor") or 1))
            )
        return window

    @property
    def eos_ids(self) -> frozenset[int]:
        sources = (self.config, self.text_config, self.read_json("generation_config.json"))
        found = [settings.get("eos_token_id") for settings in sources]
        return frozenset(
            n for ids in found if ids is not None for n in (ids if isinstance(ids, list) else [ids])
        )

    def fetch_weights(self) -> None:
        """For one that was found without them. A folder has its own."""
        if self.commit:
            _download(self.source, self.commit, WEIGHT_FILES)

    def read_json(self, name: str) -> Any:
        """The parsed file, or an empty dict if the checkpoint has none of that name."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise SetupError(f"can't read {name} of {self.source}: {error}") from None


def find_checkpoint(source: str, revision: str | None = None, *, weights: bool = True) -> Checkpoint:
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(f"{source} is a folder, which has no revisions: remove `revision`")
        return Checkpoint(source, folder)
    if source.startswith((".", "/", "~")) or folder.exists():
        raise SetupError(f"{source} is not a folder: give a checkpoint's folder, or its name on the hub")
    folder = _download(source, revision, SETTINGS_FILES + WEIGHT_FILES if weights else SETTINGS_FILES)
    return Checkpoint(source, folder, commit=folder.name)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=_commit(name, revision), allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and the disk's
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"can't download {name} ({cause}): check the name and the network, set HF_TOKEN if the model "
            "is gated, or give a folder"
        ) from None


def _commit(name: str, revision: str | None) -> str | None:
    """The commit whose config.json is served. A mirror's index can name a newer one than it holds."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except RemoteEntryNotFoundError:
        return revision
