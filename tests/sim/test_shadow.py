"""The sanitiser's records of large arrays follow the pages that are touched."""

import tracemalloc

import numpy as np
import pytest
from support.running import module

from ptxgen import Simulator
from ptxgen.errors import InputError, KernelFault
from ptxgen.sim import pages

LARGE, FAR = 16 << 20, 9 << 20


@pytest.fixture
def sim():
    return Simulator("sm_120a", sanitize=True)


@pytest.mark.parametrize("make", ["zeros", "empty"])
def test_one_store_into_a_large_array_takes_little_memory(sim, make):
    function = sim.load(module(f"st.global.u8 [%out+{FAR}], 7;"))
    tracemalloc.start()
    try:
        function.launch(array := getattr(sim, make)(LARGE, "u8"), grid=1, block=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * LARGE
    assert array.numpy()[FAR] == 7


def test_findings_in_a_large_array_are_those_of_a_small_one(sim):
    def launch(body):
        spread = "mad.wide.u32 %out, %t, 100000, %base; xor.b32 %r1, %t, 32; mad.wide.u32 %base, %r1, 100000, %base;"
        sim.load(module(spread + body)).launch(array, grid=1, block=64)

    array, use = sim.empty(LARGE // 4, "u32"), f"st.global.u32 [%out+{FAR}], %r0;"
    launch(f"st.global.u32 [%out], %t; bar.sync 0; ld.global.u8 %r0, [%base]; {use}")
    assert array.numpy()[FAR // 4 :: 25000][:64].tolist() == (np.arange(64) ^ 32).tolist()
    launch("ld.global.u32 %r0, [%base]; ld.global.u32 %r1, [%out]; add.u32 %r1, %r1, 100; st.global.u32 [%out], %r1;")
    assert array.numpy()[::25000][:64].tolist() == list(range(100, 164))  # Run twice, and undone in between.
    for body, finding in [
        (f"ld.global.u32 %r0, [%out+4]; {use}", "uninitialised"),
        (f"ld.global.u32 %r0, [%out+50000]; {use}", "uninitialised"),
        (f"st.global.u32 [%out], 5; ld.global.u8 %r0, [%base+{FAR + 99}]; ld.global.u32 %r0, [%base]; {use}", "a race"),
    ]:
        with pytest.raises(KernelFault, match=finding):
            launch(body)


def test_paged_undefined_bits_equal_a_plain_array():
    rng, size = np.random.default_rng(0), 3 << 20
    paged, plain = pages.Undefined("global", size), np.full(size, 0xFF, np.uint8)
    for turn in range(60):
        start, length = int(rng.integers(size - 9000)), int(rng.integers(9000))
        bits = rng.integers(0, 256, length, np.uint8) if turn % 2 else None
        paged.write(start, length, bits)
        plain[start : start + length] = 0 if bits is None else bits
        units = np.unique(rng.integers(start // 4, start // 4 + 2000, 5))
        assert (paged.get(units, 4) == plain.reshape(-1, 4)[units]).all()
        paged.put(units, 4)
        plain.reshape(-1, 4)[units] = 0
    assert (paged.read(5, size - 5) == plain[5:]).all()


def test_a_sanitiser_without_room_refuses_the_launch(sim, monkeypatch):
    monkeypatch.setattr(pages, "physical_memory", lambda: 1 << 20)
    body = "mov.u32 %r1, %ctaid.x; mad.wide.u32 %out, %r1, 1024, %base; st.global.u8 [%out], 1;"
    with pytest.raises(InputError, match=r"sanitiser ran out of memory in test; .* without the sanitiser"):
        sim.load(module(body)).launch(sim.zeros(LARGE, "u8"), grid=LARGE // 1024, block=1)
