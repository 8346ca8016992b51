"""The loader, through real ctypes calls into the stand-in."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.products import assert_is_product, varied
from support.running import module, run
from support.samples import ByDlpack, add, load, with_the_stand_in

from ptxgen import Program, get_device, ops
from ptxgen.driver import library
from ptxgen.errors import DriverError, InputError, NoGpuError, PtxgenError, TargetError
from ptxgen.toolchain.ptxas import assemble


def test_the_gemm_gives_the_right_numbers_through_the_driver(driver, gpu):
    random = np.random.default_rng(0)
    qx, qw = (ops.quantize(varied(random, rows, 192), "nvfp4", device=gpu) for rows in (17, 260))
    assert_is_product(ops.matmul(qx, qw), qx, qw)
    launched = ["absmax", "quantize"] * 2 + ["gemm_nvfp4"] + ["relayout_scales"] * 2
    assert [launch.name for launch in driver.launches] == launched
    assert str(gpu) == "cuda:0 (Stand-in GPU, sm_120a)"


def test_the_driver_is_found_by_its_name_and_becomes_the_default(libcuda):
    done = with_the_stand_in(libcuda, "print(ptxgen.get_device())")
    assert (done.stdout, done.stderr) == ("cuda:0 (Stand-in GPU, sm_120a)\n", "")


def test_each_system_has_its_names_and_none_is_the_link_stub():
    assert library.library_names("win32") == ("nvcuda.dll",)
    assert library.library_names("linux") == ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1")


def test_generating_ptx_does_not_call_the_driver(libcuda):
    code = "from ptxgen import ops, kernels; kernels.gemm_nvfp4.build('sm_120a'); print(driver.state.calls)"
    assert with_the_stand_in(libcuda, code).stdout == "0\n"


def test_with_no_gpu_the_simulator_is_the_default_after_one_notice(libcuda):
    done = with_the_stand_in(
        libcuda, "driver.state.gpus = 0; print(ptxgen.get_device().name, ptxgen.get_device().name)"
    )
    assert done.stdout == "sim:sm_120a sim:sm_120a\n"
    assert len(done.stderr.splitlines()) == 1
    assert "CUDA_ERROR_NO_DEVICE" in done.stderr


def test_a_forked_child_is_told_to_use_spawn(libcuda):
    code = """import os
from support.samples import load
device = ptxgen.get_device()
kept, add = device.zeros(1, "f32"), load(device)
prepared = add.prepare(kept, kept, 1.0, 1, grid=1)
uses = [lambda: add.launch(kept, kept, 1.0, 1, grid=1), prepared, kept.numpy, device.stream]
[use() for use in uses]
if os.fork() == 0:
    for use in uses:
        try:
            use()
        except ptxgen.errors.DriverError as error:
            print("`spawn`" in str(error), flush=True)
    raise SystemExit
os.wait()
print(kept.numpy())"""
    done = with_the_stand_in(libcuda, code)
    assert (done.stdout, done.stderr) == ("True\n" * 4 + "[2.]\n", "")


def test_cuda_core_launches_our_ptx_with_the_same_result_and_shares_its_buffers_and_streams(libcuda):
    code = """from cuda import core
from support.samples import add
ours, theirs = ptxgen.get_device(), core.Device(0)
theirs.set_current()
stream, program, x = theirs.create_stream(), add.build(ours.target), ours.array(np.arange(40, dtype="f4") / 7)
by_them, by_us, buffer = ours.zeros(40, "f32"), ours.zeros(40, "f32"), theirs.allocate(160, stream=stream)
kernel = core.ObjectCode.from_ptx(program.ptx.encode()).get_kernel("add")
view = core.utils.StridedMemoryView.from_dlpack(x, stream_ptr=int(stream.handle))
assert (view.ptr, view.shape, view.dtype) == (x.address, (40,), np.float32)
config = core.LaunchConfig(grid=2, block=32)
core.launch(stream, config, kernel, by_them.address, view.ptr, np.float32(3), np.uint32(40))
function = ours.load(program)
function.launch(buffer, x, 3.0, 40, grid=2, stream=stream)
function.launch(by_us, buffer, 0.0, 40, grid=2, stream=stream)
stream.sync()
print(np.array_equal(by_them, by_us), np.array_equal(by_us, x.numpy() + 3))"""
    done = with_the_stand_in(libcuda, "import cuda.core.utils\n" + code)
    assert done.stdout == "True True\n", done.stderr


def everything(gpu, cubin):
    """Makes every kind of call."""
    host, stream, function = gpu.pinned(8, "f32"), gpu.stream(), load(gpu)
    host[:], (start, end) = 1, (gpu.event(timing=True) for _ in range(2))
    x, y = gpu.empty(8, "f32"), gpu.array(host)
    gpu.copy(x, host, stream)
    start.record(stream)
    with gpu.capture() as graph:
        function.launch(x, x, 1.0, 8, grid=1)
    graph.launch(stream)
    function.launch(x, x, 1.0, 8, grid=1, stream=stream)
    function.prepare(x, x, 1.0, 8, grid=1)(stream)
    gpu.load(cubin).launch(y, ByDlpack(x), 1.0, 8, grid=1, block=32, stream=stream)
    end.record(stream).milliseconds_since(start)
    gpu.tensor_map(y, 8), function.occupancy(), gpu.memory(), stream.done()
    return y.numpy().tolist()


@pytest.mark.parametrize("ordinal", [0, 1], ids=["current context", "pushed context"])
@pytest.mark.sweep(2)
def test_a_fault_at_each_call_in_turn_is_named_and_leaks_nothing(driver, ordinal):
    state, program, failed = driver.state, add.build("sm_120a"), set()
    state.gpus, driver.sources[cubin := assemble(program).cubin] = 2, program
    gpu = get_device(f"cuda:{ordinal}")
    gc.freeze()  # Collecting is then quick.

    def clean_up():
        gc.collect()
        gpu.trim()
        gpu.trim()

    before = state.calls
    assert everything(gpu, cubin) == [5] * 8
    clean_up()
    for number in range(1, state.calls - before + 1):
        state.failed, state.failing_call = None, state.calls + number
        try:
            outcome = everything(gpu, cubin)
            clean_up()
        except PtxgenError as error:
            outcome = str(error)
        state.failing_call, name = 0, (state.failed or b"").decode()
        assert outcome == [5] * 8 or f"{name} failed with CUDA_ERROR_UNKNOWN" in outcome
        clean_up()
        assert (state.live, bool(current_context(driver))) == (0, not ordinal), name
        failed.add(name)
    gc.unfreeze()
    assert len(failed) > 35


@pytest.mark.parametrize("number", range(1, 9))
def test_a_fault_while_opening_a_gpu_is_named_and_a_second_try_works(driver, number):
    driver.state.failing_call = number
    with pytest.raises(PtxgenError, match="failed with CUDA_ERROR_UNKNOWN"):
        get_device("cuda")
    assert get_device("cuda").zeros(1, "u8").numpy() == 0


def current_context(driver):
    driver.library.cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
    return current.value


def test_eight_threads_never_mix_their_arguments(driver):
    driver.state.gpus, interval = 2, sys.getswitchinterval()
    functions = [load(get_device(f"cuda:{n}")) for n in range(2)]

    def work(number):
        function = functions[number % 2]
        with function.device.stream():
            total = function.device.zeros(1, "f32")
            prepared = function.prepare(total, total, 1000.0 * number, 1, grid=1)
            for _ in range(100):
                function.launch(total, total, float(number), 1, grid=1)
                prepared()
            return total.numpy().item()

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [100100 * number for number in range(8)]
    finally:
        sys.setswitchinterval(interval)


def test_two_gpus_keep_their_own_and_leave_the_current_context_alone(driver):
    driver.state.gpus, driver.state.sm[1] = 2, 90
    first, second = get_device("cuda:0"), get_device("cuda:1")
    assert (run(second, "st.global.u32 [%out], 7;", threads=1), current_context(driver)) == ([7], None)
    x = first.array(np.ones(2, "f4"))
    context, function = current_context(driver), load(second)
    y = second.array(ByDlpack(x))
    for _ in range(3):
        function.launch(y, y, 1.0, 2, grid=1)
    assert (second.target.name, y.numpy().tolist(), current_context(driver)) == ("sm_90a", [4, 4], context)
    for stranger in (x, ByDlpack(x)):
        with pytest.raises(InputError, match=r"on another device \(cuda:0\)"):
            function.launch(y, stranger, 1.0, 2, grid=1)
    with pytest.raises(InputError, match="stream is of another device"):
        function.launch(y, y, 1.0, 2, grid=1, stream=first.stream())


def test_many_launches_hold_on_to_nothing(driver, gpu):
    x, function = gpu.zeros(4, "f32"), load(gpu)
    q = ops.quantize(gpu.zeros((4, 64), "f32"), "nvfp4")
    driver.state.idle = 1

    def census(count):
        for grid in range(1, count):
            function.launch(x, x, 1.0, 4, grid=grid % 50 + 1)
            ops.matmul(q, q)
        gc.collect()
        return driver.state.live, sys.getallocatedblocks()

    (handles, blocks), (later_handles, later_blocks) = census(100), census(100_000)
    assert later_handles == handles
    assert later_blocks - blocks < 50


def test_a_jit_error_carries_its_log(driver, gpu):
    with pytest.raises(DriverError, match=r"(?s)CUDA_ERROR_INVALID_PTX.*<ptx>:8: ld.*'\.globl'") as caught:
        gpu.load(module("ld.globl.u32 %r0, [%out];"))
    assert (caught.value.status, driver.state.live) == (218, 0)
    assert "registers" in gpu.load(module("ret;")).log


def test_an_old_driver_is_named_with_what_would_work(driver):
    driver.state.version, driver.state.sm[0] = 12020, 90
    gpu = get_device("cuda")
    with pytest.raises(
        DriverError, match=r"PTX 8\.8 needs a driver for CUDA 12\.9, and this one is for 12\.2. Install"
    ):
        gpu.load(module("ret;", "sm_90"))
    with pytest.raises(DriverError, match=r'ptxas is from CUDA 13.*CUDA 12\.2.*assembler="driver"'):
        load(gpu, assembler="ptxas")
    program = add.build("sm_90")
    driver.sources[cubin := assemble(program).cubin] = program
    with pytest.raises(DriverError, match=r"Reading a cubin's kernels needs a driver for CUDA 12\.4"):
        gpu.load(cubin)
    assert gpu.event(timing=True).record().milliseconds_since(gpu.event(timing=True).record()) < 1


def test_an_assembler_gets_newer_ptx_past_a_driver_of_the_same_major_version(driver):
    driver.state.version = 13000
    gpu, ptx = get_device("cuda"), module("st.global.u32 [%out], 3;").replace("8.8", "9.4")
    with pytest.raises(DriverError, match='or load it with assembler="ptxas" from CUDA 13'):
        gpu.load(ptx)
    gpu.load(ptx, assembler="ptxas").launch(out := gpu.empty(1, "u32"), grid=1, block=1)
    assert out.numpy() == 3


def test_running_out_of_memory_frees_what_was_kept_and_leaves_the_device_usable(gpu):
    with pytest.raises(DriverError, match=r"(?s)OUT_OF_MEMORY.*Close arrays.*4,294,967,312 bytes were asked for"):
        gpu.empty(2**32 + 16, "u8")  # Cut to 32 bits, this would succeed.
    assert gpu.zeros(1, "u8").numpy() == 0


def test_memory_that_was_kept_for_reuse_is_given_up_before_an_allocation_fails(driver, gpu):
    driver.state.free_bytes = 1000
    gpu.empty(600, "u8").close()
    assert gpu.memory() == (400, 1000)
    assert gpu.empty(700, "u8").nbytes == 700


def test_a_fault_surfaces_later_and_asks_for_a_restart(gpu):
    buffer = gpu.zeros(1, "u32")
    gpu.load(module("st.global.u32 [%out+4], 1;")).launch(buffer, grid=1, block=1)
    for later in (gpu.synchronize, buffer.numpy, gpu.stream):
        with pytest.raises(DriverError, match=r"(?s)ILLEGAL_ADDRESS.*restart the process.*PTXGEN_SYNC"):
            later()
    buffer.close()


def test_with_the_switch_a_fault_is_raised_by_its_launch(driver, monkeypatch):
    monkeypatch.setenv("PTXGEN_SYNC", "1")
    gpu = get_device("cuda")
    x, function = gpu.zeros(1, "f32"), load(gpu)
    function.launch(x, x, 1.0, 1, grid=1)
    with pytest.raises(DriverError, match=r"(?s)This launch of add failed.*ILLEGAL_ADDRESS"):
        function.launch(x, x, 1.0, 2, grid=1)


def test_another_gpu_is_told_what_it_lacks(driver):
    driver.state.sm[0] = 90
    gpu = get_device("cuda")
    with pytest.raises(TargetError, match="PTX for sm_120a does not run on sm_90a"):
        gpu.load(module("ret;"))
    program = Program(module("ret;"))
    driver.sources[cubin := assemble(program).cubin] = program
    with pytest.raises(DriverError, match=r"(?s)NO_BINARY_FOR_GPU.*this GPU's target"):
        gpu.load(cubin)


def test_an_operation_that_a_gpu_is_too_old_for_says_where_it_runs(driver):
    driver.state.sm[0] = 75
    ones = ops.quantize(np.ones((1, 64), np.float32), "nvfp4", device="cuda")
    with pytest.raises(TargetError, match=r'(?s)cannot run on cuda:0.*device="sim"'):
        ops.matmul(ones, ones)


def test_a_missing_or_old_gpu_is_named(driver):
    with pytest.raises(NoGpuError, match="no cuda:1; the driver sees 1"):
        get_device("cuda:1")
    driver.state.sm[0] = 70
    with pytest.raises(NoGpuError, match="sm_70; ptxgen needs sm_75"):
        get_device("cuda")


def test_a_missing_driver_is_named(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "library_names", lambda: (str(tmp_path / "absent.so"),))
    with pytest.raises(NoGpuError, match=r'(?s)No CUDA driver was found.*install NVIDIA.*"sim"'):
        get_device("cuda")
