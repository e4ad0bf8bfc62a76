import numpy as np
import pytest

from partywall.engine.kernels.memory import aligned_zeros


def test_running_out_of_addresses_is_a_memory_error():
    with pytest.raises(MemoryError):
        aligned_zeros(2**60, np.uint8)
