"""Each processor's instructions for integer products.

A 32-bit word holds two int16 or four int8. A dot multiplies the integers of one word by those of another,
and adds the products to a 32-bit sum. Those sums are exact, so every processor gets the same ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from llvmlite import binding, ir

from partywall.engine.kernels import host
from partywall.engine.kernels.compiler import call
from partywall.engine.kernels.vector import emit_as_integers, emit_shuffle, repeat


@dataclass(frozen=True)
class Dot:
    name: str
    instruction: Callable[[Any, Any, Any, Any], Any]  # on one register each of rows, weights and sums
    lanes: int  # the words in a register
    tile_rows: int  # as many as leave the registers that the instruction needs for itself
    row_offset: int = 0  # what a row's integers must have added, where the instruction takes them unsigned

    def __call__(self, builder: Any, row: Any, weights: Any, sums: Any) -> Any:
        """Emit the dot for vectors of several registers."""
        results = []
        for start in range(0, sums.type.count, self.lanes):
            lanes = range(start, start + self.lanes)
            registers = (emit_shuffle(builder, vector, lanes) for vector in (row, weights, sums))
            results.append(self.instruction(builder, *registers))
        while len(results) > 1:
            pairs = zip(results[::2], results[1::2], strict=True)
            results = [emit_shuffle(builder, low, range(2 * low.type.count), high) for low, high in pairs]
        return results[0]


def _portable(bits: int, builder: Any, row: Any, weights: Any, sums: Any) -> Any:
    count = 32 // bits
    wide = ir.VectorType(sums.type.element, sums.type.count * count)
    left, right = (builder.sext(emit_as_integers(builder, words, bits), wide) for words in (row, weights))
    products = builder.mul(left, right)
    terms = [emit_shuffle(builder, products, range(first, wide.count, count)) for first in range(count)]
    return builder.add(sums, reduce(builder.add, terms))


def _arm_bytes(builder: Any, row: Any, weights: Any, sums: Any) -> Any:
    operands = (emit_as_integers(builder, words, 8) for words in (weights, row))
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _avx_pairs(builder: Any, row: Any, weights: Any, sums: Any) -> Any:
    name = "llvm.x86.avx512.pmaddw.d.512" if host.HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
    operands = (emit_as_integers(builder, words, 16) for words in (row, weights))
    return builder.add(sums, call(builder, name, sums.type, *operands))


def _avx_bytes(builder: Any, row: Any, weights: Any, sums: Any) -> Any:
    """AVX multiplies unsigned bytes by signed ones, and saturates each pair's sum at 16 bits.

    So the row's signs move to the weights. With both within ±127, a pair then always fits.
    """
    row, weights = (emit_as_integers(builder, words, 8) for words in (row, weights))
    is_negative = builder.icmp_signed("<", row, row.type(None))
    sizes = builder.select(is_negative, builder.neg(row), row)
    pairs = ir.VectorType(ir.IntType(16), 2 * sums.type.count)
    if host.HAS_AVX512:
        signed = builder.select(is_negative, builder.neg(weights), weights)
        products = call(builder, "llvm.x86.avx512.pmaddubs.w.512", pairs, sizes, signed)
    else:
        signed = call(builder, "llvm.x86.avx2.psign.b", weights.type, weights, row)
        products = call(builder, "llvm.x86.avx2.pmadd.ub.sw", pairs, sizes, signed)
    return _avx_pairs(builder, products, repeat(pairs.element, 1, pairs.count), sums)


def _vnni(mnemonic: str, builder: Any, row: Any, weights: Any, sums: Any) -> Any:
    """As assembly, since LLVM would split its own `vpdpwssd` into two instructions and halve the rate."""
    text = f"{'' if host.HAS_AVX512 else '{vex} '}{mnemonic} $3, $2, $0"
    signature = ir.FunctionType(sums.type, [sums.type] * 3)
    return builder.asm(signature, text, "=v,0,v,v", [sums, row, weights], side_effect=False)


def _choose() -> tuple[Dot, Dot]:
    avx, lanes = ("AVX-512", 16) if host.HAS_AVX512 else ("AVX2", 8)
    if host.HAS_VNNI:
        binding.initialize_native_asmparser()
        return (
            Dot(f"{avx} with VNNI", partial(_vnni, "vpdpwssd"), lanes, 6),
            Dot(f"{avx} with VNNI", partial(_vnni, "vpdpbusd"), lanes, 6, row_offset=128),
        )
    if host.HAS_AVX2:
        return Dot(avx, _avx_pairs, lanes, 5), Dot(avx, _avx_bytes, lanes, 5)
    pairs = Dot("portable", partial(_portable, 16), 4, 4)
    if host.HAS_ARM_DOT:
        return pairs, Dot("Arm's dot product", _arm_bytes, 4, 6)
    return pairs, Dot("portable", partial(_portable, 8), 4, 4)


INT16_DOT, INT8_DOT = _choose()
