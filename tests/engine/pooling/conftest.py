from contextlib import closing

import pytest

from partywall.cli._models import ModelLoader
from partywall.config.models import ModelConfig


@pytest.fixture
def load():
    """Loads a model in this process, where a test can reach its lane."""
    with closing(ModelLoader(store=None, threads=2, alert=print)) as loader:
        yield lambda source, **settings: loader.load(ModelConfig(source=str(source), **settings))
