"""An explicit vector of floats for Numba, so that the kernels, not the optimiser, fix the order of sums."""

import operator
from collections.abc import Callable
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
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


# Emitters, which tile.py uses too.


def _repeat(element: Any, value: float, width: int) -> Any:
    return ir.VectorType(element, width)([value] * width)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _vector_address(builder: Any, pointer: Any, element: Any, width: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(element, width).as_pointer())


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    one = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), scalar, _INT(0))
    return _shuffle(builder, one, one, [0] * width)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def emit_load(builder: Any, pointer: Any, dtype: Any, width: int) -> Any:
    """Load `width` values and widen them to float32. The pointer's type says how they are stored."""
    floats = ir.VectorType(_FLOAT, width)

    def read(element: Any, count: int) -> Any:
        return builder.load(_vector_address(builder, pointer, element, count), align=1)

    if dtype == types.float32:
        return read(_FLOAT, width)
    if dtype == types.uint16:  # float16
        return builder.fpext(read(ir.HalfType(), width), floats)
    if dtype in (types.int8, types.int16):
        return builder.sitofp(read(ir.IntType(dtype.bitwidth), width), floats)
    if dtype == types.uint32:  # two bfloat16: word i holds values i and i + width / 2
        words = read(_INT, width // 2)
        low = builder.shl(words, _repeat(_INT, 16, width // 2))
        high = builder.and_(words, _repeat(_INT, -1 << 16, width // 2))
        return builder.bitcast(_shuffle(builder, low, high, range(width)), floats)
    raise TypeError(f"no vector is stored as {dtype}")


def emit_store(builder: Any, pointer: Any, dtype: Any, vector: Any) -> None:
    if dtype == types.int16:
        # The sum holds the nearest integer in its low bits. Unlike a conversion, that is defined for a NaN.
        width = vector.type.count
        bits = builder.bitcast(
            builder.fadd(vector, _repeat(_FLOAT, 1.5 * 2**23, width)), ir.VectorType(_INT, width)
        )
        vector = builder.trunc(bits, ir.VectorType(ir.IntType(16), width))
    elif dtype != types.float32:
        raise TypeError(f"no vector is stored as {dtype}")
    builder.store(vector, _vector_address(builder, pointer, vector.type.element, vector.type.count), align=1)


def _lanewise(operands: tuple[Any, ...], emit_vectors: Callable[..., Any]) -> Any:
    """The signature and emitter of an operation on vectors, in which a scalar stands for equal lanes."""
    result = next(operand for operand in operands if isinstance(operand, VectorType))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            arg
            if kind == result
            else emit_splat(builder, context.cast(builder, arg, kind, types.float32), result.width)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        return emit_vectors(builder, *vectors)

    return result(*operands), emit


def _reduction(vector: Any, combine: Callable[..., Any]) -> Any:
    """Folds the upper half of the lanes onto the lower, until one is left."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes,) = args
        while (half := lanes.type.count // 2) > 0:
            halves = [_shuffle(builder, lanes, lanes, range(start, start + half)) for start in (0, half)]
            lanes = combine(builder, *halves)
        return builder.extract_element(lanes, _INT(0))

    return types.float32(vector), emit


def _emit_where_less(builder: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_less, otherwise)


# What kernels call. A width must be a constant.


@intrinsic
def splat(_: Any, value: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0], width.literal_value)

    return VectorType(width.literal_value)(types.float32, width), emit


@intrinsic
def load(_: Any, pointer: Any, offset: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, builder.gep(args[0], [args[1]]), pointer.dtype, width.literal_value)

    return VectorType(width.literal_value)(pointer, types.int64, width), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, builder.gep(args[0], [args[1]]), pointer.dtype, args[2])

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""
    return _lanewise((a, b, c), emit_fma)


@intrinsic
def where_less(_: Any, a: Any, b: Any, if_less: Any, otherwise: Any) -> Any:
    """A NaN in `a` or `b` chooses `otherwise`."""
    return _lanewise((a, b, if_less, otherwise), _emit_where_less)


@intrinsic
def shift_into_exponent(_: Any, vector: Any) -> Any:
    """The floats whose exponent fields are the low bits of `vector`'s."""

    def emit(builder: Any, lanes: Any) -> Any:
        bits = builder.bitcast(lanes, ir.VectorType(_INT, vector.width))
        return builder.bitcast(builder.shl(bits, _repeat(_INT, 23, vector.width)), lanes.type)

    return _lanewise((vector,), emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return _reduction(vector, ir.IRBuilder.fadd)


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    return _reduction(vector, lambda builder, a, b: _emit_where_less(builder, a, b, b, a))


def _define_operator(symbol: Any, instruction: Callable[..., Any]) -> None:
    apply = intrinsic(lambda _, a, b: _lanewise((a, b), instruction))

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the very signature of the lambda
        return (lambda a, b: apply(a, b)) if VectorType in (type(a), type(b)) else None

    overload(symbol)(choose)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
