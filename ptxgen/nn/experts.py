"""The experts of a mixture, with quantised weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.nn import functional

from ptxgen import ops
from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.nn.storage import QuantizedModule, operand_of
from ptxgen.ops.tensor import QuantizedTensor, require_quantized

NAMES = "gate", "up", "down"

_GATINGS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "relu": lambda gate, up: functional.relu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gpt_oss": lambda gate, up: functional.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1),
}
"""What each activation of `ops.moe` computes, to recognise a module's by."""


class Experts(QuantizedModule):
    """The gated feed-forward experts of one layer, run by `ops.moe`. It takes the place of those of `transformers`.

    `gate` and `up` are `[experts, intermediate, hidden]`, `down` is `[experts, hidden, intermediate]`, and each bias
    has its weight's first two axes. `activation` is one of `ops.moe`'s. The input is multiplied in 16 bits, and
    there is no backward pass.
    """

    def __init__(
        self,
        gate: QuantizedTensor,
        up: QuantizedTensor,
        down: QuantizedTensor,
        *,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: Any = "silu",
    ) -> None:
        super().__init__()
        for name, weight, bias in zip(NAMES, (gate, up, down), (gate_bias, up_bias, down_bias), strict=True):
            require_quantized(weight, name)
            if len(weight.shape) != 3:
                raise InputError(f"{name} must be [experts, N, K], not {weight.shape}; use QuantizedTensor.stack.")
            self._hold(name, weight)
            self._hold_bias(f"{name}_bias", bias, weight.shape[:2])
        self.activation, self.num_experts = activation, gate.shape[0]

    @classmethod
    def from_module(cls, module: torch.nn.Module, scheme: Scheme | str = "nvfp4") -> Self:
        """Return a quantised copy of a `transformers` model's experts, in which each expert has its own scales."""
        weights = [quantized_stack(each, scheme) for each in weights_of(module)]
        return cls._like(module, weights)

    @classmethod
    def _like(cls, module: torch.nn.Module, weights: list[QuantizedTensor]) -> Self:
        """Return experts that have these weights, and the biases and the activation of `module`."""
        biases = [*halves(module, module.gate_up_proj_bias), module.down_proj_bias] if module.has_bias else []
        named = {f"{name}_bias": bias for name, bias in zip(NAMES, biases, strict=False)}
        return cls(*weights, **named, activation=activation_of(module)).train(module.training)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        """Return the weighted sum of each token's experts. The indices and their weights are `[..., top_k]`."""
        x, dtype = operand_of(hidden_states)
        y = ops.moe(
            x.detach(),
            self._quantized("gate"),
            self._quantized("up"),
            self._quantized("down"),
            experts=top_k_index,
            weights=top_k_weights.detach(),
            gate_bias=self.gate_bias,
            up_bias=self.up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            out_dtype=dtype,
        )
        is_recorded = x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        return _NoBackward.apply(x, [y]) if is_recorded else y

    def extra_repr(self) -> str:
        scheme, (count, intermediate, hidden), _ = self._held["gate"]
        return f"{count} of {hidden} by {intermediate}, activation={self.activation}, scheme={get_scheme(scheme)}"


class _NoBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        raise InputError('Quantised experts have no backward pass; keep them as they are with skip=["*.experts"].')


def is_experts(module: torch.nn.Module) -> bool:
    """Whether a module holds a layer's experts in stacks, as those of `transformers` do."""
    return getattr(module._parameters.get("down_proj"), "ndim", 0) == 3


def activation_of(module: torch.nn.Module) -> str:
    """Return the name of the experts' activation, found by trying theirs. Refuse experts that `ops.moe` cannot run."""
    if getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", False):
        steps = torch.tensor([-1e4, -9, -2.7, -0.6, 0.4, 2.7, 9, 1e4], device="cpu")
        sample = torch.stack([torch.cat([steps, steps.roll(3)]), torch.cat([steps.flip(0), steps])])
        theirs = module._apply_gate(sample)
        for name, gating in _GATINGS.items():
            if torch.allclose(gating(*halves(module, sample)), theirs, rtol=1e-5, atol=1e-5):
                return name
    raise InputError(f"{type(module).__name__} is not a gated feed-forward with one of {', '.join(_GATINGS)}.")


def halves(module: torch.nn.Module, joined: Any) -> tuple[Any, Any]:
    """Split the joined gate and up projections, or their biases, along the second axis."""
    half = joined.shape[1] // 2
    return (joined[:, :half], joined[:, half:]) if module.is_concatenated else (joined[:, ::2], joined[:, 1::2])


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return views of the experts' gate, up and down weights as `[experts, N, K]`."""
    activation_of(module)
    joined, down = (
        x.detach().mT if module.is_transposed else x.detach() for x in (module.gate_up_proj, module.down_proj)
    )
    return [*halves(module, joined), down]


def quantized_stack(weights: torch.Tensor, scheme: Scheme | str) -> QuantizedTensor:
    """Quantise each matrix of `[experts, N, K]` by itself."""
    if weights.is_meta:
        raise InputError("Experts on the meta device have no values to quantise; use ptxgen.nn.from_pretrained.")
    return stacked([ops.quantize(each, scheme) for each in weights])


def stacked(weights: list[QuantizedTensor]) -> QuantizedTensor:
    """Join the experts' weights, with their scales as the product of a few tokens reads them."""
    for each in weights:
        require_quantized(each, "An expert's weight")
    scheme, rows = weights[0].scheme, weights[0].shape[0]
    if rows % (block_rows := scheme.granularity[0] or rows):  # No block may span two experts, so give each row a scale.
        by_rows = scheme.but(granularity=(1, scheme.granularity[1]), layout="plain", packed_scales=False)
        spread = [q.with_layout("plain").stored_scales.repeat_interleave(block_rows, 0)[:rows] for q in weights]
        weights = [
            QuantizedTensor.from_parts(by_rows, q.data, x, q.global_scale) for q, x in zip(weights, spread, strict=True)
        ]
    stack = QuantizedTensor.stack(weights)
    return stack.with_layout("interleaved") if scheme.two_level and scheme.layout == "interleaved" else stack
