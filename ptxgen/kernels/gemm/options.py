"""The GEMM's parameters. `docs/gemm.md` explains them."""

from typing import Literal

from attrs import frozen

from ptxgen.kernels.activations import Activation

Optional = Literal["none", "bf16", "f16", "f32"]
Rows = Literal[0, 8, 16, 32, 64, 128, 256]


@frozen(kw_only=True, cache_hash=True)
class Options:
    """0 and "auto" leave a choice to the plan."""

    a: str = "bf16"
    b: str = "bf16"
    out_dtype: str = "bf16"
    tile_m: Rows = 0
    tile_n: Literal[0, 32, 64, 128, 256] = 0
    tile_k: Literal[0, 32, 64, 128, 256, 512] = 0
    stages: Literal[0, 2, 3, 4, 5, 6, 7, 8] = 0
    unroll: Literal[0, 1, 2] = 0
    pipeline: Literal["auto", "cp_async", "tma", "wgmma"] = "auto"
    split: bool = False
    align: Literal[1, 2, 4, 8, 16, 32] = 8
    bias: Optional = "none"
    activation: Activation = "none"
    gated: bool = False
    residual: Optional = "none"
    fast_sums: bool = False
