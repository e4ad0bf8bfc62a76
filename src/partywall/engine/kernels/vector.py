"""An explicit vector for Numba, so that the kernels, not the optimiser, fix the order of sums.

Its lanes are floats, or 32-bit words: an integer sum, two int16 or four int8.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from partywall.engine.kernels.compiler import call, intrinsic
from partywall.engine.kernels.host import HAS_FMA

Vector = Any

_FLOAT = ir.FloatType()
_INT = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, width: int, dtype: Any = types.float32) -> None:
        """`dtype` is what the lanes are read from: int32 stays as it is, and all else becomes float32."""
        self.width, self.lane = width, types.int32 if dtype == types.int32 else types.float32
        super().__init__(f"Vector({width}, {self.lane})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.lane).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.width))


# Emitters, from which other modules make intrinsics of their own.


def repeat(element: Any, value: float, width: int) -> Any:
    return ir.VectorType(element, width)([value] * width)


def emit_shuffle(builder: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """The given lanes of `first`, followed by `second`."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(_INT, len(chosen))(chosen))


def emit_as_integers(builder: Any, vector: Any, bits: int) -> Any:
    """The same bits, as integers of that size."""
    lane_bits = 32 if vector.type.element == _FLOAT else vector.type.element.width
    return builder.bitcast(vector, ir.VectorType(ir.IntType(bits), vector.type.count * lane_bits // bits))


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT(0))
    return emit_shuffle(builder, one, [0] * width)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def emit_read(builder: Any, pointer: Any, element: Any, count: int) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def emit_load(builder: Any, pointer: Any, dtype: Any, width: int) -> Any:
    """Load `width` values, and widen all but words to float32. `dtype` says how they are stored."""
    floats = ir.VectorType(_FLOAT, width)
    if dtype == types.float32:
        return emit_read(builder, pointer, _FLOAT, width)
    if dtype == types.int32:
        return emit_read(builder, pointer, _INT, width)
    if dtype == types.uint16:  # float16
        return builder.fpext(emit_read(builder, pointer, ir.HalfType(), width), floats)
    if dtype in (types.int8, types.int16):
        return builder.sitofp(emit_read(builder, pointer, ir.IntType(dtype.bitwidth), width), floats)
    if dtype == types.uint32:  # two bfloat16: word i holds values i and i + width / 2
        words = emit_read(builder, pointer, _INT, width // 2)
        low = builder.shl(words, repeat(_INT, 16, width // 2))
        high = builder.and_(words, repeat(_INT, -1 << 16, width // 2))
        return builder.bitcast(emit_shuffle(builder, low, range(width), high), floats)
    raise TypeError(f"no vector is stored as {dtype}")


def emit_store(builder: Any, pointer: Any, dtype: Any, vector: Any) -> None:
    if dtype in (types.int8, types.int16):
        # The sum holds the nearest integer in its low bits. Unlike a conversion, that is defined for a NaN.
        width = vector.type.count
        bits = emit_as_integers(builder, builder.fadd(vector, repeat(_FLOAT, 1.5 * 2**23, width)), 32)
        vector = builder.trunc(bits, ir.VectorType(ir.IntType(dtype.bitwidth), width))
    elif dtype != (types.float32 if vector.type.element == _FLOAT else types.int32):
        raise TypeError(f"{vector.type} is not stored as {dtype}")
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def lanewise(operands: tuple[Any, ...], emit_vectors: Callable[..., Any]) -> Any:
    """The signature and emitter of an operation on vectors, in which a scalar stands for equal lanes."""
    result = next(operand for operand in operands if isinstance(operand, VectorType))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg
            if kind == result
            else emit_splat(builder, context.cast(builder, arg, kind, result.lane), result.width)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit_vectors(builder, *vectors)

    return result(*operands), emit


def _reduction(vector: Any, combine: Callable[..., Any]) -> Any:
    """Folds the upper half of the lanes onto the lower, until one is left."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes,) = args
        while (half := lanes.type.count // 2) > 0:
            halves = [emit_shuffle(builder, lanes, range(start, start + half)) for start in (0, half)]
            lanes = combine(builder, *halves)
        return builder.extract_element(lanes, _INT(0))

    return types.float32(vector), emit


def _emit_where_less(builder: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_less, otherwise)


def _emit_larger_size(builder: Any, a: Any, b: Any) -> Any:
    """Without their signs, the bits of floats sort as the floats do, with infinity and then NaN on top."""
    unsigned = repeat(_INT, 2**31 - 1, a.type.count)
    first, second = (builder.and_(emit_as_integers(builder, lanes, 32), unsigned) for lanes in (a, b))
    return builder.bitcast(builder.select(builder.icmp_signed("<", first, second), second, first), a.type)


# What kernels call. A width must be a constant.


@intrinsic
def splat(_: Any, value: Any, width: Any) -> Any:
    vector = VectorType(width.literal_value, value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], vector.width)

    return vector(vector.lane, width), emit


@intrinsic
def load(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, builder.gep(args[0], [args[1]]), pointer.dtype, width.literal_value)

    return VectorType(width.literal_value, pointer.dtype)(pointer, types.int64, width), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), pointer.dtype, args[2])

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def stored_bytes(_: Any, pointer: Any, width: Any) -> Any:
    """How many bytes `load` reads, as a constant."""
    size = 2 if pointer.dtype == types.uint32 else pointer.dtype.bitwidth // 8
    count = size * width.literal_value
    return types.int64(pointer, width), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def to_floats(_: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], ir.VectorType(_FLOAT, words.width))

    return VectorType(words.width)(words), emit


@intrinsic
def keep_first(_: Any, vector: Any, count: Any, otherwise: Any) -> Any:
    """The first `count` lanes, and then `otherwise`, a vector or a scalar, whatever the other lanes hold."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = ir.VectorType(_INT, vector.width)(list(range(vector.width)))
        is_kept = builder.icmp_signed("<", numbers, emit_splat(builder, args[1], vector.width))
        rest = args[2] if otherwise == vector else emit_splat(builder, args[2], vector.width)
        return builder.select(is_kept, args[0], rest)

    return vector(vector, types.int32, vector if otherwise == vector else vector.lane), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return lanewise((a, b, c), emit_fma)


@intrinsic
def where_less(_: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    """A NaN in `a` or `b` chooses `otherwise`."""
    return lanewise((a, b, if_less, otherwise), _emit_where_less)


@intrinsic
def absolute(_: Any, vector: Any) -> Any:
    name = f"llvm.fabs.v{vector.width}f32"
    return lanewise((vector,), lambda builder, lanes: call(builder, name, lanes.type, lanes))


@intrinsic
def larger_size(_: Any, a: Any, b: Any) -> Any:
    """The larger of |a| and |b|, or a NaN if either is one."""
    return lanewise((a, b), _emit_larger_size)


@intrinsic
def shift_into_exponent(_: Any, vector: Any) -> Any:
    """The floats whose exponent fields are the low bits of `vector`'s."""

    def emit(builder: Any, lanes: Any) -> Any:
        bits = emit_as_integers(builder, lanes, 32)
        return builder.bitcast(builder.shl(bits, repeat(_INT, 23, vector.width)), lanes.type)

    return lanewise((vector,), emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return _reduction(vector, ir.IRBuilder.fadd)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return _reduction(vector, lambda builder, a, b: _emit_where_less(builder, a, b, b, a))


@intrinsic
def largest_size(_: Any, vector: Any) -> Any:
    return _reduction(vector, _emit_larger_size)


def _define_operator(symbol: Any, instruction: Callable[..., Any], lane: Any = types.float32) -> None:
    apply = intrinsic(lambda _, a, b: lanewise((a, b), instruction))

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the very signature of the lambda
        is_ours = any(isinstance(operand, VectorType) and operand.lane == lane for operand in (a, b))
        return (lambda a, b: apply(a, b)) if is_ours else None

    overload(symbol)(choose)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.add, ir.IRBuilder.add, types.int32)
_define_operator(operator.lshift, ir.IRBuilder.shl, types.int32)
_define_operator(operator.rshift, ir.IRBuilder.lshr, types.int32)
_define_operator(operator.and_, ir.IRBuilder.and_, types.int32)
