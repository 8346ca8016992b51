"""What a model's configuration says of its quantisation. Whatever is not implemented is refused by its field."""

import re
import reprlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ptxgen.checkpoints.conventions import CONVENTIONS, Convention, formats_of
from ptxgen.checkpoints.source import Model, read_json
from ptxgen.errors import InputError
from ptxgen.formats.schemes import Block, Scheme
from ptxgen.records import field

MODELOPT_FILE = "hf_quant_config.json"
Fields = dict[str, Any]


class Rule(NamedTuple):
    """What the configuration says of some layers."""

    target: str = ".*"
    """A regular expression for the start of their names."""
    bits: int = 0
    block: Block | None = None
    symmetric: bool = False
    activations: str = ""
    """The scheme of their inputs; empty where those stay in 16 bits, or where a stored scale alone tells it."""


class Settings(NamedTuple):
    """A model's `quant_method`, the conventions that its tensors may follow, and its rules, the most specific first."""

    method: str
    conventions: tuple[Convention, ...]
    rules: tuple[Rule, ...] = ()

    @classmethod
    def of(cls, model: Model) -> "Settings":
        """Without a configuration, every convention is possible that the tensors alone can tell."""
        config = field(model.config, "quantization_config", dict, None) or {}
        beside = [path for path in model.companions if path.name == MODELOPT_FILE]
        if config.get("quant_method", "modelopt") == "modelopt" and (beside or "quant_algo" in config):
            config = (field(read_json(beside[0]), "quantization", dict) if beside else config) | {
                "quant_method": "modelopt"
            }
        if not config:
            return cls("", tuple(each for each in CONVENTIONS if each.value))
        method = _choice(config, "quant_method", _READERS)
        known, (named, rules) = formats_of(method), _READERS[method](config)
        return cls(method, (known[named],) if named else tuple(known.values()), tuple(rules))

    def rule_for(self, layer: str) -> Rule:
        return next((rule for rule in self.rules if re.match(rule.target, layer)), Rule())


def _choice(fields: Fields, name: str, implemented: Collection[Any], default: Any = None) -> Any:
    """Return a field, which must be one of the `implemented` values. The case of text does not count."""
    value = default if fields.get(name) is None else fields[name]
    for each in implemented:
        if value == each or (isinstance(value, str) and value.lower() == str(each).lower()):
            return each
    known = ", ".join(repr(each) for each in implemented if each is not None)
    raise InputError(
        f"The model is quantised with a {name} of {reprlib.repr(value)}, which is not implemented"
        + (f"; ptxgen reads {known}." if known else "; start from the original weights.")
    )


def _absent(fields: Fields, *names: str) -> None:
    for name in names:
        _choice({name: fields.get(name) or None}, name, [None])


def _block(fields: Fields, name: str) -> Block:
    """Return the rows and columns that share a scale, from a group's size or a block's shape."""
    try:
        return (1, None) if fields.get(name) == -1 else Scheme("e4m3", field(fields, name, (int, list))).granularity
    except InputError:
        raise InputError(f"The model's {name} must be positive, not {reprlib.repr(fields.get(name))}.") from None


def _granularity(arguments: Fields, whole_rows: str) -> Block:
    """Read compressed-tensors' description of weights or of inputs. `whole_rows` is its word for a scale per row."""
    usual = "group" if arguments.get("group_size") else "tensor"
    strategy = _choice(arguments, "strategy", ["tensor", whole_rows, "group", "tensor_group", "block"], usual)
    if strategy in ("tensor", whole_rows):
        return 1 if strategy == whole_rows else None, None
    return _block(arguments, "block_structure" if strategy == "block" else "group_size")


def _inputs(arguments: Fields) -> str:
    """Return the scheme of a group's `input_activations`."""
    if not arguments or arguments.get("num_bits") == 16:
        return ""
    is_float, block = _choice(arguments, "type", ["float", "int"], "int") == "float", _granularity(arguments, "token")
    bits = _choice(arguments, "num_bits", [4, 8] if is_float else [8], 8)
    _choice(arguments, "symmetric", [True], True)
    if bits == 4:
        return {16: "nvfp4", 32: "mxfp4,recipe=compressed-tensors"}[_choice(arguments, "group_size", [16, 32])]
    if block != (None, None):
        _choice(arguments, "dynamic", [True], False)
    if is_float and "uint8" in str(arguments.get("scale_dtype")):
        return "mxfp8,recipe=compressed-tensors"
    return Scheme("e4m3" if is_float else "q8f", block).text


def _pattern(target: object) -> tuple[int, str]:
    """Return a target's rank and its regular expression. Layers' names rank first, then patterns, then classes."""
    if not isinstance(target, str):
        raise InputError(f"The model's targets must be names or patterns, not {reprlib.repr(target)}.")
    if not target.startswith("re:"):
        return (2, ".*") if target[:1].isupper() and "." not in target else (0, f"{re.escape(target)}$")
    try:
        return 1, re.compile(target[3:]).pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"The model's targets hold {reprlib.repr(target)}, which is no pattern: {error}.") from None


def _compressed_tensors(config: Fields) -> tuple[str, list[Rule]]:
    formats, ranked = [*formats_of("compressed-tensors"), "naive-quantized", "mixed-precision"], []
    _absent(config, "transform_config", "moe_sparsity_config")
    if (sparsity := field(config, "sparsity_config", dict, None)) and sparsity.get("format") != "dense":
        _absent(config, "sparsity_config")
    groups = field(config, "config_groups", dict, None) or {}
    for group in (field(groups, name, dict) for name in groups):
        if not (weights := field(group, "weights", dict, None)):  # It quantises attention or the cache alone.
            continue
        _choice(group, "format", formats, config.get("format"))
        _absent(group, "output_activations")
        _absent(weights, "sub_block_structure")
        _choice(weights, "actorder", ["weight", "static", False], False)
        _choice(weights, "type", ["float", "int"], "int")
        rule = Rule(
            bits=_choice(weights, "num_bits", [4, 8], 8),
            block=_granularity(weights, "channel"),
            symmetric=_choice(weights, "symmetric", [True, False] if weights.get("type") != "float" else [True], True),
            activations=_inputs(field(group, "input_activations", dict, None) or {}),
        )
        ranked += [(_pattern(target), rule) for target in field(group, "targets", list, ["Linear"])]
    return "", [rule._replace(target=pattern) for (_, pattern), rule in sorted(ranked, key=lambda each: each[0][0])]


def _modelopt(config: Fields) -> tuple[str, list[Rule]]:
    algorithms = {"NVFP4": "", "W4A16_NVFP4": "", "FP8": "", "FP8_PER_CHANNEL_PER_TOKEN": "fp8_token"}
    if (algorithm := _choice(config, "quant_algo", [*algorithms, "MIXED_PRECISION", None])) != "MIXED_PRECISION":
        return "", [Rule(activations=algorithms.get(algorithm, ""))]
    layers = field(config, "quantized_layers", dict)
    named = {name: _choice(field(layers, name, dict), "quant_algo", algorithms) for name in layers}
    return "", [
        Rule(rf"{re.escape(name)}\b", activations=algorithms[named[name]]) for name in named if algorithms[named[name]]
    ]


def _fp8(config: Fields) -> tuple[str, list[Rule]]:
    _choice(config, "fmt", ["e4m3"], "e4m3")
    is_dynamic = _choice(config, "activation_scheme", ["dynamic", "static"], "dynamic") == "dynamic"
    block = _block(config, "weight_block_size") if config.get("weight_block_size") else None
    rounding = ",recipe=tilekernels-pow2" * (_choice(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0")
    inputs = Scheme("e4m3", (1, block and block[1])).text + rounding
    return "", [Rule(block=block, activations=inputs * is_dynamic)]


def _awq(config: Fields) -> tuple[str, list[Rule]]:
    for name in ("version", "format", "checkpoint_format"):
        _choice(config, name, ["gemm"], "gemm")
    _choice(config, "zero_point", [True], True)
    return "gemm", [Rule(bits=_choice(config, "bits", [4]), block=_block(config, "group_size"))]


def _gptq(config: Fields) -> tuple[str, list[Rule]]:
    block = _block(config, "group_size")
    if block[1] and not config.get("static_groups"):  # Otherwise the order of quantising leaves the groups in place.
        _choice(config, "desc_act", [False], False)
    _absent(config, "dynamic", "adapter", "rotation", "is_marlin_format")
    _choice(config, "pack_dtype", ["int32"], "int32")
    named = _choice(
        config, "checkpoint_format" if "checkpoint_format" in config else "format", formats_of("gptq"), "gptq"
    )
    return named, [Rule(bits=_choice(config, "bits", [2, 4, 8]), block=block, symmetric=bool(config.get("sym", True)))]


_READERS: dict[str, Callable[[Fields], tuple[str, list[Rule]]]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "mxfp4": lambda config: ("", []),
    "awq": _awq,
    "gptq": _gptq,
}
"""Each returns the one format that the configuration allows, or "" for any of the producer's, and its rules."""
