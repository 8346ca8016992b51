import itertools

import numpy as np
import pytest
from support.running import module
from support.samples import add, load

from ptxgen import TARGETS, Ptr, Simulator, f32, get_device, kernel
from ptxgen.errors import InputError, UnsupportedError
from ptxgen.toolchain.occupancy import resident_blocks
from ptxgen.toolchain.ptxas import assemble

TWO = """.version 7.0
.target sm_75
.address_size 64
.global .u32 total = 5;
.visible .entry bump() { red.global.add.u32 [total], 1; }
.visible .entry read(.param .u64 out) {
.reg .b32 %r; .reg .b64 %p; ld.param.u64 %p, [out]; ld.global.u32 %r, [total]; st.global.u32 [%p], %r; }
"""


def test_the_kernels_of_a_module_share_its_variables_until_it_is_closed(backend):
    loaded, out = backend.load_module(TWO), backend.empty(1, "u32")
    assert loaded.entries == ("bump", "read")
    bump = loaded.function("bump")
    for _ in range(3):
        bump.launch(grid=2, block=1)
    loaded.function("read").launch(out, grid=1, block=1)
    loaded.close()
    assert out.numpy() == 11
    for use in (lambda: bump.launch(grid=2, block=1), lambda: loaded.function("read"), bump.occupancy):
        with pytest.raises(InputError, match="has been closed"):
            use()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_module_comes_from_a_path_or_from_bytes(backend, tmp_path, encoding):
    (path := tmp_path / "two kernels.ptx").write_bytes(TWO.replace("\n", "\r\n").encode(encoding))
    for source in (path, str(path), path.read_bytes()):
        assert backend.load_module(source).entries == ("bump", "read")
    with pytest.raises(InputError, match=r"Cannot read absent\.ptx"):
        backend.load("absent.ptx")


def test_a_cubin_is_launched_by_the_sizes_of_its_parameters(driver, gpu, sim, tmp_path):
    program, x = add.build(gpu.target), gpu.zeros(2, "f32")
    driver.sources[cubin := assemble(program).cubin] = program
    (path := tmp_path / "add.cubin").write_bytes(cubin)
    function = gpu.load(path)
    for value in (1.5, 2.0):
        function.launch(x, x, value, 2, grid=1, block=32)
    assert x.numpy().tolist() == [3.5, 3.5]
    with pytest.raises(InputError, match="takes 4 arguments"):
        function.launch(x, grid=1, block=32)
    with pytest.raises(InputError, match="Did you mean 'add'"):
        gpu.load(cubin, "ad")
    with pytest.raises(UnsupportedError, match="runs PTX, not a cubin"):
        sim.load(cubin)
    for length in (0, 4, 70, len(cubin) // 2, len(cubin) - 1):
        path.write_bytes(cubin[:length])
        with pytest.raises(InputError, match="not a whole cubin"):
            gpu.load(path)


@pytest.mark.parametrize("assembler", ["driver", "ptxas", "nvjitlink"])
def test_each_assembler_gives_the_same_result(backend, assembler):
    load(backend, assembler=assembler).launch(x := backend.zeros(2, "f32"), x, 1.0, 2, grid=1)
    assert x.numpy().tolist() == [1, 1]


def test_the_environment_chooses_the_assembler(driver, gpu, monkeypatch):
    monkeypatch.setenv("PTXGEN_ASSEMBLER", "ptxas")
    assert "registers" in load(gpu).log
    assert len(driver.sources) == 1
    with pytest.raises(InputError, match="Did you mean 'nvjitlink'"):
        load(gpu, assembler="nvjit")


@kernel
def hungry(k, x: Ptr[f32], *, values: int = 100):
    k.st(k.shared(f32, 250) + k.tid.x, 0.0)
    loaded = [k.ld(x + i, sem="volatile") for i in range(values)]
    for i, value in enumerate(reversed(loaded)):
        k.st(x + i, value, sem="volatile")


def test_attributes_and_occupancy_are_the_assemblers(backend):
    function = load(backend, hungry)
    registers, static_shared, local_bytes, max_threads = function.attributes
    assert (100 < registers <= 128, local_bytes, max_threads) == (True, 0, 512)
    assert function.occupancy(128) == 4
    assert function.occupancy(128, shared=backend.target.max_shared - static_shared) == 1
    with pytest.raises(InputError, match="percentage"):
        function.prefer_shared(101)


def test_a_block_that_needs_too_many_registers_is_refused(gpu):
    with pytest.raises(InputError, match=r"a block can have 512 threads, not 1024.*max_threads=1024"):
        load(gpu, hungry).launch(gpu.zeros(100, "f32"), grid=1, block=1024)


@pytest.mark.parametrize("target", [target for target in TARGETS if not target.suffix], ids=str)
def test_occupancy_equals_that_of_nvidias_calculator(driver, target):
    driver.state.sm[0] = target.sm
    for values in (1, 45, 150):
        function = get_device("cuda").load(hungry.build(target, values=values))
        registers, static, _, most = function.attributes
        for percent, threads, shared in itertools.product([None, 0, 30], [1, 96, 160, most], [0, 3000, 20000, 60000]):
            function.prefer_shared(percent)
            assert resident_blocks(target, registers, threads, static + shared, percent) == function.occupancy(
                threads, shared
            )


def test_the_simulator_loads_one_kernel_although_it_cannot_run_another():
    text = module("ret;", "sm_100a") + "\n.entry other() { .reg .b32 a; .reg .b64 b; txq.width.b32 a, [b]; }"
    loaded = Simulator("sm_100a").load_module(text)
    loaded.function("test").launch(np.zeros(1), grid=1, block=1)
    with pytest.raises(UnsupportedError, match="txq"):
        loaded.function("other")
