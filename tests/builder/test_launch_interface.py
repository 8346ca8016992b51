"""Struct arguments, shared memory that the launch sizes, and the driver's system calls."""

import struct
from typing import Annotated

import pytest

from ptxgen import Ptr, Struct, f32, kernel, u8, u32, u64
from ptxgen.errors import BuildError, InputError
from ptxgen.toolchain.ptxas import assemble


@kernel(block=1, grid=1, name="relay$")
def relay(k, out: Ptr[f32], pair: Annotated[Struct, 8, 4]):
    k.shared(u8, 16, dynamic=True)
    rest, heap = k.shared(f32, None, dynamic=True), k.system_call("malloc", 4)
    cell = k.pointer(f32, heap, "generic")
    k.st(cell, k.ld(pair.view(f32, 4)))
    k.st(rest + 100, k.ld(cell))
    k.system_call("free", heap)
    k.st(out, k.ld(rest + 100))


def test_a_member_passes_through_the_heap_and_shared_memory(device):
    program = relay.build(device.target)
    assert list(assemble(program).usage) == ["relay$"]
    function, out, pair = device.load(program), device.zeros(1, "f32"), struct.pack("<If", 7, 2.5)
    function.launch(out, pair, shared=420)
    assert out.numpy() == 2.5
    with pytest.raises(InputError, match="give it as shared="):
        function.launch(out, pair)
    with pytest.raises(InputError, match="takes 8 bytes"):
        function.launch(out, pair[:4], shared=420)


@pytest.mark.parametrize(
    ("annotation", "body", "message"),
    [
        (Struct, lambda k, s: None, "Annotated.Struct, size, alignment"),
        (Annotated[Struct, 8, 3], lambda k, s: None, "a power of two"),
        (Annotated[Struct, 8, 8], lambda k, s: k.ld(s.view(u64, 8)), "reaches bytes 8 to 15"),
        (Ptr, lambda k, s: [k.shared(u32, size, dynamic=True) for size in (None, 4)], "must be the last"),
        (Ptr, lambda k, s: k.shared(u32, None), "constant size"),
        (Ptr, lambda k, s: k.system_call("calloc", 4), "Unknown system call"),
        (Ptr, lambda k, s: k.system_call("free"), r"free takes \(u64\)"),
    ],
)
def test_a_mistake_is_named(annotation, body, message):
    @kernel
    def mistaken(k, s: annotation):
        body(k, s)

    with pytest.raises(BuildError, match=message):
        mistaken.build("sm_80")
