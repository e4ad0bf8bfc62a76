"""All that a protocol may ask for."""

from functools import partial

from partywall.serving.catalog import Catalog
from partywall.serving.chat import Chat
from partywall.serving.completions import Completions
from partywall.serving.gate import Gate
from partywall.serving.kept import KeptResponses
from partywall.serving.pooling import PoolingService
from partywall.serving.statements import Statements
from partywall.serving.tokenizing import Tokenizing
from partywall.tenancy.service import Tenancy


class Serving:
    """The gate is not among its members: only the services pass it."""

    def __init__(self, catalog: Catalog, tenancy: Tenancy) -> None:
        gate = Gate(tenancy)
        self.catalog = catalog
        self.chat = Chat(catalog, gate)
        self.completions = Completions(catalog, gate)
        self.pooling = PoolingService(catalog, gate)
        self.tokenizing = Tokenizing(gate)
        self.statements = Statements(tenancy)
        self.kept = partial(KeptResponses, tenancy.shelf)
