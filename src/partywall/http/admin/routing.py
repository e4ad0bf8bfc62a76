"""Finds a route of the admin API or the console."""

from collections.abc import Collection, Mapping
from functools import cache

from starlette.routing import compile_path

from partywall.core.errors import NotFound, WrongMethod

MAX_BODY_BYTES = 2**20
MAX_PREFIX_BODY_BYTES = 16 * 2**20  # it may hold a tenant's whole request

_compile = cache(compile_path)


def find_route(routes: Mapping[str, Collection[str]], path: str, method: str) -> tuple[str, str]:
    """The route, and the name in the path. `routes` has the methods of each."""
    allowed: list[str] = []
    for route, methods in routes.items():
        if match := _compile(route)[0].match(path):  # two do for a prefix that is named explain
            if method in methods:
                return route, match.groupdict().get("name", "")
            allowed += methods
    if allowed:
        raise WrongMethod(f"This route takes {', '.join(allowed)}.")
    raise NotFound("There is no such route.")


def body_limit(route: str) -> int:
    return MAX_PREFIX_BODY_BYTES if "/prefixes" in route else MAX_BODY_BYTES
