"""Instances of the instruction table's rows, to hand to ptxas and to the simulator."""

import random
import re
import tempfile
from pathlib import Path

from ptxgen.isa.operands import Either, Memory, Name, Tensor, Value, Values
from ptxgen.isa.rows import FAMILIES
from ptxgen.isa.types import raw
from ptxgen.toolchain.tools import run_tool

FORMS = [form for family in FAMILIES for form in family.forms]

_BATCH = 5000
_NAMES = {"variable": "tile", "label": "end", "sink": "_"}
_VARIABLES = {"global": "heap", "const": "table", "local": "stack", "param": "blob", "param::entry": "blob"}
_HEAD = """.version {version}
.target {target}
.address_size 64
.func nothing() {{ ret; }}
.global .align 16 .b8 heap[16]; .const .align 16 .b8 table[16];
.visible .entry probe(.param .align 16 .b8 blob[16]) .maxnreg 255 {{
.reg .pred %pred_<4>; .reg .b8 %b8_<8>; .reg .b16 %b16_<8>; .reg .b32 %b32_<128>; .reg .b64 %b64_<8>; {wide}
.shared .align 16 .b8 tile[16]; .local .align 16 .b8 stack[16]; .param .align 16 .b8 argument[16];
start: places: .branchtargets start;
"""
FIRST_LINE = _HEAD.count("\n") + 1


def operand(slot, number=0):
    match slot:
        case Value() if slot.allowed or slot.constant_only:
            return str(slot.allowed[0] if slot.allowed else 0)
        case Value():
            return f"%{raw(slot.type)}_{number}"
        case Values(items):
            return "{" + ", ".join(operand(item, n) for n, item in enumerate(items)) + "}"
        case Either(items):
            return "|".join(operand(item, n) for n, item in enumerate(items))
        case Memory(space):
            return {"param": "[blob]", "tmem": "[%b32_0]"}.get(space, "[%b64_0]")
        case Tensor(coordinates):
            return f"[%b64_0, {operand(coordinates)}]"
        case Name(kind):
            return _NAMES[kind]


def operands(variant):
    if variant.name == "call":
        return ["nothing"]
    if variant.name == "brx.idx":
        return ["%b32_0", "places"]
    texts = [operand(slot) for slot in variant.slots.values()]
    if variant.name == "st" or "param::func" in variant.qualifiers:
        return [text.replace("blob", "argument") for text in texts]
    if variant.name == "cvta":
        return [text.replace("tile", _VARIABLES.get(variant.qualifiers[0], "tile")) for text in texts]
    return texts


def instance(variant):
    return f"{variant.spelling} {', '.join(operands(variant))};"


def every_variant(form):
    return (variant for choice in form.choices() for variant in form.variants(*choice))


def sample(form, extra=0, seed=0):
    """The plainest spelling, one for each name and qualifier, and `extra` random ones."""
    rng = random.Random(f"{form.pattern} {seed}")
    axes = [form.names, *(group.choices for group in form.groups)]
    plainest = [axis[0] for axis in axes]
    picks = [(*plainest[:i], word, *plainest[i + 1 :]) for i, axis in enumerate(axes) for word in axis]
    picks += [tuple(map(rng.choice, axes)) for _ in range(extra)]
    return [v for name, *words in dict.fromkeys(picks) for v in form.variants(name, tuple(filter(None, words)))]


def probe(lines, target, version="9.5"):
    """A module with one instruction per line, from FIRST_LINE on."""
    wide = ".reg .b128 %b128_<2>;" * (float(str(version)) >= 8.3)
    return _HEAD.format(version=version, target=target, wide=wide) + "\n".join(lines) + "\nend:\nret;\n}\n"


def ptxas_verdicts(lines, target, version="9.5"):
    """Why ptxas refuses each line that it refuses. One more bad line keeps it from going on to make code."""
    found, start, size = {}, 0, _BATCH
    while batch := lines[start : start + size]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in.ptx").write_text(probe([*batch, "bar.sync 99;"], target, version))
            log = run_tool("ptxas", "-w", "-arch", str(target), "in.ptx", folder=folder).stderr
        errors = {int(n) - FIRST_LINE: why for n, why in re.findall(r"line (\d+); (?:error|fatal) +: (.*)", log)[::-1]}
        assert min(errors, default=0) >= 0, log[:2000]
        if not errors and len(batch) > 1:  # Some lines crash it.
            size = len(batch) // 2
            continue
        errors = errors or {0: "it crashed"}
        found |= {batch[index]: why for index, why in errors.items() if index < len(batch)}
        start, size = start + min(max(errors) + 1, len(batch)), _BATCH  # It may have given up early.
    return found
