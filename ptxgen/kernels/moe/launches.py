"""The launch records of the kernels around a mixture's products. Sizes past a kernel's limits are refused."""

from functools import lru_cache

from attrs import frozen

from ptxgen.formats.schemes import MAX_EXTENT
from ptxgen.kernels.launch import Launch, unused
from ptxgen.kernels.llm.limits import require_size
from ptxgen.kernels.moe import routing, rows
from ptxgen.layout.nested import ceil_div

_cached = lru_cache(maxsize=1024)
_NO_ORDER = unused("ranks", "offsets")


@frozen(cache_hash=True)
class Mixture:
    """`tokens` rows of `width`, each for `top_k` of `experts`. With `sort`, the pairs' rows are sorted by expert."""

    tokens: int
    width: int
    experts: int
    top_k: int
    sort: bool

    def __attrs_post_init__(self) -> None:
        require_size("The number of experts", self.experts, routing.MAX_EXPERTS)
        require_size("top_k", self.top_k, min(routing.MAX_TOP_K, self.experts))
        require_size("The number of tokens", self.tokens, MAX_EXTENT // self.top_k, 0)
        require_size("The width", self.width, rows.MAX_WIDTH)

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k


@_cached
def route(mixture: Mixture, dtype: str, id_type: str = "none", normalize: bool = True) -> Launch:
    """`dtype` is that of the logits or, with an `id_type`, of the given weights."""
    sizes = {"experts": mixture.experts, "top_k": mixture.top_k, "sort": mixture.sort}
    params = sizes | {"dtype": dtype, "id_type": id_type, "normalize": normalize}
    arguments = {"tokens": mixture.tokens} | _NO_ORDER | unused("ids", "counters")
    grid = (ceil_div(mixture.tokens, routing.TOKENS_PER_BLOCK),)
    return Launch(routing.moe_route, params, grid, arguments, counters=(mixture.experts + 1) * mixture.sort)


def _by_rows(mixture: Mixture, **params: object) -> tuple[dict[str, object], tuple[int, int], dict[str, int]]:
    grid, sizes = (mixture.tokens, ceil_div(mixture.width, rows.SPAN)), {"width": mixture.width, "top_k": mixture.top_k}
    return sizes | params, grid, {"tokens": mixture.tokens, "experts": mixture.experts} | _NO_ORDER | unused("residual")


@_cached
def gather(mixture: Mixture, dtype: str) -> Launch:
    return Launch(rows.moe_gather, *_by_rows(mixture, dtype=dtype))


@_cached
def combine(mixture: Mixture, dtype: str, out_dtype: str, residual_dtype: str = "none") -> Launch:
    types = {"dtype": dtype, "out_dtype": out_dtype, "residual_dtype": residual_dtype}
    return Launch(rows.moe_combine, *_by_rows(mixture, sort=mixture.sort, **types))
