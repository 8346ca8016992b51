"""A dependent kernel races with the one ahead of it until its wait."""

import numpy as np
import pytest
from support.running import module

from ptxgen import Simulator
from ptxgen.errors import KernelFault

WAIT, GO = "griddepcontrol.wait;", "griddepcontrol.launch_dependents;"


def move(source, destination):
    """Copy one row of the buffer to another, and add 1."""
    load = f"ld.global.u32 %r0, [%out+{256 * source}];"
    return f"{load} add.u32 %r0, %r0, 1; st.global.u32 [%out+{256 * destination}], %r0;"


def chain(*bodies, dependent=True, between=lambda sim: None, on_host=False, graph=False):
    """Run the kernels in a row on five rows of tens, and return the first column."""
    sim, rows = Simulator("sm_90a", sanitize=True), np.repeat(np.arange(5, dtype="u4") * 10, 64)
    functions, buffer = [sim.load(module(body, "sm_90a")) for body in bodies], rows if on_host else sim.array(rows)

    def launch_all():
        for function in functions:
            function.launch(buffer, grid=1, block=64, dependent=dependent)
            between(sim)

    if graph:
        with sim.capture() as captured:
            launch_all()
        captured.launch()
    else:
        launch_all()
    return (rows if on_host else buffer.numpy())[::64].tolist()


@pytest.mark.parametrize("how", [{}, {"on_host": True}, {"graph": True}], ids=str)
@pytest.mark.parametrize(
    ("second", "result", "finding"),
    [
        (move(1, 2), [0, 1, 2, 30, 40], "reads global .* before its griddepcontrol.wait.* writes there"),
        (move(3, 0), [31, 1, 20, 30, 40], "overwrites global .* reads there"),
        (move(3, 1), [0, 31, 20, 30, 40], "overwrites global .* writes there"),
    ],
    ids=["reads its result", "overwrites its input", "overwrites its result"],
)
def test_an_access_before_the_wait_is_found(second, result, finding, how):
    first = GO + move(0, 1)
    assert chain(first, WAIT + second, **how) == chain(first, second + WAIT, dependent=False, **how) == result
    with pytest.raises(KernelFault, match=f"(?s){finding}"):
        chain(first, second + WAIT, **how)


@pytest.mark.parametrize(
    "bodies",
    [
        (GO + move(0, 1), move(0, 2) + WAIT),
        (GO + move(0, 1), f"ld.global.u32 %r5, [%out+256]; prefetch.global.L2 [%out+256]; {WAIT} {move(0, 2)}"),
        (GO + move(0, 1), f"setp.eq.u32 %p0, %t, 0; @%p0 {WAIT} bar.sync 0; {move(1, 3)} {move(0, 2)}"),
        (f"{move(0, 1)} fence.acq_rel.gpu; bar.sync 0; {GO}", move(1, 3) + move(0, 2)),
        (GO + move(0, 1), WAIT + GO, move(1, 3) + move(0, 2)),
    ],
    ids=["other bytes", "a dropped read", "one thread waits", "fenced ahead", "the one between has waited"],
)
def test_what_cannot_race_is_no_finding(bodies):
    assert chain(*bodies)[:3] == [0, 1, 1]


def test_a_wait_of_the_host_ends_the_overlap():
    assert chain(GO + move(0, 1), move(1, 2), between=Simulator.synchronize)[2] == 2


@pytest.mark.parametrize(
    "bodies",
    [
        (GO + move(0, 1), f"setp.eq.u32 %p0, %t, 0; @%p0 {WAIT} {move(1, 2)}"),
        (GO + move(0, 1), GO + WAIT, move(1, 2)),
        (f"{GO} {move(0, 1)} fence.acq_rel.gpu;", move(1, 2)),
    ],
    ids=["another warp waits", "the one between lets go first", "fenced too late"],
)
def test_a_wait_or_a_fence_in_the_wrong_place_is_found(bodies):
    with pytest.raises(KernelFault, match=r"before its griddepcontrol\.wait"):
        chain(*bodies)
