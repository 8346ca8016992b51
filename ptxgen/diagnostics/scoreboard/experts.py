"""The scoreboard's grouped products and mixtures of experts. Their shapes are Mixtral's and Qwen3-30B-A3B's."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from ptxgen import ops
from ptxgen.diagnostics.scoreboard.cases import Call, Case, Contest, Maker, restored, size_text
from ptxgen.diagnostics.scoreboard.products import gated_layer

_GROUPED = [(8, 1024, 14336, 4096), (32, 512, 4096, 4096), (128, 512, 1536, 2048), (128, 32, 1536, 2048)]
"""The experts, the mean of their rows, N and K."""
_DENSE = "our dense GEMM, one expert for all rows"


def cases(small: bool) -> Iterator[Case]:
    for experts, *shape in [(3, 16, 64, 64)] if small else _GROUPED:
        yield Case(f"grouped_matmul bf16 {experts} of {size_text(*shape)}", _grouped, (experts, *shape))
    layer = (4, 2, 128, 128) if small else (128, 8, 768, 2048)
    for scheme in ("bf16", "nvfp4"):
        for tokens in (1, 9) if small else (1, 8, 64, 4096):
            name = f"moe {scheme} {layer[1]} of {layer[0]}, {size_text(tokens, *layer[2:])}"
            yield Case(name, _moe, (scheme, tokens, *layer))


def _grouped(make: Maker, experts: int, mean: int, n: int, k: int) -> Contest:
    """Each row goes to an expert at random, so the counts are uneven."""
    x = make.normal(rows := experts * mean, k)
    counts = torch.randint(experts, (rows,)).bincount(minlength=experts)
    offsets = make.integers(counts.cumsum(0))

    def reference(w: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [part.float() @ each.float().T for part, each in zip(x.split(counts.tolist()), w, strict=True)]
        )

    return Contest(
        inputs=[make.normal(experts, n, k)],
        ours=lambda w: partial(ops.grouped_matmul, x, w, offsets),
        peers={"torch._grouped_mm": lambda w: partial(torch._grouped_mm, x, w.mT, offsets)},
        yardsticks={_DENSE: lambda w: partial(ops.matmul, x, w[0])},
        reference=reference,
        nbytes=2 * (rows * (k + n) + experts * n * k),
        operations=2 * rows * n * k,
    )


def _by_grouped_mm(x: Any, logits: Any, top_k: int, gate_and_up: Any, down: Any) -> Any:
    """The layer in plain torch with no read-back: a sort, and two grouped products."""
    best, chosen = logits.topk(top_k)
    experts, order = chosen.flatten().sort()
    offsets = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // top_k], gate_and_up.mT, offsets).chunk(2, -1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, offsets)
    by_token = torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), top_k, -1)
    return (by_token * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


def _moe(make: Maker, scheme: str, tokens: int, experts: int, top_k: int, hidden: int, width: int) -> Contest:
    """The inputs are routings, which between them choose enough experts to outgrow the cache. The peers have bf16."""
    x, both = make.normal(tokens, width), make.normal(experts, 2 * hidden, width, scale=width**-0.5)
    down, pairs = make.normal(experts, width, hidden), tokens * top_k
    chosen_experts = experts * (1 - (1 - top_k / experts) ** tokens)
    weight_bytes = chosen_experts * 3 * hidden * width * (2 if scheme == "bf16" else 9 / 16)

    @cache
    def stacks() -> list[Any]:
        parts = [each.contiguous() for each in (*both.chunk(2, 1), down)]
        return parts if scheme == "bf16" else [ops.quantize(each, scheme) for each in parts]

    def reference(logits: torch.Tensor) -> torch.Tensor:
        best, chosen = logits.topk(top_k)
        shares = torch.zeros_like(logits).scatter_(1, chosen, best.softmax(-1))
        by_expert = zip(shares.T, *map(restored, stacks()), strict=True)
        return sum(share[:, None] * gated_layer(x.float(), *weights) for share, *weights in by_expert)

    def by_torch(function: Any, logits: torch.Tensor) -> Call:
        return partial(function, x, logits, top_k, both, down)

    compiled = cache(lambda: make.compiled(_by_grouped_mm))
    return Contest(
        inputs=make.copies(weight_bytes, lambda: torch.randn(tokens, experts, device=make.device)),
        ours=lambda logits: partial(ops.moe, x, *stacks(), logits=logits, top_k=top_k),
        peers={
            "torch bf16": partial(by_torch, _by_grouped_mm),
            "Inductor bf16": lambda each: by_torch(compiled(), each),
        },
        reference=reference,
        nbytes=weight_bytes + 4 * tokens * width,
        operations=6 * pairs * hidden * width,
    )
