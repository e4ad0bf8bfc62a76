"""JSON replies."""

from typing import Any

import orjson
from starlette.responses import Response

Json = dict[str, Any]


class JSONResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
