"""Replacing a model's layers by quantised ones."""

import fnmatch
import warnings
from collections import Counter
from collections.abc import Sequence

import torch

from ptxgen.errors import InputError
from ptxgen.formats.schemes import Scheme, get_scheme
from ptxgen.kernels.gemm.kinds import kind_of
from ptxgen.nn.experts import Experts, is_experts, weights_of
from ptxgen.nn.linear import Linear


def quantize_(
    model: torch.nn.Module,
    scheme: Scheme | str = "nvfp4",
    *,
    activations: Scheme | str | None = None,
    skip: Sequence[str] = (),
) -> torch.nn.Module:
    """Replace a model's linear layers by `Linear` and its experts by `Experts`, in place, and return the model.

    With `activations`, the linear layers quantise their inputs to that scheme too. The output layer, routers, and
    layers whose names match a shell pattern in `skip` stay as they are. So do those that the scheme does not fit, and a
    warning names them.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise InputError(
            f"quantize_ takes a model, not a {type(model).__name__}; for one layer, use Linear.from_linear."
        )
    if not (chosen := choose(model, scheme, activations, skip)):
        raise InputError(f"The model has no linear layer or experts left that {get_scheme(scheme)} fits.")
    for name, *_ in chosen:
        require_finite(name, model.get_submodule(name))
    for names in chosen:
        module = quantized(model.get_submodule(names[0]), scheme, activations)
        for name in names:
            model.set_submodule(name, module)
    for each in model.modules():  # The fused paths of torch's encoder would read the codes as floats.
        if isinstance(each, torch.nn.TransformerEncoderLayer):
            each.activation_relu_or_gelu = 0
        elif isinstance(each, torch.nn.TransformerEncoder):
            each.use_nested_tensor = False
    return model


def quantized(module: torch.nn.Module, scheme: Scheme | str, activations: Scheme | str | None) -> torch.nn.Module:
    if is_experts(module):
        return Experts.from_module(module, scheme)
    return Linear.from_linear(module, scheme, activations=activations)


def require_finite(name: str, module: torch.nn.Module) -> None:
    if not all(weight.is_meta or weight.isfinite().all() for weight in module.parameters()):
        raise InputError(f"{name} holds NaN or an infinity; repair it, or keep it as it is with skip=[{name!r}].")


def names_of(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """Return each of a model's modules with its names, of which a shared module has several."""
    names: dict[torch.nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def choose(
    model: torch.nn.Module, scheme: Scheme | str, activations: Scheme | str | None, skip: Sequence[str]
) -> list[list[str]]:
    """Return the modules to quantise, each by all the names that it has in the model."""
    schemes = [get_scheme(each) for each in (scheme, activations) if each is not None]
    for each in schemes:  # Refuse one that no product takes.
        kind_of(each.but(layout="plain", packed_scales=False).text)
    if not isinstance(skip, Sequence) or not all(isinstance(each, str) for each in skip):
        raise InputError(f"skip is a list of shell patterns such as '*.down_proj', not {skip!r}.")
    names = names_of(model)
    owners = Counter(id(weight) for module in names for weight in module.parameters(recurse=False))
    chosen, unfit, patterns = [], [], [skip] if isinstance(skip, str) else skip
    for module, known_as in names.items():
        is_linear = type(module) is torch.nn.Linear and owners[id(module.weight)] == 1
        if (is_linear or is_experts(module)) and not any(_is_kept(model, name, patterns) for name in known_as):
            try:
                for weight in [module.weight] if is_linear else weights_of(module):
                    for each in schemes if is_linear else schemes[:1]:
                        each.data_shape(tuple(weight.shape[-2:]))
                chosen.append(known_as)
            except InputError as error:
                unfit.append(f"{known_as[0]}: {error}")
    if unfit:
        warnings.warn("\n  ".join([f"{len(unfit)} layers stay as they are, such as", *unfit[:3]]), stacklevel=3)
    return chosen


def _is_kept(model: torch.nn.Module, name: str, patterns: Sequence[str]) -> bool:
    """Whether a layer is the output layer, a router of experts, or one that the caller keeps."""
    *parents, own = name.split(".")
    routes = any(
        part in ("gate", "router", "shared_expert_gate")
        and hasattr(model.get_submodule(".".join(parents[:depth])), "experts")
        for depth, part in enumerate([*parents, own])
    )
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    is_output = own == "lm_head" or model.get_submodule(name) is output
    return routes or is_output or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
