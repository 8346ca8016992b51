"""Loading a checkpoint into a `transformers` model, one layer at a time."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch

from ptxgen import ops
from ptxgen.checkpoints import Checkpoint
from ptxgen.checkpoints.source import CONFIG
from ptxgen.checkpoints.stored import StoredWeight
from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.nn import swapping
from ptxgen.nn.experts import NAMES, Experts, activation_of, halves, is_experts, stacked, weights_of
from ptxgen.nn.linear import Linear
from ptxgen.nn.storage import DESCRIPTION, PARTS, read_description
from ptxgen.ops.buffers import buffers_of
from ptxgen.ops.homes import to_torch
from ptxgen.ops.tensor import QuantizedTensor

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
"""What checkpoints call an expert's gate, up and down layers."""


def from_pretrained(
    model: str | os.PathLike[str],
    scheme: Scheme | str | None = None,
    *,
    activations: Scheme | str | Literal["auto"] | None = "auto",
    skip: Sequence[str] = (),
    device: Any = None,
    dtype: torch.dtype | None = None,
    auto_class: Any = None,
    **settings: Any,
) -> Any:
    """Return a `transformers` model from a folder or a hub name, with its quantised weights never widened.

    The checkpoint follows a published convention, or was saved from a model with this package's layers. With `scheme`,
    layers that it stores plain are quantised one by one as they load, by the rules of `quantize_` and its `skip`.

    `activations="auto"` quantises a layer's input as the checkpoint says, where the device's tensor cores take that.
    None keeps every input in 16 bits, and a scheme applies to all. `device` is torch's, by default the current GPU if
    there is one. `dtype` is that of the other tensors, by default the checkpoint's. `auto_class` defaults to
    `AutoModelForCausalLM`, and `settings` change the model's configuration, such as `attn_implementation`.
    """
    checkpoint = Checkpoint(model)
    if not checkpoint.config:
        raise InputError(f"{model} has no {CONFIG}; give the model's folder or its name on the hub.")
    empty = _on_meta(checkpoint._source.companions[0].parent, auto_class, dtype, settings)
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    inputs = None if activations == "auto" else activations and get_scheme(activations)
    chosen = {name for name, *_ in swapping.choose(empty, scheme, inputs, skip)} if scheme is not None else set()
    loader = _Loader(empty, checkpoint, device, activations)
    # By name, so that nothing holds a plain layer once it is replaced, and children before their parents.
    for first, *others in reversed([*swapping.names_of(empty).values()]):
        module = loader.fill(first)
        if scheme is not None and first in chosen and not isinstance(module, Linear | Experts):
            swapping.require_finite(first, module)
            module = swapping.quantized(module, scheme, inputs)
        for name in [first, *others] if isinstance(module, Linear | Experts) else []:
            empty.set_submodule(name, module)
    loader.finish()
    return empty.eval()


def _on_meta(folder: Path, auto_class: Any, dtype: torch.dtype | None, settings: dict[str, Any]) -> Any:
    """Return the model that a folder's configuration describes, with no memory behind its tensors."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
    except ImportError:
        raise InputError("from_pretrained builds a model of transformers; run pip install transformers.") from None
    ops.register_with_transformers()
    try:
        config, unused = AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **settings
        )
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            dtype = dtype or config.dtype or torch.bfloat16
            model = (auto_class or AutoModelForCausalLM).from_config(config, dtype=dtype, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise InputError(f"transformers cannot build the model in {folder}: {str(error).splitlines()[0]}") from None
    if strange := settings.keys() & unused.keys():
        raise InputError(f"{min(strange)} is neither an argument of from_pretrained nor a setting of this model.")
    with suppress(OSError):  # It has no such file.
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


class _Loader:
    """Fills a model that was built on the meta device."""

    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device, activations: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        self._model, self._checkpoint, self._device, self._activations = model, checkpoint, device, activations
        renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        wanted, prefix = model.state_dict(), model.base_model_prefix
        self._stored = {rename_source_key(name, renamings, [], prefix, wanted)[0]: name for name in checkpoint}
        """The checkpoint's name for each tensor, by the model's."""
        self._used: set[str] = set()
        self._tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        for name in checkpoint:  # Refuse a damaged weight before any is read.
            checkpoint._described(name)
        for name, buffer in model.named_buffers():
            if name not in wanted:  # Such as the rotary frequencies, which the model computes.
                owner, _, own = name.rpartition(".")
                setattr(model.get_submodule(owner), own, torch.empty_like(buffer, device=device))
        model.initialize_weights()

    def _is_quantized(self, name: str) -> bool:
        return name in self._stored and isinstance(self._checkpoint._described(self._stored[name]), StoredWeight)

    def _read(self, name: str, shape: Sequence[int] | None = None) -> Any:
        """Return a tensor or a quantised tensor on the device. It must have `shape`, if that is given."""
        if name not in self._stored:
            raise InputError(f"The model's files lack {name}, which its {CONFIG} calls for.")
        self._used.add(stored := self._stored[name])
        if shape is not None and (found := self._checkpoint._described(stored).shape) != tuple(shape):
            raise InputError(f"{stored} is {found}, and the model's {CONFIG} makes it {tuple(shape)}.")
        with self._checkpoint._weight(stored) as weight:
            if weight:
                scheme, data, scales, outer = weight.read()
                data, scales = (to_torch(part).to(self._device) for part in (data, scales))
                return QuantizedTensor.from_parts(scheme, data, scales, outer).with_layout(weight.scheme.layout)
        return to_torch(self._checkpoint[stored]).to(self._device)

    def _assign(self, module: Any, prefix: str, *, but: Sequence[str] = ()) -> None:
        """Load a module's own parameters and buffers. A quantised one that no layer of ours can hold is restored."""
        exact = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
        for own, old in [*module._parameters.items(), *module._buffers.items()]:
            name = prefix + own
            if old is None or not old.is_meta or own in but or (name in self._tied and name not in self._stored):
                continue
            new = self._read(name, old.shape)
            new = ops.dequantize(new) if isinstance(new, QuantizedTensor) else new
            if old.is_floating_point() and not new.is_floating_point():
                raise InputError(f"{name} is stored as {new.dtype}, with no scales that would make floats of it.")
            new = new.to(torch.float32 if any(re.search(each, name) for each in exact) else old.dtype)
            setattr(module, own, torch.nn.Parameter(new, old.requires_grad) if own in module._parameters else new)

    def fill(self, name: str) -> Any:
        """Load the module of this name and return it, or return the quantised layer that is to replace it."""
        module, prefix = self._model.get_submodule(name), f"{name}." * bool(name)
        if prefix + DESCRIPTION in self._stored and (is_experts(module) or type(module) is torch.nn.Linear):
            return self._saved(module, prefix)
        if is_experts(module):
            return self._experts(module, prefix)
        if type(module) is not torch.nn.Linear or not self._is_quantized(f"{prefix}weight"):
            self._assign(module, prefix)
            return module
        self._assign(module, prefix, but=["weight"])
        weight = self._read(f"{prefix}weight", module.weight.shape)
        stated = self._checkpoint.activations(self._stored[f"{prefix}weight"])
        return Linear.from_quantized(weight, module.bias, activations=self._inputs(weight, stated))

    def _inputs(self, weight: QuantizedTensor, stated: Any) -> Any:
        if self._activations != "auto":
            return self._activations
        return stated if stated and stated.is_native(weight.scheme, weight.shape, weight.device.target) else None

    def _experts(self, module: Any, prefix: str) -> Any:
        """A checkpoint has each expert's layers apart, or the model's own two stacks."""
        joined, stacks = f"{prefix}gate_up_proj", ["gate_up_proj", "down_proj"]
        names = next((each for each in _PROJECTIONS if f"{prefix}0.{each[2]}.weight" in self._stored), None)
        if names is None and not self._is_quantized(joined):
            self._assign(module, prefix)
            return module
        shapes = [weight.shape for weight in weights_of(module)]
        self._assign(module, prefix, but=stacks)
        if names is None:
            count, rows, depth = shapes[0]
            both, down = self._read(joined, (count, 2 * rows, depth)), self._read(f"{prefix}down_proj", shapes[2])
            return Experts._like(module, [*halves(module, both), down])
        layers = [
            [self._read(f"{prefix}{number}.{name}.weight", shape) for number in range(count)]
            for name, (count, *shape) in zip(names, shapes, strict=True)
        ]
        if any(isinstance(each, QuantizedTensor) for layer in layers for each in layer):
            return Experts._like(module, [*map(stacked, layers)])
        for name in stacks:
            setattr(module, name, torch.nn.Parameter(torch.empty_like(getattr(module, name), device=self._device)))
        for stack, layer in zip(weights_of(module), layers, strict=True):
            stack.copy_(torch.stack(layer))
        return module

    def _saved(self, module: Any, prefix: str) -> Any:
        """Rebuild a layer of ours from its own `state_dict`."""
        schemes, activations = read_description(self._read(prefix + DESCRIPTION))
        shapes = dict(zip(NAMES, weights_of(module), strict=True)) if is_experts(module) else {"weight": module.weight}
        weights, biases = [], {}
        for name, like in shapes.items():
            if name not in schemes:
                raise InputError(f"{prefix}{DESCRIPTION} gives no scheme for {name}; save the model again.")
            wanted, parts = buffers_of(schemes[name], tuple(like.shape)), []
            for ending, (sizes, dtype) in zip(PARTS, wanted, strict=False):
                part = self._read(prefix + name + ending).view(getattr(torch, dtype))
                parts.append(part[..., 0] if ending == PARTS[2] and sizes else part)  # Leave out a stored inverse.
            weights.append(QuantizedTensor.from_parts(schemes[name], *parts))
            if weights[-1].shape != like.shape:
                raise InputError(f"{prefix}{name} is {weights[-1].shape}, and {CONFIG} makes it {tuple(like.shape)}.")
            if is_experts(module) and module.has_bias:
                biases[f"{name}_bias"] = self._read(f"{prefix}{name}_bias")
        if is_experts(module):
            return Experts(*weights, **biases, activation=activation_of(module))
        self._assign(module, prefix, but=["weight"])
        inputs = activations if self._activations == "auto" else self._activations
        return Linear.from_quantized(weights[0], module.bias, activations=inputs)

    def finish(self) -> None:
        """Tie the weights that the files hold once, and refuse a model that lacks a tensor or has one to spare."""
        model = self._model
        for pair in model.all_tied_weights_keys.items():
            for missing, other in (pair, pair[::-1]):
                if model.get_parameter(missing).is_meta and model.get_parameter(other).is_floating_point():
                    owner, _, own = missing.rpartition(".")
                    setattr(model.get_submodule(owner), own, model.get_parameter(other))
        if lacking := [name for name, weight in model.named_parameters() if weight.is_meta]:
            raise InputError(f"The model's files lack {lacking[0]}, which its {CONFIG} calls for.")
        ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        for name in self._checkpoint._left_over(self._used):
            if not any(re.search(pattern, name) for pattern in ignored):
                raise InputError(f"The checkpoint has {name}, which {type(model).__name__} would not use.")
