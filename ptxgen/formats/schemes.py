"""Quantisation schemes: what the values are, how they are stored, and which of them share a scale."""

import math
import numbers
from functools import lru_cache
from typing import Any, NamedTuple

from attrs import evolve, field, fields, frozen

from ptxgen.errors import InputError, unknown
from ptxgen.formats.elements import ELEMENTS, Element

Block = tuple[int | None, int | None]
"""The numbers of rows and of columns that share a scale. None means all of them."""

MAX_EXTENT = 2**31 - 1


class Values(NamedTuple):
    """The type of a scheme's codes, and the lowest and highest value that it uses."""

    element: Element
    lowest: float
    highest: float

    @property
    def is_integer(self) -> bool:
        return self.element.name.startswith("s")

    @property
    def bits(self) -> int:
        """The bits that a code takes in memory, where fp6 takes a byte."""
        return 8 if self.element.bits == 6 else self.element.bits

    @property
    def top(self) -> float:
        """The value that a group's largest magnitude is scaled to, which is half of the range."""
        return (self.highest - self.lowest) / 2


_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m3": 7.5, "e3m2": 28.0, "e2m1": 6.0}
VALUES = {
    **{
        f"q{bits}{kind}": Values(ELEMENTS[f"s{bits}"], (kind == "s") - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1)
        for bits in (8, 4, 2)
        for kind in "fs"
    },
    **{name: Values(ELEMENTS[name], -largest, largest) for name, largest in _LARGEST.items()},
}
SCALE_TYPES = "f32", "bf16", "f16", "ue4m3", "ue8m0"
LAYOUTS = "plain", "interleaved", "tma"

_GRANULARITIES: dict[str, Block] = {"tensor": (None, None), "row": (1, None), "column": (None, 1)}
_FLAGS = {"true": True, "false": False, "1": True, "0": False}
_SWITCHES = "two_level", "packed_scales", "zero_point"


def _block(granularity: Any) -> Block:
    if isinstance(granularity, str):
        if granularity in _GRANULARITIES:
            return _GRANULARITIES[granularity]
        sizes = [
            None if size == "all" else int(size) if size.isdecimal() else 0 for size in granularity[:30].split("x")
        ]
    else:
        sizes = list(granularity) if isinstance(granularity, tuple | list) else [granularity]
    whole = all(size is None or (isinstance(size, numbers.Integral) and 1 <= size <= MAX_EXTENT) for size in sizes)
    if not whole or len(sizes) not in (1, 2):
        raise InputError(
            f'A granularity is "tensor", "row", "column", a group such as 32, or a block such as (128, 128); '
            f"not {granularity!r}."
        )
    rows, columns = [1, *sizes][-2:]
    return rows and int(rows), columns and int(columns)


def _lower(name: Any) -> Any:
    return str(name).lower() if isinstance(name, str | Element) else name


@frozen(repr=False, cache_hash=True)
class Scheme:
    """A quantisation scheme: the type of its codes, which of them share a scale, and how both are stored.

    A value is its code times its group's scale and, with `two_level`, times an f32 scale for the tensor. With
    `zero_point`, each group also has a whole number that is subtracted from its codes first. `store` and `recipe`
    default to the first of `stores` and of `recipes`. `axis` is the axis that a u32 store packs along.
    """

    value: str = field(converter=_lower)
    granularity: Block = field(default=(None, None), converter=_block)
    scale: str = field(default="f32", converter=_lower)
    store: str = field(default="", converter=_lower, kw_only=True)
    axis: int = field(default=-1, kw_only=True)
    two_level: bool = field(default=False, kw_only=True)
    recipe: str = field(default="", kw_only=True)
    layout: str = field(default="plain", kw_only=True)
    packed_scales: bool = field(default=False, kw_only=True)
    zero_point: bool = field(default=False, kw_only=True)
    text: str = field(init=False, eq=False)
    """The whole scheme as text, which `get_scheme` and the kernels' parameters take."""

    def __attrs_post_init__(self) -> None:
        for name, choices in {"value": list(VALUES), "scale": SCALE_TYPES, "layout": LAYOUTS}.items():
            if getattr(self, name) not in choices:
                raise unknown(name if name == "layout" else f"{name} type", getattr(self, name), choices)
        if self.two_level and self.scale not in ("ue4m3", "f16"):
            raise InputError(f"Scales of {self.scale} have all the range they need; two levels are for ue4m3 and f16.")
        for name, choices in {"store": self.stores, "recipe": self.recipes}.items():
            if (given := getattr(self, name) or choices[0]) not in choices:
                subject = f"{self.value} values" + f" with {self.scale} scales" * (name == "recipe")
                raise InputError(f"{subject} have no {name} {given!r}; use {' or '.join(map(repr, choices))}.")
            object.__setattr__(self, name, given)
        if self.axis != -1 and (self.axis, self.store) != (-2, "u32"):
            raise InputError(f'The axis is -1, or for store="u32" also -2; not {self.axis!r}. Transpose for another.')
        if self.layout == "interleaved" and (self.granularity not in ((1, 16), (1, 32)) or self.scale_bytes > 1):
            raise InputError('The interleaved layout holds ue4m3 or ue8m0 scales of groups of 16 or 32; use "plain".')
        if self.packed_scales and (self.scale != "ue8m0" or self.layout == "interleaved"):
            raise InputError('Only ue8m0 scales in the "plain" or the "tma" layout are packed four to a word.')
        is_plain = (self.layout, self.two_level, self.recipe) == ("plain", False, "divide") and self.scale_bytes > 1
        if self.zero_point and not (is_plain and self.value in ("q8f", "q4f", "q2f")):
            raise InputError(
                "Zero points are for q8f, q4f and q2f values, with one level of f32, bf16 or f16 scales, "
                'the "plain" layout and the recipe "divide".'
            )
        object.__setattr__(self, "text", self._text())

    def _text(self) -> str:
        block = "x".join(str(size or "all") for size in self.granularity)
        parts = [self.value, f"granularity={block}", f"scale={self.scale}", f"recipe={self.recipe}"]
        usual = {"store": self.stores[0], "axis": -1, "two_level": False, "layout": "plain", "packed_scales": False}
        usual["zero_point"] = False
        parts += [
            f"{name}={_lower(str(getattr(self, name)))}"
            for name, value in usual.items()
            if getattr(self, name) != value
        ]
        return ",".join(parts)

    def __repr__(self) -> str:
        return next((name for name, preset in SCHEMES.items() if preset == self), self.text)

    @property
    def values(self) -> Values:
        """The type and the range of the codes."""
        return VALUES[self.value]

    @property
    def stores(self) -> tuple[str, ...]:
        """The choices of `store`, which is how codes are packed in memory, with the default first."""
        return ("pairs", "u32") if self.value == "e2m1" else ("native", "u32") if self.values.bits == 8 else ("u32",)

    @property
    def recipes(self) -> tuple[str, ...]:
        """The choices of `recipe`, which is how a scale is computed from a group, with the default first."""
        by_deepseek = ("tilekernels", "tilekernels-pow2") if self.value in ("e4m3", "e2m1") else ()
        if self.two_level:
            return "finite", "torchao", *["compressed-tensors"] * (self.scale == "ue4m3")
        if self.scale == "ue8m0":
            return "floor", "up", "compressed-tensors", *by_deepseek[1:]
        return ("divide", "compressed-tensors", *by_deepseek) if self.scale == "f32" else ("divide",)

    @property
    def storage(self) -> Element:
        """The element type of the array that holds the codes."""
        return {"native": self.values.element, "pairs": ELEMENTS["e2m1x2"], "u32": ELEMENTS["u32"]}[self.store]

    @property
    def per_element(self) -> int:
        """The number of codes in one element of `storage`."""
        return 1 if self.store == "native" else self.storage.bits // self.values.bits

    @property
    def scale_bytes(self) -> int:
        """The size of one scale in bytes."""
        return ELEMENTS[self.scale].bits // 8

    @property
    def _per_group(self) -> int:
        """How many numbers are stored for a group: its scale, and then its zero point if it has one."""
        return 1 + self.zero_point

    def but(self, **changes: Any) -> "Scheme":
        """Return the scheme with some fields changed. A default `store` or `recipe` becomes the new default."""
        unchosen: dict[str, Any] = {
            name: "" for name in ("store", "recipe") if getattr(self, name) == getattr(self, f"{name}s")[0]
        }
        return evolve(self, **unchosen | changes)

    def data_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the stored codes for a tensor of `shape`, or raise `InputError` if the scheme cannot fit
        it.
        """
        block_rows, group = self.granularity
        if len(shape) < -self.axis:
            raise InputError(f"This needs {-self.axis} or more axes, not the shape {shape}; reshape it.")
        for axis, unit in [(-1, group if group and self.layout == "interleaved" else 1), (self.axis, self.per_element)]:
            if shape[axis] % unit:
                name = "last axis" if axis == -1 else "axis before the last"
                raise InputError(f"For {self} the {name} must be a multiple of {unit}, not {shape}; pad it with zeros.")
        if len(shape) > 2 and block_rows and shape[-2] % block_rows and math.prod(shape[:-2]) > 1:
            raise InputError(f"Blocks of {block_rows} rows would straddle the matrices of {shape}; cast each alone.")
        sizes = list(shape)
        sizes[self.axis] //= self.per_element
        return tuple(sizes)

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the logical shape of the scales for a tensor of `shape`, whatever their layout in memory."""
        block_rows, group = self.granularity
        columns = (shape[-1] + group - 1) // group if group else 1
        if block_rows is None:
            return 1, columns
        return *shape[:-2], *((rows + block_rows - 1) // block_rows for rows in shape[-2:-1]), columns


_MX = {"mxfp4": "e2m1", "mxfp6": "e2m3", "mxfp6_e3m2": "e3m2", "mxfp8": "e4m3", "mxfp8_e5m2": "e5m2"}
SCHEMES = {
    "nvfp4": Scheme("e2m1", 16, "ue4m3", two_level=True, layout="interleaved"),
    **{name: Scheme(value, 32, "ue8m0", layout="interleaved") for name, value in _MX.items()},
    "fp8": Scheme("e4m3", "tensor"),
    "fp8_token": Scheme("e4m3", "row"),
    "fp8_block": Scheme("e4m3", (128, 128)),
    "int8": Scheme("q8s", "row"),
    "int4": Scheme("q4s", 32),
    "int2": Scheme("q2s", 32),
}


def get_scheme(scheme: Scheme | str) -> Scheme:
    """Return the scheme for a text: a preset or a value type, followed by any fields to change.

    Examples are "nvfp4", "mxfp4,recipe=up" and "q4f,granularity=64,scale=f16". A `Scheme` is returned as it is.
    """
    if not isinstance(scheme, Scheme | str):
        raise InputError(f'A scheme is a name such as "nvfp4", or a formats.Scheme; not {scheme!r}.')
    return scheme if isinstance(scheme, Scheme) else _parse(scheme)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Scheme:
    start, *settings = (part.strip().lower() for part in text.split(","))
    if start not in SCHEMES and start not in VALUES:
        raise unknown("scheme", start, [*SCHEMES, *VALUES])
    changes: dict[str, Any] = {}
    names = [each.name for each in fields(Scheme) if each.init]
    for name, _, value in (map(str.strip, setting.partition("=")) for setting in settings):
        if name not in names:
            raise unknown("field of a scheme", name, names)
        if name in _SWITCHES and value not in _FLAGS:
            raise unknown(f"value of {name}", value, _FLAGS)
        choices: dict[str, Any] = {**dict.fromkeys(_SWITCHES, _FLAGS), "axis": {"-1": -1, "-2": -2}}
        changes[name] = choices.get(name, {}).get(value, value)
    return (SCHEMES.get(start) or Scheme(start)).but(**changes)
