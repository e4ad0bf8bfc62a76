import pytest

from tests.tools.families import byte_tokenizer


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("bytes"))
