"""The simulator's fragment maps are its own, and are proven on other compilers' PTX; so they judge these."""

import numpy as np
import pytest
from support.launching import Empty, launch

from ptxgen import Ptr, Simulator, bf16, kernel
from ptxgen.errors import BuildError, InputError
from ptxgen.formats import to_numpy
from ptxgen.isa.table import lookup
from ptxgen.isa.targets import get_target
from ptxgen.tiles import GlobalTensor, MmaAtom, SharedLayout, SharedTile, TiledMma
from ptxgen.tiles.atoms import all_spellings
from ptxgen.tiles.elements import bits_in_tile
from ptxgen.toolchain.ptxas import assemble


def stored(values, element):
    """Small whole numbers, as the bytes of a tile."""
    bits = bits_in_tile(element)
    if element.ptx.kind == "float":
        values = values.astype(np.float32 if element.name == "tf32" else to_numpy(element))
    else:
        values = values.astype(f"i{max(1, bits // 8)}")
    if bits >= 8:
        return values.view(np.uint8)
    fields = (values.view(np.uint8) & (1 << bits) - 1).reshape(len(values), -1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(axis=2).astype(np.uint8)


def spread_out(kept, random, atom):
    """A sparse A as a dense one, and its metadata."""
    unit, width = {1: (1, 2), 8: (2, 4)}.get(atom.per_register("a"), (1, 4))
    groups = kept.reshape(len(kept), -1, width // 2, unit)
    places = np.sort(random.random((*groups.shape[:2], width)).argsort()[..., : width // 2])
    dense = np.zeros((*groups.shape[:2], width, unit))
    np.put_along_axis(dense, places[..., None], groups, axis=2)
    nibbles = places[..., 0] | places[..., 1] << 2 if width == 4 else np.where(places[..., 0], 0b1110, 0b0100)
    return dense.reshape(len(kept), -1), (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)


def check(spelling):
    atom, random = MmaAtom(spelling), np.random.default_rng(list(spelling.encode()))
    m, n, depth = (2 * atom.shape[0], 4 * atom.shape[1], 2 * atom.shape[2])
    tiled, elements = TiledMma(atom, (m, n, depth), warps=(1, 2)), atom.elements

    @kernel(block=tiled.threads)
    def product(k, out: Ptr, a: Ptr, b: Ptr, of_a: Ptr, of_b: Ptr, places: Ptr):
        def load(pointer, partition, element):
            return mma.load(partition, GlobalTensor.of(k, pointer, partition.shape, element=element))

        mma, more = tiled.get_slice(k), {}
        if atom.groups:
            more["scales"] = load(of_a, tiled.scale_a, elements["scale"]), load(of_b, tiled.scale_b, elements["scale"])
        if atom.is_sparse:
            more["metadata"] = load(places, tiled.metadata, "u4")
        result = mma.product(load(a, tiled.a, elements["a"]), load(b, tiled.b, elements["b"]), **more)
        result.store(GlobalTensor.of(k, out, (m, n), element=elements["c"]))

    ranges = {name: (0, 2) if each.name[0] == "u" or each.bits == 1 else (-2, 3) for name, each in elements.items()}
    a, b = random.integers(*ranges["a"], tiled.a.shape), random.integers(*ranges["b"], tiled.b.shape)
    arguments = [stored(a, elements["a"]), stored(b, elements["b"]), 0, 0, 0]
    if atom.is_sparse:
        a, arguments[4] = spread_out(a, random, atom)
    if atom.groups:
        scales = [2.0 ** random.integers(-2, 3, partition.shape) for partition in (tiled.scale_a, tiled.scale_b)]
        arguments[2:4] = (stored(each, elements["scale"]) for each in scales)
        a, b = (x * np.repeat(each, tiled.group, axis=1)[:, :depth] for x, each in zip((a, b), scales, strict=True))
    expected = (a[:, None] ^ b).sum(axis=2) if ".xor" in spelling else a @ b.T
    targets = map(get_target, ["sm_90a", "sm_120a", "sm_80"])
    device = Simulator(
        next(target for target in targets if lookup(spelling)[0].needs.met_by(target)), sanitize="strict"
    )
    function = device.load(program := product.build(device.target))
    np.testing.assert_array_equal(
        launch(device, function, Empty(m * n, to_numpy(elements["c"])), *arguments, grid=1).reshape(m, n), expected
    )
    return program


def one_of_each_layout():
    def layouts(atom):
        names = "a", "b", "c", *["metadata"] * atom.is_sparse
        return atom.groups, atom.elements["a"].bits, *map(atom.operand, names)

    return list({layouts(MmaAtom(spelling)): spelling for spelling in all_spellings()}.values())


@pytest.mark.parametrize("spelling", one_of_each_layout())
def test_a_tiled_product_is_right_for_each_layout_of_fragments(spelling):
    check(spelling)


@pytest.mark.full
@pytest.mark.parametrize("part", range(8))
def test_a_tiled_product_is_right_and_assembles_for_every_atom(part):
    for spelling in all_spellings()[part::8]:
        assert assemble(check(spelling)).cubin


TILED, WIDE = TiledMma("m16n8k16.bf16", (16, 16, 16)), TiledMma("m16n8k16.bf16", (16, 16, 16), warps=(1, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda mma, a, b, tile: mma.product(b, a), "Expected operand A of 16x16, but this is operand B of 16x16"),
        (lambda mma, a, b, tile: mma.product(mma.zeros().to(bf16), b), "this is an accumulator of 16x16; retile it"),
        (lambda mma, a, b, tile: mma.product(a.to("f16"), b), "must be in bf16, not in f16"),
        (lambda mma, a, b, tile: mma.product(a, mma.load(WIDE.b, tile)), "that of another product"),
        (lambda mma, a, b, tile: mma.accumulate(mma.product(a, b), a, b), "make a variable of it first"),
        (lambda mma, a, b, tile: mma.product(a, b, scales=(a, b)), "takes no scales"),
        (lambda mma, a, b, tile: mma.product(a, tile), "Expected a fragment as operand B"),
        (lambda mma, a, b, tile: mma.load(TILED.a, tile[:8]), "is not the shape of operand A"),
        (lambda mma, a, b, tile: a.retile(WIDE.c), "has its elements in other threads"),
        (lambda mma, a, b, tile: mma.load(WIDE.c, tile).to("f32").reduce("add", 1), "Several warps hold each row"),
        (lambda mma, a, b, tile: TiledMma("m16n8k16.bf16", (16, 8, 16), (2, 1)), r"a multiple of \(32, 8, 16\)"),
    ],
)
def test_mixing_up_fragments_is_an_error_at_the_authors_line(mistake, message):
    @kernel(block=64)
    def wrong(k):
        mma, tile = TILED.get_slice(k), SharedTile.allocate(k, SharedLayout.row_major(bf16, (16, 16)))
        mma = mma if "Several" not in message else WIDE.get_slice(k)
        mistake(mma, mma.load(TILED.a, tile), mma.load(TILED.b, tile), tile)

    with pytest.raises(BuildError, match=message) as caught:
        wrong.build("sm_80")
    assert "test_mma.py" in caught.value.render()


def test_an_atom_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match=r"names no mma\.sync"):
        MmaAtom("m16n8k17.bf16")
