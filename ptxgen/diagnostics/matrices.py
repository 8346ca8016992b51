"""Trials of every `mma.sync` and `wgmma` that a target has. The host's reference is a product of plain matrices."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ptxgen.diagnostics import fragments
from ptxgen.diagnostics.fragments import Array
from ptxgen.diagnostics.trial import Trial, Trials
from ptxgen.formats.dtypes import as_dtype
from ptxgen.ir.program import Program
from ptxgen.isa.forms import Variant, role
from ptxgen.isa.operands import Value, Values
from ptxgen.isa.table import instructions
from ptxgen.isa.targets import Target

_TEXT = """.version {version}
.target {target}
.address_size 64
.visible .entry trial(.param .u64 out, .param .u64 registers, .param .u64 image) .reqntid {threads} {{
.shared .align 1024 .b8 tiles[{image_bytes}];
.reg .b32 %t, %s, %word; .reg .b64 %out, %in, %image, %step, %start; .reg .pred %keep;
mov.u32 %t, %tid.x; mul.wide.u32 %step, %t, 8; setp.eq.u32 %keep, %t, %t;
ld.param.u64 %out, [out]; ld.param.u64 %in, [registers]; ld.param.u64 %image, [image];
add.u64 %out, %out, %step; add.u64 %in, %in, %step;
{body}
ret;
}}
"""
_COPY = """mov.u32 %s, tiles; shr.u32 %word, %s, 4; and.b32 %word, %word, 0x3FFF; cvt.u64.u32 %start, %word;
mad.lo.u32 %s, %t, 4, %s; mad.wide.u32 %image, %t, 4, %image;"""


def variants_on(prefix: str, target: Target) -> Iterator[Variant]:
    forms = dict.fromkeys(form for name, rows in instructions().items() if name.startswith(prefix) for _, form in rows)
    for form in forms:
        for choice in form.choices():
            yield from (variant for variant in form.variants(*choice) if variant.needs.met_by(target))


def matrix_trials(target: Target) -> Trials:
    trials: Trials = {}
    for variant in variants_on("mma", target):
        quartered = facts_of(variant)[0] == [8, 8, 4] and "f16" in variant.qualifiers
        trials[variant.spelling] = partial(_quarters if quartered else _product, target, variant)
    for variant in variants_on("wgmma.mma_async", target):
        (_, n, _), from_shared = facts_of(variant)[0], isinstance(variant.sources["a"], Value)
        if "aligned" not in variant.qualifiers or "satfinite" in variant.qualifiers or n not in (8, 64, 256):
            continue
        swizzles = (0, *[32] * ("metadata" not in variant.sources), 64, 128) if n == 64 else (128,)
        for swizzle, transposed in (
            (s, t) for s in swizzles for t in {False, n == 64 and "trans_b" in variant.sources}
        ):
            name = f"{variant.spelling}, A in {'shared memory' if from_shared else 'registers'}, swizzle {swizzle}"
            trials[name + ", transposed" * transposed] = partial(_product, target, variant, swizzle, transposed)
    return trials


def facts_of(variant: Variant) -> tuple[list[int], list[str]]:
    shape = next(word for word in variant.qualifiers if re.match(r"m\d", word))
    return list(map(int, re.findall(r"\d+", shape))), [word for word in variant.qualifiers if role(word) == "type"]


def _last(slot: Any) -> int:
    """Return the highest selector, since other compilers' PTX already confirms the lowest."""
    return int(slot.allowed[-1])


def _product(target: Target, variant: Variant, swizzle: int = 0, transposed: bool = False) -> Trial:
    (m, n, k), (sums, *names) = facts_of(variant)
    random, words, slots = np.random.default_rng(0), variant.qualifiers, variant.sources
    in_bytes = any(word.endswith("f8f6f4") for word in words)
    a, b = fragments.exact_values(random, names[0], m, k), fragments.exact_values(random, names[1], n, k)
    c = fragments.exact_addends(random, sums, m, n)
    given: dict[str, Array | str] = {"scale_d": "%keep", "scale_a": "1", "scale_b": "1"}
    given |= dict.fromkeys(["trans_a", "trans_b"], str(int(transposed)))
    held = {"a": a, "b": b}
    if "metadata" in slots:
        unit, selector = "e2m1x2" if names[0] == "e2m1" and not in_bytes else names[0], _last(slots["selector"])
        a, held["a"], metadata = fragments.sparsified(random, a, unit, selector)
        given |= {"metadata": metadata[None], "selector": str(selector)}
    if "block_scale" in words:
        count = next((int(word[-2]) for word in words if word.startswith("scale_vec::")), 1 if in_bytes else 2)
        a, b = (x * _scales(random, variant, name, x.shape, count, given) for name, x in [("a", a), ("b", b)])

    image = np.zeros(0, np.uint8)
    for (name, values), type_name in zip(held.items(), names, strict=False):
        rows = fragments.encoded(values, type_name, in_bytes=in_bytes)
        if isinstance(slots[name], Values):
            given[name] = fragments.operand_registers(rows, 8 if sums == "f64" else 4)
        else:
            tile, descriptor = fragments.shared_image(rows, swizzle, transposed=transposed)
            given[name], image = f"descriptor {descriptor + len(image) // 16}", np.concatenate([image, tile])
    given["c" if "c" in slots else "d"] = fragments.sum_registers(c, sums)
    product = (a[:, None] ^ b).sum(-1) if "xor" in words else a @ b.T
    return _trial(target, variant, given, fragments.sum_registers(product + c, sums), image)


def _scales(
    random: np.random.Generator, variant: Variant, name: str, shape: tuple[int, ...], count: int, given: dict[str, Any]
) -> Array:
    """Return each element's scale, and add the register of scales and its selectors to `given`."""
    selectors, row = variant.sources[f"select_{name}"], np.arange(shape[0])
    assert isinstance(selectors, Values)
    (byte, thread), scales = map(_last, selectors.items), 2.0 ** random.integers(-1, 2, (32, 4))
    dtype = as_dtype(facts_of(variant)[1][-1].replace("ue4m3", "e4m3"))
    given[f"scale_{name}"], given[f"select_{name}"] = scales.astype(dtype).view("u4").T, f"{{{byte}, {thread}}}"
    lanes = 4 * (row % 8) + (2 * thread + row // 8 if name == "a" else thread)
    return np.repeat(scales[lanes, byte : byte + count], shape[1] // count, axis=1)


def _quarters(target: Target, variant: Variant) -> Trial:
    """m8n8k4 on f16, where each quarter of the warp has a product of its own."""
    (sums, _, _, addend), random = facts_of(variant)[1], np.random.default_rng(0)
    (a, b), c = fragments.exact_values(random, "f16", 2, 4, 8, 4), fragments.exact_addends(random, "f16", 4, 8, 8)
    lane, i = np.arange(32), np.arange(8)[:, None]
    quarter, upper, layouts = lane // 4 % 4, lane // 16 * 4, [w for w in variant.qualifiers if w in ("row", "col")]

    def operand(x: Array, along_k: bool) -> Array:
        held = x[quarter, upper + lane % 4, i[:4]] if along_k else x[quarter, upper + i[:4], lane % 4]
        return fragments.as_registers(held, "f16")

    def total(x: Array, name: str) -> Array:
        place = (lane % 4, i) if name == "f16" else (lane % 2 + (i & 2), (i & 4) + (lane & 2) + i % 2)
        return fragments.as_registers(x[quarter, upper + place[0], place[1]], name)

    given = {"a": operand(a, layouts[0] == "row"), "b": operand(b, layouts[1] == "col"), "c": total(c, addend)}
    return _trial(target, variant, given, total(a @ b.swapaxes(1, 2) + c, sums), np.zeros(0, np.uint8))


def _trial(target: Target, variant: Variant, given: Mapping[str, Array | str], expected: Array, image: Array) -> Trial:
    """Return the trial of one instruction. Each register is loaded from, or stored to, 8 bytes of its own."""
    threads, bits = expected.shape[1], 8 * expected.itemsize
    lines, operands, rows = [_COPY] * bool(len(image)), list[str](), list[Array]()
    for offset in range(0, len(image), 4 * threads):
        lines.append(f"ld.global.b32 %word, [%image+{offset}]; st.shared.b32 [%s+{offset}], %word;")
    for name, slot in variant.slots.items():
        value = given.get(name, expected[:, :0])
        if isinstance(value, str):
            if value.startswith("descriptor"):
                lines.append(f".reg .b64 %{name}; add.u64 %{name}, %start, {value.split()[1]};")
            operands.append(f"%{name}" if value.startswith("descriptor") else value)
            continue
        lines.append(f".reg .b{8 * value.itemsize} %{name}<{len(value)}>;")
        for number, row in enumerate(value if value.size else []):
            lines.append(f"ld.global.b{8 * value.itemsize} %{name}{number}, [%in+{8 * threads * len(rows)}];")
            rows.append(row.astype(np.uint64))
        registers = ", ".join(f"%{name}{number}" for number in range(len(value)))
        operands.append(f"{{{registers}}}" if isinstance(slot, Values) else registers)
    statement = f"{variant.spelling} {', '.join(operands)};"
    if len(image):
        lines.append("fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;")
        statement += " wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
    lines += [statement, *(f"st.global.b{bits} [%out+{8 * threads * n}], %d{n};" for n in range(len(expected)))]
    version, size = max(target.ptx, variant.needs.floors[target]), max(1024, len(image))
    text = _TEXT.format(version=version, target=target, threads=threads, image_bytes=size, body="\n".join(lines))
    arguments = np.zeros(expected.shape, np.uint64), np.array(rows), image
    return Trial(Program(text, "trial.ptx"), arguments, {0: expected.astype(np.uint64)})
