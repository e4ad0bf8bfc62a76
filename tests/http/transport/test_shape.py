import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partywall.http.transport import shape

_TEXT = st.text('\\"[{:,aé')
_JSON = st.recursive(_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner))


def nodes(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(nodes, value.values()))
    return 1 + sum(map(nodes, value)) if isinstance(value, list) else 0


@given(_JSON, st.integers(1, 9))
def test_punctuation_in_strings_is_not_counted(value, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape, "_STEP", step)
        marks = b"".join(shape._punctuation(json.dumps(value).encode()))
    assert len(marks.replace(b",", b"")) == nodes(value)
