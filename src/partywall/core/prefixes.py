"""Page keys, and the barrier between a shared prefix and the private text after it."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

PUBLIC_ROOT = sha256(b"partywall shared prefix").digest()
COUNTED_PAGE_TOKENS = 16  # the embedded engine's page, in which every backend's `pinned_tokens` is counted


@dataclass(frozen=True, slots=True)
class SharedPrefix:
    ids: tuple[int, ...] = field(repr=False)
    audience: frozenset[str] | None = None  # None is every tenant


def page_keys(parent: bytes, ids: Sequence[int], page_size: int) -> Iterator[bytes]:
    """A key for each whole page of `ids`. Each covers its page and everything before it."""
    for end in range(page_size, len(ids) + 1, page_size):
        parent = sha256(parent + array("I", ids[end - page_size : end]).tobytes()).digest()
        yield parent


def barrier(scope_digest: bytes, shared_keys: Sequence[bytes]) -> bytes:
    """The parent of a request's first private page."""
    return sha256(b"barrier" + scope_digest + (shared_keys[-1] if shared_keys else PUBLIC_ROOT)).digest()


class SharedPages:
    """The pages of the declared prefixes, and who may read each. Prefixes that nest have pages in common."""

    def __init__(self, prefixes: Iterable[SharedPrefix], page_size: int) -> None:
        self._page_size = page_size
        self._readers: dict[bytes, set[str | None]] = {}  # None stands for every tenant
        for prefix in prefixes:
            for key in page_keys(PUBLIC_ROOT, prefix.ids, page_size):
                readers = self._readers.setdefault(key, set())
                readers.update([None] if prefix.audience is None else prefix.audience)

    def __len__(self) -> int:
        return len(self._readers)

    def __contains__(self, key: bytes) -> bool:
        return key in self._readers

    def match(self, ids: Sequence[int], names: Iterable[str]) -> list[bytes]:
        """The keys of the leading pages of `ids` that someone who goes by any of `names` may read."""
        reader = {None, *names}
        keys = []
        for key in page_keys(PUBLIC_ROOT, ids, self._page_size):
            if reader.isdisjoint(self._readers.get(key, ())):
                break
            keys.append(key)
        return keys
