"""The one way from a route to a backend."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from partywall.api.exchange import Exchange
from partywall.api.served import ServedModel
from partywall.core.admission import admit
from partywall.core.backend import Generator, Pooler
from partywall.core.jobs import Event, Generation, Pooling
from partywall.core.scope import Narrowing


class Gate:
    async def generate(
        self, exchange: Exchange, model: ServedModel, job: Generation, narrowing: Narrowing
    ) -> AsyncGenerator[Event, None]:
        backend: Generator = model.backend  # type: ignore[assignment]
        async with aclosing(backend.generate(admit(job, backend.capacity))) as events:
            async for event in events:
                yield event

    async def pool(
        self, exchange: Exchange, model: ServedModel, job: Pooling, narrowing: Narrowing
    ) -> Sequence[NDArray[np.float32]]:
        backend: Pooler = model.backend  # type: ignore[assignment]
        return await backend.pool(admit(job, backend.capacity))
