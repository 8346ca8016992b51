"""A matrix product as every family of kernels sees it: shapes and types, with no tuning choices.

A family is a function from a `Product` and a chip to its launch records, best first, or to none where it does not
apply. Whichever of these arguments a kernel takes, it gives these names, so that one set of arrays serves them all:

| Argument | Holds |
|---|---|
| `out`, `a`, `b`, `up` | The result and the operands, each followed by `NAME_scales` and `NAME_tensor_scale` |
| `bias`, `residual`, `alpha` | The epilogue: `activation(alpha * a @ b.T + bias) + residual` |
| `norm_weight`, `eps` | With `norm`: the weight, of `a`'s type, and the epsilon of the RMS norm |
| `offsets` | With `grouped`: the row at which each group ends, as u32 |
| `partials`, `counters` | The workspace |
"""

from attrs import frozen

from ptxgen.kernels.activations import Activation


@frozen(kw_only=True, cache_hash=True)
class Product:
    """`batches` products `a[m, depth] @ b[n, depth].T`.

    `a` and `b` are kinds of operand, as `gemm.kinds.kind_of` reads them, and `out_dtype` is a float type or a scheme.
    `bias` and `residual` are float types, or "none".
    """

    m: int
    n: int
    depth: int
    batches: int = 1
    a: str = "bf16"
    b: str = "bf16"
    out_dtype: str = "bf16"
    bias: str = "none"
    activation: Activation = "none"
    gated: bool = False
    """Whether the activated product is multiplied by a second one, `a @ up.T`."""
    residual: str = "none"
    grouped: bool = False
    """Whether `offsets` shares the `m` rows among the `batches` matrices of `b`, each with a row of `bias`."""
    a_scale_stride: int = 0
    b_scale_stride: int = 0
    up_scale_stride: int = 0
    """Matrix `i` of an operand has element `i * stride` of its tensor scales."""
    norm: bool = False
    """Whether each row of `a` is RMS-normalised first."""
