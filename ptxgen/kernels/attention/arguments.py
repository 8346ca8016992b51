"""The attention kernels' arguments. A build has only those that its options use."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, get_type_hints

from attrs import evolve

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.kernel import Kernel, Variant
from ptxgen.builder.params import Param
from ptxgen.ir.program import Argument, ParamValue
from ptxgen.isa.table import require_on
from ptxgen.isa.targets import Target
from ptxgen.kernels.attention.options import MMA, Options

Given = Mapping[str, Any]
"""A kernel's arguments by name. A stride may be a plain number."""

CACHE_PARAMS = "kv_heads", "head", "dtype", "cache", "page_size", "align", "scale_align"
SHARED_PARAMS = "heads", *CACHE_PARAMS, "queries", "windowed", "capped", "sinks", "lse"


def pointers(**types: str | bool) -> list[Argument]:
    """A pointer for each name whose type is not False."""
    return [Argument(name, "u64", to) for name, to in types.items() if isinstance(to, str)]


def scalars(type_: str, **is_used: object) -> list[Argument]:
    return [Argument(name, type_) for name, used in is_used.items() if used]


def cache_arguments(options: Options) -> list[Argument]:
    """The cache's arrays, their strides in bytes, and the scales of quantised keys and values."""
    found = pointers(**dict.fromkeys(options.planes, "any"))
    found += pointers(k_scale=options.is_quantized and "f32", v_scale=options.is_quantized and "f32")
    outer = ("page", "u32") if options.page_size else ("batch", "u64")
    for plane in options.planes:
        found += [
            Argument(f"{plane}_{axis}_stride", type_) for axis, type_ in [outer, ("token", "u32"), ("head", "u64")]
        ]
    return found + scalars("u32", pages=options.page_size)


def sequence_arguments(options: Options) -> list[Argument]:
    """The results, and what describes the sequences and the softmax."""
    return [
        *pointers(out=options.dtype, lse=options.lse and "f32", lengths="u32"),
        *pointers(block_table=bool(options.page_size) and "u32", counts=options.queries == "counted" and "u32"),
        *pointers(query_starts=options.queries == "packed" and "u32", sinks=options.sinks and "f32"),
        *scalars(
            "u32", sequences=True, tokens=True, capacity=True, added=not options.page_size, window=options.windowed
        ),
        *scalars("f32", scale=True, softcap=options.capped),
    ]


def query_arguments(options: Options) -> list[Argument]:
    """The queries, and their strides in elements."""
    return [
        *pointers(q=options.dtype),
        *scalars("u64", q_batch_stride=options.queries != "packed"),
        *scalars("u32", q_token_stride=True, q_head_stride=True),
    ]


class AttentionKernel(Kernel):
    """A kernel whose parameters are some fields of `Options`, and whose arguments and bounds follow from them."""

    def __init__(
        self,
        name: str,
        function: Callable[[Builder, Options, Given], None],
        params: Iterable[str],
        declare: Callable[[Options], tuple[list[Argument], Bounds]],
        *,
        requires: str = MMA,
        **defaults: Any,
    ) -> None:
        super().__init__(function, Bounds(), None)
        self.name = name
        self._params, self._declare, self._needs, self._usual = tuple(params), declare, requires, Options(**defaults)

    @cached_property
    def _signature(self) -> tuple[tuple[Argument, ...], dict[str, Param]]:
        hints, parameters = get_type_hints(Options), inspect.signature(Options).parameters
        params = (Param.of(parameters[name], hints[name]) for name in self._params)
        return (), {param.name: evolve(param, default=getattr(self._usual, param.name)) for param in params}

    def params_of(self, options: Options) -> dict[str, ParamValue]:
        """Those of the options that this kernel has as parameters."""
        return {name: getattr(options, name) for name in self._params}

    def _variant(self, target: Target, params: dict[str, ParamValue]) -> Variant:
        require_on(self._needs, target)
        changes: dict[str, Any] = {"heads": params["kv_heads"], **params}
        arguments, bounds = self._declare(options := evolve(self._usual, **changes))

        def body(k: Builder, *values: Any) -> None:
            self._function(k, options, {each.name: value for each, value in zip(arguments, values, strict=True)})

        return Variant(params, tuple(arguments), bounds, body)
