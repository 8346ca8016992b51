"""The GEMM's parameters: what it computes, and apart from that how it is tuned. `docs/gemm.md` explains each."""

from collections.abc import Mapping
from typing import Any, Literal

from attrs import asdict, evolve, fields_dict, frozen

from ptxgen.kernels.activations import Activation

Optional = Literal["none", "bf16", "f16", "f32"]
Stride = Literal[0, 1, 2]
Rows = Literal[0, 8, 16, 32, 64, 96, 128, 192, 256]
Columns = Literal[0, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256]


@frozen(kw_only=True, cache_hash=True)
class Operation:
    """The types of the operands and the result, and the epilogue."""

    a: str = "bf16"
    b: str = "bf16"
    out_dtype: str = "bf16"
    align: Literal[1, 2, 4, 8, 16, 32] = 8
    bias: Optional = "none"
    activation: Activation = "none"
    gated: bool = False
    residual: Optional = "none"
    fast_sums: bool = False
    grouped: bool = False
    a_scale_stride: Stride = 0
    b_scale_stride: Stride = 0
    up_scale_stride: Stride = 0


@frozen(kw_only=True, cache_hash=True)
class Config:
    """The tuning choices. 0 and "auto" leave a choice open."""

    tile_m: Rows = 0
    tile_n: Columns = 0
    tile_k: Literal[0, 32, 64, 128, 256, 512] = 0
    stages: Literal[0, 2, 3, 4, 5, 6, 7, 8] = 0
    unroll: Literal[0, 1, 2] = 0
    pipeline: Literal["auto", "cp_async", "tma", "wgmma", "tcgen05"] = "auto"
    split: bool = False
    cluster_m: Literal[0, 1, 2] = 0
    cluster_n: Literal[0, 1, 2] = 0
    store: Literal["auto", "direct", "tma"] = "auto"

    def completed_by(self, other: "Config") -> "Config":
        """Return these choices, with those of `other` wherever one is open."""
        return evolve(other, **{name: value for name, value in asdict(self).items() if value and value != "auto"})


def parameters_of(operation: Operation, config: Config) -> dict[str, Any]:
    """Return both as the keyword parameters of a build."""
    return asdict(operation) | asdict(config)


def from_parameters(params: Mapping[str, Any]) -> tuple[Operation, Config]:
    """The inverse of `parameters_of`. A parameter that is absent takes its default."""
    tuning = {name: value for name, value in params.items() if name in fields_dict(Config)}
    return Operation(**{name: value for name, value in params.items() if name not in tuning}), Config(**tuning)
