"""The casts to and from NVFP4. `docs/nvfp4.md` gives the recipe; the order of the operations is part of it."""

from functools import partial, reduce
from typing import Any

from attrs import frozen

from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import kernel
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.formats import nvfp4
from ptxgen.formats.names import FloatName, float_type
from ptxgen.isa.targets import WARP_SIZE
from ptxgen.isa.types import e2m1x8, e4m3, f32, pred, u8, u32, u64
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS, ceil_div
from ptxgen.tiles.floats import load_floats, store_floats
from ptxgen.tiles.reduce import warp_reduce

TENSOR_SCALE_THREADS = 256


@kernel(block=TENSOR_SCALE_THREADS)
def tensor_scale_nvfp4(
    k: Builder, tensor_scale: Ptr[f32], x: Ptr[Any], groups: Reg[u64], *, dtype: FloatName = "bf16"
) -> None:
    """Find NVFP4's tensor scale from the largest finite magnitude in x; tensor_scale must start at zero."""
    x = x.view(float_type(dtype))
    largest = k.var(f32, 0.0, name="largest")
    first = k.mul_wide(k.ctaid.x, TENSOR_SCALE_THREADS) + k.cvt(u64, k.tid.x)
    with k.for_(first, groups, k.mul_wide(k.nctaid.x, TENSOR_SCALE_THREADS)) as group:
        k.comment("x * 0 + x turns an infinity into NaN, and max ignores NaN")
        magnitudes = [abs(k.fma(value, 0.0, value)) for value in load_floats(k, x + group * nvfp4.GROUP, nvfp4.GROUP)]
        largest.set(k.max(largest, reduce(k.max, magnitudes)))

    k.comment("The scale grows with the magnitude, and positive floats order as their bits do")
    scale = warp_reduce(k, largest, k.max) / (nvfp4.LARGEST_SCALE * nvfp4.LARGEST_VALUE)
    scale = k.max(scale, nvfp4.SMALLEST_TENSOR_SCALE)
    k.red("max", tensor_scale.view(u32), scale.view(u32), when=k.tid.x % WARP_SIZE == 0)


@frozen
class _Group:
    """A thread's group of 16 values. A block covers one atom of scales, so that it stores them in order."""

    scale_offset: Reg[u64]
    index: Reg[u64]
    exists: Reg[pred]

    @classmethod
    def of_thread(cls, k: Builder, rows: Reg[u32], columns: Reg[u32]) -> "_Group":
        k.comment("A block for each atom of scales, a thread for each scale")
        atom, thread, groups = k.ctaid.x, k.tid.x, columns // nvfp4.GROUP
        across = ceil_div(groups, ATOM_COLUMNS)
        row, group = ATOM.coordinate(thread)
        row, group = atom // across * ATOM_ROWS + row, atom % across * ATOM_COLUMNS + group
        return cls(
            scale_offset=k.mul_wide(atom, ATOM.size) + k.cvt(u64, thread),
            index=k.mul_wide(row, groups) + k.cvt(u64, group),
            exists=(row < rows) & (group < groups),
        )


def _largest(k: Builder, values: list[Reg[f32]]) -> Reg[f32]:
    """The largest magnitude, or NaN if there is one."""
    if k.has("max.NaN.f32"):
        return reduce(partial(k.max, nan=True), [abs(value) for value in values])
    return reduce(k.max, [value.view(u32) & 0x7FFFFFFF for value in values]).view(f32)


@kernel(block=ATOM.size)
def quantize_nvfp4(
    k: Builder,
    data: Ptr[u8],
    scales: Ptr[u8],
    x: Ptr[Any],
    tensor_scale: Ptr[f32],
    rows: Reg[u32],
    columns: Reg[u32],
    *,
    dtype: FloatName = "bf16",
) -> None:
    """Quantise x to packed e2m1, with an e4m3 scale for each 16 values in the interleaved 128x4 layout."""
    group = _Group.of_thread(k, rows, columns)
    scale_slot = scales + group.scale_offset
    with k.if_(group.exists):
        k.comment("Load the group")
        values = load_floats(k, x.view(float_type(dtype)) + group.index * nvfp4.GROUP, nvfp4.GROUP)
        outer = k.ld(tensor_scale, nc=True)

        k.comment("Its scale; largest * 0 makes that NaN if a value is not finite")
        largest = _largest(k, values)
        wanted = k.max(largest / nvfp4.LARGEST_VALUE / outer, nvfp4.SMALLEST_SCALE)
        scale = k.convert(e4m3, k.fma(largest, 0.0, wanted))
        k.st(scale_slot.view(e4m3), scale)

        k.comment("Its values, the even one in the low nibble")
        factor = k.rcp(outer) / k.convert(f32, scale)
        words = k.convert(e2m1x8, [value * factor for value in values])
        k.st((data + group.index * nvfp4.GROUP_BYTES).view(e2m1x8), words)
    with k.else_():
        k.comment("Padding")
        k.st(scale_slot, 0)


@kernel(block=ATOM.size)
def dequantize_nvfp4(
    k: Builder,
    out: Ptr[Any],
    data: Ptr[u8],
    scales: Ptr[u8],
    tensor_scale: Ptr[f32],
    rows: Reg[u32],
    columns: Reg[u32],
    *,
    out_dtype: FloatName = "f32",
) -> None:
    """Restore NVFP4 data, with its scales in the interleaved 128x4 layout, to floats."""
    group = _Group.of_thread(k, rows, columns)
    k.ret(when=~group.exists)

    k.comment("Load the group and its scales")
    words = k.ld((data + group.index * nvfp4.GROUP_BYTES).view(e2m1x8), vec=2, nc=True)
    scale = k.ld(scales.view(e4m3) + group.scale_offset, nc=True)
    factor = k.ld(tensor_scale, nc=True) * k.convert(f32, scale)

    k.comment("Widen, scale and store")
    values = [value * factor for value in k.convert(f32, words)]
    store_floats(k, out.view(float_type(out_dtype)) + group.index * nvfp4.GROUP, values)
