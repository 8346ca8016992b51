"""The launch records of the row kernels and of sampling. Sizes past a kernel's limits are refused."""

import math
from functools import lru_cache
from typing import Any

from attrs import evolve

from ptxgen.builder.kernel import Kernel
from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.launch import Launch, unused
from ptxgen.kernels.llm import drawing, norm, sampling
from ptxgen.kernels.llm import elementwise as each
from ptxgen.kernels.llm import embedding as lookup
from ptxgen.kernels.llm import swiglu as gate
from ptxgen.kernels.llm.limits import require_number, require_size
from ptxgen.kernels.llm.logits import MAX_VOCABULARY, THREADS
from ptxgen.kernels.llm.rows import RUN, out_scheme
from ptxgen.layout.nested import ceil_div

_cached = lru_cache(maxsize=1024)
_NO_SCALES = unused("out_scales", "out_tensor_scale")
_LEAST_SLICE = sampling.SPLIT_THREADS * RUN
_SMALL_BLOCKS_PER_SM = 12


def _rows(rows: int) -> int:
    return require_size("The number of rows", rows, MAX_EXTENT, 0)


@_cached
def embedding(tokens: int, width: int, vocabulary: int, dtype: str = "bf16", id_type: str = "u32") -> Launch:
    grid = _rows(tokens), ceil_div(require_size("The width", width, lookup.MAX_WIDTH), lookup.SPAN)
    params = {"width": width, "dtype": dtype, "id_type": id_type}
    return Launch(lookup.embedding, params, grid, {"tokens": tokens, "vocabulary": vocabulary})


@_cached
def rmsnorm(rows: int, width: int, dtype: str = "bf16", out_dtype: str | None = None, add: bool = False) -> Launch:
    out_scheme(out_dtype := out_dtype or dtype, require_size("The width", width, norm.MAX_WIDTH), whole_rows=True)
    params = {"width": width, "dtype": dtype, "out_dtype": out_dtype, "add": add}
    arguments = {"rows": rows} | _NO_SCALES | ({} if add else unused("total", "residual"))
    return Launch(norm.rmsnorm, params, (_rows(rows),), arguments)


@_cached
def swiglu(
    rows: int, columns: int, stride: int | None = None, dtype: str = "bf16", out_dtype: str | None = None
) -> Launch:
    """`stride` is the distance from one row of the inputs to the next, in elements; by default `columns`."""
    require_size("The width", columns, gate.MAX_COLUMNS, 0)
    stride = columns if stride is None else require_size("The stride", stride, MAX_EXTENT, columns)
    align = math.gcd(RUN, columns, stride)
    out_scheme(out_dtype := out_dtype or dtype, columns if align == RUN else align, whole_rows=False)
    params = {"dtype": dtype, "out_dtype": out_dtype, "align": align}
    arguments = {"rows": rows, "columns": columns, "stride": stride} | _NO_SCALES
    return Launch(gate.swiglu, params, (_rows(rows), ceil_div(columns, gate.SPAN)), arguments)


@_cached
def elementwise(kernel: Kernel, count: int, operands: str, out_dtype: str) -> Launch:
    each.kinds_of(operands)
    grid = ceil_div(require_size("The number of elements", count, MAX_EXTENT * each.SPAN, 0), each.SPAN)
    return Launch(kernel, {"operands": operands, "out_dtype": out_dtype}, (grid,), {"count": count})


def _choice(kernel: Kernel, rows: int, vocabulary: int, dtype: str, advance: int) -> Launch:
    align = math.gcd(RUN, require_size("The vocabulary", vocabulary, MAX_VOCABULARY))
    params = {"dtype": dtype, "align": align, "advance": bool(advance)}
    return Launch(kernel, params, (_rows(rows),), {"vocabulary": vocabulary, "added": advance, **unused("positions")})


@_cached
def argmax(rows: int, vocabulary: int, dtype: str = "f32", advance: int = 0) -> Launch:
    """`advance` is added to each row's position."""
    return _choice(sampling.argmax, rows, vocabulary, dtype, advance)


@_cached
def argmax_split(rows: int, vocabulary: int, dtype: str, advance: int, sms: int) -> Launch:
    slices = _slices(rows, vocabulary, _SMALL_BLOCKS_PER_SM * sms)
    launch = _choice(sampling.argmax_split, rows, vocabulary, dtype, advance)
    return evolve(launch, grid=(rows, slices), counters=rows * sampling.SPLIT_COUNTERS)


def best_argmax(rows: int, vocabulary: int, dtype: str, advance: int, sms: int) -> Launch:
    """A block for each row where that fills a chip of `sms`, or the rows are short; otherwise many for each."""
    if _is_worth_splitting(rows, vocabulary, sms):
        return argmax_split(rows, vocabulary, dtype, advance, sms)
    return argmax(rows, vocabulary, dtype, advance)


def _is_worth_splitting(rows: int, vocabulary: int, sms: int) -> bool:
    return vocabulary > THREADS * RUN and 0 < 2 * rows <= sms


def _slices(rows: int, vocabulary: int, blocks: int) -> int:
    """How many blocks share each row, so that no more than about `blocks` run."""
    return max(1, min(blocks // max(1, rows), ceil_div(vocabulary, _LEAST_SLICE)))


@_cached
def sample(rows: int, vocabulary: int, dtype: str = "f32", advance: int = 0) -> Launch:
    return _choice(sampling.sample, rows, vocabulary, dtype, advance)


@_cached
def sample_rows(rows: int, vocabulary: int, dtype: str = "f32", advance: int = 0, sms: int = 0) -> Launch:
    """Where its parameter `split` is set, `argmax` must first have been launched into the same `tokens`."""
    whole = _choice(drawing.sample_rows, rows, vocabulary, dtype, advance)
    split = _is_worth_splitting(rows, vocabulary, sms)
    slices = _slices(rows, vocabulary, sms) if split else 1
    return evolve(
        whole,
        params={**whole.params, "split": split},
        grid=(rows, slices),
        arguments={**whole.arguments, "by_row": 0, **unused("counters", *(f"{name}s" for name in drawing.SETTINGS))},
        partials=rows * (vocabulary + split * slices * drawing.BINS),
        counters=rows * split * drawing.COUNTERS,
    )


def check_sampling(seed: Any, temperature: Any, top_k: Any, top_p: Any) -> dict[str, Any]:
    """The settings of `sample` as its arguments."""
    return {
        "seed": require_size("The seed", seed, 2**63 - 1, 0),
        "temperature": require_number("The temperature", temperature),
        "top_k": require_size("top_k", top_k, MAX_EXTENT, 0),
        "top_p": require_number("top_p", top_p, 0, 1),
    }
