"""/openapi.json"""

import asyncio
from collections.abc import Sequence
from functools import cache

from starlette.responses import Response

from partywall.api.endpoint import Call, Endpoint
from partywall.api.responses import JSONResponse


def with_document(endpoints: Sequence[Endpoint]) -> list[Endpoint]:
    """The endpoints, and one more that describes them all."""

    @cache
    def document() -> dict[str, object]:
        from partywall.api.openapi.document import describe  # late, so that it doesn't delay the start

        return describe(described)

    async def openapi(call: Call, _: object) -> Response:
        """This document."""
        return JSONResponse(await asyncio.to_thread(document))

    described = [*endpoints, Endpoint("/openapi.json", openapi)]
    return described
