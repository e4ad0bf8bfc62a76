"""The one rule for a request's fields: each is honoured, or ignored and named, or refused with the others."""

from collections.abc import Mapping, Sequence

from partywall.core.errors import InvalidRequest

MAX_NAMED_FIELDS = 32  # ignored ones, and as many refused


class FieldReport:
    """What one request's fields came to. The gate lets no request through that has a refused one.

    Below the protocols, a field goes by its name in OpenAI's chat API. `spellings` has the names that this
    request's own protocol uses instead.
    """

    def __init__(self) -> None:
        self.spellings: Mapping[str, str] = {}
        self.ignored: list[str] = []
        self.ignored_more = False  # than are named
        self.takes_images = False  # whether its model does
        self.signatures: set[str] = set()  # its fields that only a provider can honour
        self._refusals: list[InvalidRequest] = []

    @property
    def has_refusals(self) -> bool:
        return bool(self._refusals)

    def spelling(self, name: str) -> str:
        return self.spellings.get(name, name)

    def ignore(self, name: str) -> None:
        if name in self.ignored:
            return
        if len(self.ignored) < MAX_NAMED_FIELDS:
            self.ignored.append(name)
        else:
            self.ignored_more = True

    def refuse(self, name: str, message: str, code: str | None = "unsupported_parameter") -> None:
        if len(self._refusals) <= MAX_NAMED_FIELDS:
            self._refusals.append(InvalidRequest(message, param=name, code=code))

    def refuse_media(self, name: str, kind: str) -> None:
        taken = "text and images" if self.takes_images else "text"
        self.refuse(name, f"{name}: this model takes no {kind}, only {taken}.")

    def ignore_signatures(self) -> None:
        for name in sorted(self.signatures):
            self.ignore(name)

    def raise_refusals(self) -> None:
        if self._refusals:
            raise all_in_one(self._refusals)

    def with_refusals(self, error: InvalidRequest) -> InvalidRequest:
        """An error that came first, told along with the refused fields, which may well be its cause."""
        if any(refusal.param == error.param for refusal in self._refusals):
            return all_in_one(self._refusals)
        error.param = error.param and self.spelling(error.param)
        return all_in_one([*self._refusals, error]) if self._refusals else error


def all_in_one(refusals: Sequence[InvalidRequest]) -> InvalidRequest:
    """It has the `param` and the `code` of the first."""
    sentences = [str(refusal) for refusal in refusals[:MAX_NAMED_FIELDS]]
    if len(refusals) > MAX_NAMED_FIELDS:
        sentences.append("There are more.")
    return InvalidRequest(" ".join(sentences), param=refusals[0].param, code=refusals[0].code)
