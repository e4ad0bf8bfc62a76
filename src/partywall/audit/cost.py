"""The most that an audit with a fixed plan can send."""

from collections.abc import Sequence
from dataclasses import dataclass

from partywall.audit.cache import SHORT_LENGTHS, most_requests
from partywall.audit.options import Options
from partywall.audit.routes import Route

TOKENS_PER_WORD = 1.25  # room for a template, and for the JSON around tools and schemas
SMALL_REQUESTS = 150  # on one route: finding it, and every check but cache sharing
OVER_LONG_REQUESTS = 3
EVICTION_PROMPTS = 12  # besides the tokens that were asked for


@dataclass(frozen=True)
class Cost:
    requests: int
    input_tokens: int


def count_sharing_checks(routes: Sequence[Route], options: Options) -> int:
    """For one model: the text on each route, and tools and a schema on one route or on each that is named."""
    with_definitions = sum(route.takes_definitions for route in routes)
    return len(routes) + 2 * (with_definitions if options.routes else min(with_definitions, 1))


def most_cost(routes_by_model: Sequence[Sequence[Route]], options: Options) -> Cost:
    assert options.samples
    assert options.prompt_words
    route_count = sum(map(len, routes_by_model))
    checks = sum(count_sharing_checks(routes, options) for routes in routes_by_model)
    requests = checks * most_requests(options.samples, options.primes) + route_count * SMALL_REQUESTS
    if options.evict_tokens:
        requests += len(routes_by_model) * (EVICTION_PROMPTS + options.evict_tokens // SHORT_LENGTHS[-1] + 1)
    requests = options.max_requests or requests
    over_long_words = route_count * OVER_LONG_REQUESTS * (options.over_long_words or 0)
    return Cost(requests, int(TOKENS_PER_WORD * (requests * options.prompt_words + over_long_words)))
