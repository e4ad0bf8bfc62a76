"""The replicas of models that have an upstream. They are this process's own, and live on its event loop."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from partywall.api.served import ServedModel
from partywall.core.errors import InvalidRequest, NotFound

if TYPE_CHECKING:  # a server with no upstream never loads an HTTP client
    from partywall.upstream.backend import Upstream


class Replicas:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._backends = {
            model.name: cast("Upstream", model.backend) for model in models if model.config.upstream
        }

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"model": name, **replica.describe(), "serving": replica.serving}
            for name, backend in self._backends.items()
            for replica in backend.replicas
        ]

    def drain(self, fields: Mapping[str, Any], draining: bool) -> None:
        if fields.keys() != {"url"}:
            raise InvalidRequest("Send the replica's url, and nothing else.", param="url")
        if not any(replica["url"] == fields["url"] for replica in self.describe()):
            raise NotFound("There is no such replica. GET /admin/replicas lists them.", param="url")
        for backend in self._backends.values():
            for replica in backend.replicas:
                if replica.url == fields["url"]:
                    backend.drain(replica, draining)
