"""The weight formats, one to a file, by the name that `quantize` gives them."""

from partywall.engine.kernels.formats.int4 import Int4Matrix
from partywall.engine.kernels.formats.int8 import Int8Matrix
from partywall.engine.kernels.formats.int16 import Int16Matrix
from partywall.engine.kernels.formats.int16_amx import AmxInt16Matrix
from partywall.engine.kernels.formats.stored import StoredMatrix
from partywall.engine.kernels.host import HAS_AMX
from partywall.engine.kernels.matrix import Matrix

FORMATS: dict[str | None, type[Matrix]] = {
    None: StoredMatrix,
    "int16": AmxInt16Matrix if HAS_AMX else Int16Matrix,
    "int8": Int8Matrix,
    "int4": Int4Matrix,
}
