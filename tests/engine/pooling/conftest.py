from contextlib import closing

import pytest

from partywall.backends import Backends
from partywall.config.models import ModelConfig
from partywall.serving.loading import load_model


@pytest.fixture
def load():
    """Loads a model in this process, where a test can reach its lane."""
    with closing(Backends(store=None, threads=2, alert=print)) as backends:
        yield lambda source, **settings: load_model(ModelConfig(source=str(source), **settings), backends)
