"""The casts of DeepSeek's TileKernels, each as a scheme for `quantize`."""

from typing import Any

from ptxgen.errors import InputError, unknown
from ptxgen.ops.cast import quantize
from ptxgen.ops.replays import replayed
from ptxgen.ops.tensor import QuantizedTensor
from ptxgen.runtime.device import Device

_FORMATS = "e4m3", "e2m1"


@replayed
def per_block_cast(
    x: Any,
    to: str = "e4m3",
    *,
    block: tuple[int | None, int | None] = (128, 128),
    round_scales: bool = False,
    packed_scales: bool = False,
    tma_aligned: bool = False,
    seed: int | None = None,
    out: QuantizedTensor | None = None,
    device: Device | str | None = None,
) -> QuantizedTensor:
    """Quantise to e4m3 or e2m1 with a scale for each `block` of rows and columns, and return a `QuantizedTensor`.

    `x` is an array or a quantised tensor. None in `block` stands for a whole axis.
    `round_scales` rounds scales up to powers of two. `packed_scales` then stores them as ue8m0, four to an int32.
    `tma_aligned` stores them column by column, each padded to 16 bytes.
    """
    if to not in _FORMATS:
        raise unknown("format", to, _FORMATS)
    if packed_scales and not round_scales:
        raise InputError("Packed scales are powers of two; pass round_scales=True too.")
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise InputError(f"A block is its rows and its columns, such as (128, 128); not {block!r}.")
    if isinstance(x, tuple):
        raise InputError(
            'Wrap data and scales first: QuantizedTensor.from_parts("e4m3,granularity=32x32", data, scales).'
        )
    rows, columns = ("all" if size is None else size for size in block)
    scheme = f"{to},granularity={rows}x{columns},recipe=tilekernels" + ("-pow2" if round_scales else "")
    scheme += (",scale=ue8m0,packed_scales=true" if packed_scales else "") + (",layout=tma" if tma_aligned else "")
    return quantize(x, scheme, seed=seed, out=out, device=device)


@replayed
def per_token_cast(x: Any, to: str = "e4m3", *, group: int | None = 128, **options: Any) -> QuantizedTensor:
    """`per_block_cast` with a scale for each `group` values of a row, or with None for each whole row."""
    return per_block_cast(x, to, block=(1, group), **options)


@replayed
def per_channel_cast(x: Any, to: str = "e4m3", *, group: int | None = 128, **options: Any) -> QuantizedTensor:
    """`per_block_cast` with a scale for each `group` values of a column, or with None for each whole column."""
    return per_block_cast(x, to, block=(group, 1), **options)
