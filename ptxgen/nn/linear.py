"""A linear layer with a quantised weight."""

from typing import Any, Self

import torch

from ptxgen import ops
from ptxgen.checkpoints.activations import Activations
from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.nn import sharding
from ptxgen.nn.storage import QuantizedModule, operand_of, zeros
from ptxgen.ops.tensor import QuantizedTensor, require_quantized


class Linear(QuantizedModule, torch.nn.Linear):  # type: ignore[misc]
    """A `torch.nn.Linear` whose weight is quantised to `scheme`, and whose product is `ops.matmul`.

    With `activations`, a second scheme, the input is quantised too; otherwise it is multiplied in 16 bits. The
    constructor makes a layer of zeros, for `load_state_dict` to fill; `from_linear` and `from_quantized` make one from
    a weight. `weight` holds the packed codes, and `quantized_weight` gives them with their scales. The weight and the
    bias are frozen, and gradients pass through to the input.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: Scheme | str = "nvfp4",
        activations: Scheme | str | None = None,
    ) -> None:
        weight = zeros(get_scheme(scheme), (out_features, in_features), device)
        self._fill(weight, torch.zeros(out_features, device=device, dtype=dtype) if bias else None, activations)

    def _fill(self, weight: QuantizedTensor, bias: torch.Tensor | None, activations: Any) -> None:
        QuantizedModule.__init__(self)
        require_quantized(weight, "weight")
        if len(weight.shape) != 2:
            raise InputError(f"A linear layer's weight is [out_features, in_features], not {weight.shape}.")
        self.out_features, self.in_features = weight.shape
        self._hold("weight", weight)
        self._hold_bias("bias", bias, weight.shape[:1])
        is_ready = activations is None or isinstance(activations, Activations)
        self._activations = activations if is_ready else Activations.of(activations)

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        *,
        activations: Scheme | str | Activations | None = None,
    ) -> Self:
        """Return a layer that has this weight. `activations` may be what `Checkpoint.activations` gives for it."""
        layer: Self = cls.__new__(cls)
        layer._fill(weight, bias, activations)
        return layer

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, scheme: Scheme | str = "nvfp4", *, activations: Scheme | str | None = None
    ) -> Self:
        """Return a quantised copy of a `torch.nn.Linear`, on the same device."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, Linear):
            raise InputError(f"from_linear takes a torch.nn.Linear that is not quantised yet, not {linear!r:.80}.")
        if hasattr(linear.weight, "placements"):
            raise InputError("This layer is sharded already; quantise the model before parallelize_module.")
        weight = ops.quantize(linear.weight.detach(), scheme)
        return cls.from_quantized(weight, linear.bias, activations=activations).train(linear.training)

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """The weight, which shares the layer's memory. Under tensor parallelism, it is this process's shard."""
        return self._quantized("weight")

    def reset_parameters(self) -> None:
        """Do nothing, since a quantised weight is loaded and never initialised."""

    def register_parameter(self, name: str, param: Any) -> None:
        # torch's parallel styles shard `weight` and know nothing of its scales, so those follow it here.
        if name == "weight" and hasattr(param, "placements") and not hasattr(self.weight, "placements"):
            sharding.shard_scales(self, param)
        super().register_parameter(name, param)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if hasattr(self.weight, "placements"):
            return sharding.forward(self, input)
        return self._product(input, self.bias)

    def _product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        (x, dtype), weight = operand_of(x), self._quantized("weight")
        if x.device != self.weight.device:
            raise InputError(f"The input is on {x.device} and the layer on {self.weight.device}; move one with .to().")
        rows = x.detach() if self._activations is None else self._activations.quantize(x.detach())
        y = ops.matmul(rows, weight, bias=bias, out_dtype=dtype)
        return _ToInput.apply(x, [y], weight) if x.requires_grad and torch.is_grad_enabled() else y

    def extra_repr(self) -> str:
        rows = f", activations={get_scheme(self._activations.scheme)}" if self._activations else ""
        return f"{super().extra_repr()}, scheme={get_scheme(self._held['weight'].scheme)}{rows}"


class _ToInput(torch.autograd.Function):  # type: ignore[misc]
    """Gives a product that has been computed the gradient of `x @ weight.T`, as adapters need to train beside it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, product: list[torch.Tensor], weight: QuantizedTensor) -> torch.Tensor:
        ctx.weight = weight
        return product[0].clone() if torch.compiler.is_compiling() else product[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient @ ops.dequantize(ctx.weight, out_dtype=gradient.dtype), None, None
