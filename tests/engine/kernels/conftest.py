import pytest

from partywall.engine.kernels.program import Team


@pytest.fixture(scope="package")
def teams():
    both = Team(1), Team(3)
    yield both
    for team in both:
        team.close()
