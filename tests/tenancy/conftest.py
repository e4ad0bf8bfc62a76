from contextlib import closing

import pytest

from partywall.tenancy.store import Store


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    return None if request.param == "sqlite" else request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def any_store(tmp_path, database_url):
    with closing(Store.open(tmp_path / "data", database_url)) as store:
        yield store
