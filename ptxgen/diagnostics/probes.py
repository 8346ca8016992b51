"""Probes: kernels that run one instruction on hard inputs, so that a GPU's bits can be recorded and replayed.

The trials of the self-test use values whose results the manual fixes. A probe has no expected result of its own, and
goes where only hardware can tell: NaNs, subnormals, division by zero, and the sums inside the tensor cores.
"""

import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ptxgen.diagnostics import fragments
from ptxgen.diagnostics.matrices import facts_of, variants_on
from ptxgen.formats.dtypes import as_dtype
from ptxgen.isa.forms import Variant
from ptxgen.isa.operands import Either, Slot, Value, Values
from ptxgen.isa.rows import convert, floats, integer, logic
from ptxgen.isa.targets import WARP_SIZE, Target
from ptxgen.isa.types import Type, b32, pred, raw
from ptxgen.runtime.device import Device

LANES = 256
_SPELLINGS_PER_ROW = 48
"""`set`, `setp` and `cvt` have thousands, of which an even sample is probed."""
_FLOATS = {"f64": "f64", "f32": "f32", "tf32": "f32", "f16": "f16", "bf16": "bf16"}
_STYLES = "ordinary", "spread", "tiny", "special"
_TEXT = """.version {version}
.target {target}
.address_size 64
.visible .entry probe(.param .u64 out, .param .u64 in) {{
.reg .b32 %thread, %lane, %word; .reg .b64 %out, %in;
mov.u32 %thread, %tid.x; mov.u32 %lane, %ctaid.x; mad.lo.u32 %lane, %lane, {block}, %thread;
ld.param.u64 %out, [out]; mad.wide.u32 %out, %lane, 8, %out;
ld.param.u64 %in, [in]; mad.wide.u32 %in, %lane, 8, %in;
{body}
ret;
}}
"""
# Every thread's B words fill a tile of 8 rows and 32 bytes, without a swizzle, whose two halves are 128 bytes apart.
_WGMMA_BEFORE = """.shared .align 1024 .b8 tile[512]; .reg .b32 %tile; .reg .b64 %b; .reg .pred %keep;
mov.u32 %tile, tile; mad.lo.u32 %word, %thread, 4, %tile; st.shared.b32 [%word], {word};
bfe.u32 %word, %tile, 4, 14; cvt.u64.u32 %b, %word; or.b64 %b, %b, 0x1000080000; setp.eq.u32 %keep, %word, %word;
fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;"""
_WGMMA_AFTER = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


class Probe(NamedTuple):
    """A kernel `probe(out, in)`, and its launch. `blank` is an array of zeros, of the result's shape and type."""

    name: str
    ptx: str
    inputs: NDArray[Any]
    blank: NDArray[Any]
    grid: int
    block: int

    def run(self, device: Device) -> NDArray[Any]:
        """Launch the probe, and return what it wrote."""
        out = device.array(self.blank)
        device.load(self.ptx).launch(out, device.array(self.inputs), grid=self.grid, block=self.block)
        return out.numpy()


class _Body:
    """The registers of one instruction. Each is loaded from, or stored to, a row with 8 bytes for each lane."""

    def __init__(self, lanes: int) -> None:
        self._lanes, self._loads, self._stores = lanes, list[str](), list[str]()
        self._rows: list[NDArray[Any]] = []

    def _register(self, type_: Type) -> str:
        self._loads.append(f".reg .{raw(type_)} %r{len(self._loads)};")
        return f"%r{len(self._loads) - 1}"

    def source(self, type_: Type, values: NDArray[Any]) -> str:
        name, place = self._register(type_), f"[%in+{8 * self._lanes * len(self._rows)}]"
        self._rows.append(values)
        as_predicate = f"ld.global.b32 %word, {place}; setp.ne.u32 {name}, %word, 0;"
        self._loads.append(as_predicate if type_ is pred else f"ld.global.{raw(type_)} {name}, {place};")
        return name

    def result(self, type_: Type, name: str = "") -> str:
        """Store a register after the instruction: that named, or a new one."""
        name, place = name or self._register(type_), f"[%out+{8 * self._lanes * len(self._stores)}]"
        as_predicate = f"selp.b32 %word, 1, 0, {name}; st.global.b32 {place}, %word;"
        self._stores.append(as_predicate if type_ is pred else f"st.global.{raw(type_)} {place}, {name};")
        return name

    def probe(self, name: str, variant: Variant, target: Target, lines: list[str], block: int) -> Probe:
        version, body = max(target.ptx, variant.needs.floors[target]), "\n".join([*self._loads, *lines, *self._stores])
        ptx = _TEXT.format(version=version, target=target, block=block, body=body)
        blank = np.zeros((len(self._stores), self._lanes), np.uint64)
        return Probe(name, ptx, np.array(self._rows, np.uint64), blank, self._lanes // block, block)


def all_probes(target: Target) -> Iterator[Probe]:
    """Yield the probes of a target's tensor-core sums, and then those of its scalar instructions."""
    for variant in [*variants_on("mma", target), *variants_on("wgmma.mma_async", target)]:
        (_, n, _), (sums, *_) = facts_of(variant)
        in_registers = isinstance(variant.sources["a"], Values) and "aligned" in variant.qualifiers
        if sums in ("f16", "f32") and n == 8 and in_registers and "metadata" not in variant.sources:
            yield _matrix_probe(variant, target)
    for form in (
        form for chapter in (integer, floats, logic, convert) for each in chapter.FAMILIES for form in each.forms
    ):
        variants = (variant for choice in form.choices() for variant in form.variants(*choice))
        usable = [variant for variant in variants if variant.needs.met_by(target) and _is_scalar(variant)]
        for index in np.unique(np.linspace(0, len(usable) - 1, min(len(usable), _SPELLINGS_PER_ROW), dtype=int)):
            yield _scalar_probe(usable[index], target)


def _items(slot: Slot) -> tuple[Any, ...]:
    return slot.items if isinstance(slot, Values | Either) else (slot,)


def _is_scalar(variant: Variant) -> bool:
    """Whether it computes registers of up to 64 bits from other registers."""
    items = [item for slot in variant.slots.values() for item in _items(slot)]
    is_plain = all(isinstance(item, Value) and item.type.bits <= 64 for item in items)
    return is_plain and bool(variant.results and variant.sources)


def _scalar_probe(variant: Variant, target: Target) -> Probe:
    body, operands, types = _Body(LANES), [], list[str]()

    def operand(value: Value, is_result: bool) -> str:
        if is_result:
            return body.result(value.type)
        if value.constant_only or value.allowed:
            return str(value.allowed[-1] if value.allowed else 0xB4)
        types.append(str(value.type))
        return body.source(value.type, _hard_values(value.type, len(types)))

    for name, slot in variant.slots.items():
        parts = [operand(item, name in variant.results) for item in _items(slot)]
        operands.append("{" + ", ".join(parts) + "}" if isinstance(slot, Values) else "|".join(parts))
    lines = [f"{variant.spelling} {', '.join(operands)};"]
    if variant.name.partition(".")[0] in ("addc", "subc", "madc"):  # Odd lanes come with a carry.
        lines.insert(0, "shl.b32 %word, %lane, 31; add.cc.u32 %word, %word, %word;")
    if "cc" in variant.qualifiers:
        lines.append(f"addc.u32 {body.result(b32)}, 0, 0;")
    results = "|".join(str(item.type) for slot in variant.results.values() for item in _items(slot))
    return body.probe(f"{variant.spelling} ({results} = {', '.join(types)})", variant, target, lines, LANES)


@cache
def _hard_values(type_: Type, position: int) -> NDArray[np.uint64]:
    """Return the bits of each lane's operand: edge cases of its type, then ordinary values, then any bits."""
    random, element = np.random.default_rng([position, zlib.crc32(str(type_).encode())]), type_.element
    width, packed = type_.bits // type_.lanes, np.zeros(LANES, np.uint64)
    for lane in range(type_.lanes):
        codes = random.integers(0, 1 << element.bits, LANES, np.uint64)
        if str(element) in _FLOATS:
            dtype = as_dtype(_FLOATS[str(element)])
            ordinary = random.normal(size=LANES // 4) * 4.0 ** random.integers(-3, 6, LANES // 4)
            values = np.concatenate([random.choice(_float_edges(dtype), LANES // 2), ordinary]).astype(dtype)
            codes[: len(values)] = values.view(f"u{dtype.itemsize}")
        elif element.kind in ("signed", "unsigned", "bits"):
            edges = [(sign << power) - less for sign in (1, -1) for power in (0, 7, 15, 23, 31, 63) for less in (0, 1)]
            codes[: LANES // 2] = random.choice(
                np.array([edge % (1 << width) for edge in edges], np.uint64), LANES // 2
            )
            codes[LANES // 2 : 3 * LANES // 4] = random.integers(0, 70, LANES // 4)  # As shifts and bit positions.
        packed |= codes << np.uint64(width * lane)
    return packed


def _float_edges(dtype: np.dtype[Any]) -> NDArray[np.float64]:
    info = ml_dtypes.finfo(dtype)
    least, tiny, largest = map(float, (info.smallest_subnormal, info.tiny, info.max))
    edges = np.array([0, 0.5, 1, 1.5, 2.5, least, tiny, largest, min(2**31, largest), np.inf, np.nan])
    return np.concatenate([edges, -edges])


def _matrix_probe(variant: Variant, target: Target) -> Probe:
    """Each block multiplies values of one style. No layout matters, since every register is filled alike."""
    sums, of_a, of_b, *others = facts_of(variant)[1]
    names = {"a": of_a, "b": of_b, "c": others[0] if others else sums, "d": sums}
    is_wgmma, in_bytes = variant.name.startswith("wgmma"), any(word.endswith("f8f6f4") for word in variant.qualifiers)
    block, random = WARP_SIZE * (4 if is_wgmma else 1), np.random.default_rng(zlib.crc32(variant.spelling.encode()))
    body, operands, lines = _Body(block * len(_STYLES)), [], []

    def register(name: str) -> str:
        words = [_matrix_words(random, names[name], style, block, in_bytes) for style in _STYLES]
        return body.source(b32, np.concatenate(words))

    for name, slot in variant.slots.items():
        if name == "d":
            parts = [body.result(b32, register(name) if is_wgmma else "") for _ in _items(slot)]
        elif name == "b" and is_wgmma:
            parts, lines = ["%b"], [_WGMMA_BEFORE.format(word=register(name))]
        elif name in names:
            parts = [register(name) for _ in _items(slot)]
        elif name in ("scale_a", "scale_b") and not is_wgmma:
            codes = random.integers(*((119, 136) if others[-1] == "ue8m0" else (1, 127)), 4 * block * len(_STYLES))
            parts = [body.source(b32, codes.astype(np.uint8).view(np.uint32))]
        else:
            parts = [{"scale_d": "%keep", "scale_a": "1", "scale_b": "1"}.get(name, "0")] * len(_items(slot))
        operands.append("{" + ", ".join(parts) + "}" if isinstance(slot, Values) else parts[0])
    lines += [f"{variant.spelling} {', '.join(operands)};", *[_WGMMA_AFTER] * is_wgmma]
    return body.probe(variant.spelling, variant, target, lines, block)


def _matrix_words(random: np.random.Generator, name: str, style: str, count: int, in_bytes: bool) -> NDArray[Any]:
    """Return `count` words full of one type."""
    dtype, size = as_dtype(_FLOATS.get(name, name)), 8 * count
    values, tiny = random.normal(size=size), float(ml_dtypes.finfo(dtype).tiny)
    if style == "spread":
        values *= 2.0 ** random.integers(-6, 6, size)
    elif style == "tiny":
        values *= random.choice([0, tiny, tiny**0.5, 2.0**-12], size)
    elif style == "special":
        values = np.where(random.random(size) < 0.05, random.choice(_float_edges(dtype), size), values)
    with np.errstate(all="ignore"):
        return fragments.encoded(values, name, in_bytes=in_bytes).view(np.uint32)[:count]
