"""Every row of the table can be written with the builder, and ptxas makes code of what comes out."""

import re

import pytest
from support.probes import FORMS, sample

from ptxgen import TARGETS, Ptr, b8, b32, b64, kernel, pred, u32
from ptxgen.builder.calls import vocabulary
from ptxgen.builder.calls.parameters import inputs, places, positional_inputs
from ptxgen.isa.operands import Memory, Tensor, Value, Values, space_of
from ptxgen.isa.table import find
from ptxgen.toolchain.ptxas import assemble

METHODS = {name: method for method, name in vocabulary.method_names().items()}
PLACEHOLDER = (0xCAFEDAD).to_bytes(4, "little")
"""What ptxas gives as the result of an instruction that it parses but cannot make."""
MOST = {"src_size": 4, "size": 128, "count": 168}


def options_of(variant):
    """The keywords that ask for a variant's qualifiers."""
    left, found = list(variant.qualifiers), {}
    for place in places(variant.name, variant.form):
        word = left.pop(0) if left and left[0] in place.group.words else None
        if word in place.options and place.by != "length":
            keyword, value = place.options[word]
            found[keyword] = (
                (found[keyword], value) if keyword in found and keyword != "op" else found.get(keyword, value)
            )
    return found | ({"pair": True} if "|" in variant.extras else {})


class Operands:
    def __init__(self, k, memory):
        self.k, self.memory, self.count = k, memory, 0
        shared = k.shared(b8, 4096, align=128)
        self.pointers = {
            "global": lambda: memory,
            "shared": lambda: shared,
            "generic": lambda: k.cvta(memory),
            "shared::cluster": lambda: k.mapa(shared, 1),
            "const": lambda: k.const(b8, [0] * 128, align=128),
            "tmem": lambda: k.tmem(k.ld(memory.view(u32))),
            "local": lambda: k.local(b8, 128, align=128),
        }

    def make(self, slot, assigned=False):
        k = self.k
        match slot:
            case Value() if slot.constant_only or slot.allowed:
                return slot.allowed[-1] if slot.allowed else 0
            case Value():
                self.count += 1
                source = self.memory + 16 * self.count
                value = k.ld(source.view(u32)) != 0 if slot.type is pred else k.ld(source.view(slot.type))
                return k.var(value) if assigned else value
            case Values(items):
                return [self.make(item, assigned) for item in items]
            case Tensor(coordinates):
                return self.memory, self.make(coordinates)
            case Memory(space, _, holds):
                return self.pointers[space]().view(holds.type if holds else b64)

    def keep(self, result):
        """ptxas would drop an instruction whose result is not stored."""
        for value in result if isinstance(result, tuple | list) else [] if result is None else [result]:
            self.count += 1
            value = self.k.selp(self.k.mov(b32, 1), 0, value) if value.type is pred else value
            self.k.st((self.memory + 16 * self.count).view(value.type), value)


def call(k, operands, variant):
    assigned = variant.results if vocabulary.accumulates(variant.name) else {}
    given = {name: operands.make(slot, name in assigned) for name, slot in inputs(variant).items()}
    given |= {name: min(given[name], most) for name, most in MOST.items() if type(given.get(name)) is int}
    kept = [given[name] for name in assigned]
    options, arguments = options_of(variant), [given.pop(name) for name in positional_inputs(variant)]
    for position, keyword in vocabulary.positional(variant.name).items():
        arguments.insert(position, options.pop(keyword))
    start = len(k._emitter.statements)
    result = getattr(k, METHODS[variant.name])(*arguments, **given, **options)
    written = k._emitter.statements[start:][-1].spelling
    operands.keep(kept[0] if kept else result)
    return written


def meaning(variant):
    """A spelling, but for the words that only say what is the default."""
    silent = {"weak", "aligned", "tile", "row", "col", "kind::f8f6f4", "scale_vec::1X", "scale_vec::2X"}
    return variant.name, sorted(space_of(word) or word for word in variant.qualifiers if word not in silent)


def writable(variant):
    spaces = {slot.space for slot in variant.sources.values() if isinstance(slot, Memory)}
    return variant.name in METHODS and "param" not in spaces


@pytest.mark.parametrize("depth", ["plainest", pytest.param("each qualifier", marks=pytest.mark.full)])
@pytest.mark.parametrize("opcode", sorted({re.split(r"\W", name)[0] for name in METHODS}))
@pytest.mark.sweep(3)
def test_a_call_writes_its_row_and_assembles(opcode, depth):
    by_target = {}
    for form in FORMS:
        variants = [v for v in sample(form) if re.split(r"\W", v.name)[0] == opcode and writable(v)]
        for variant in variants[:1] if depth == "plainest" else variants:
            target = next(t for t in TARGETS if variant.needs.met_by(t))
            # ptxas wants one .cta_group in a kernel.
            by_target.setdefault((target, "cta_group::2" in variant.qualifiers), []).append(variant)
    assert by_target

    for (target, _), variants in by_target.items():
        for start in range(0, len(variants), size := 1 if opcode in ("wgmma", "setmaxnreg") else 40):
            batch = variants[start : start + size]

            @kernel(max_registers=168 if opcode == "setmaxnreg" else None)
            def calls(k, memory: Ptr):
                operands = Operands(k, memory)
                for variant in batch:  # noqa: B023
                    assert meaning(find(call(k, operands, variant))[0]) == meaning(variant), variant.spelling

            assert PLACEHOLDER not in assemble(calls.build(target)).cubin
