"""The loader, through real ctypes calls into the stand-in."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import stand_in
from support.nvfp4 import assert_is_product, varied
from support.paths import ROOT
from support.running import module, run

from ptxgen import ops
from ptxgen.driver import library
from ptxgen.errors import DriverError, NoGpuError, TargetError
from ptxgen.runtime.cuda import Gpu


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(built, tmp_path, monkeypatch):
    """A copy of the library, so that each test has its own state."""
    path = shutil.copy(built, tmp_path)
    monkeypatch.setattr(library, "LIBRARY_NAMES", (str(tmp_path / "absent.so"), str(path)))
    library.load_driver.cache_clear()
    yield stand_in.StandIn(path)
    library.load_driver.cache_clear()


def python(code, folder):
    environment = {**os.environ, "LD_LIBRARY_PATH": str(folder), "PYTHONPATH": str(ROOT / "tests"), "PTXGEN_DEVICE": ""}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_the_gemm_gives_the_right_numbers_through_the_driver(driver):
    gpu, random = Gpu(0), np.random.default_rng(0)
    qx, qw = (ops.quantize(varied(random, rows, 192), "nvfp4", device=gpu) for rows in (17, 260))
    assert_is_product(ops.matmul(qx, qw), qx, qw)
    assert driver.launches == ["tensor_scale_nvfp4", "quantize_nvfp4"] * 2 + ["gemm_nvfp4"]
    assert str(gpu) == "cuda:0 (Stand-in GPU, sm_120a)"


def test_the_driver_is_found_by_its_name_and_becomes_the_default(built):
    done = python("import ptxgen; print(ptxgen.get_device())", built.parent)
    assert (done.stdout, done.stderr) == ("cuda:0 (Stand-in GPU, sm_120a)\n", "")


def test_generating_ptx_does_not_load_the_driver(built):
    code = "from ptxgen import ops, kernels; kernels.gemm_nvfp4.build('sm_120a'); print(open('/proc/self/maps').read())"
    maps = python(code, built.parent).stdout
    assert "numpy" in maps
    assert "libcuda" not in maps


def test_with_no_gpu_the_simulator_is_the_default_after_one_notice(built):
    code = f"""from support.stand_in import StandIn; import ptxgen
StandIn({str(built)!r}).state.gpus = 0
print(ptxgen.get_device().name, ptxgen.get_device().name)"""
    done = python(code, built.parent)
    assert done.stdout == "sim:sm_120a sim:sm_120a\n"
    assert len(done.stderr.splitlines()) == 1
    assert "CUDA_ERROR_NO_DEVICE" in done.stderr


def test_a_forked_child_is_told_to_use_spawn(built):
    code = """import os, ptxgen
kept = ptxgen.get_device().zeros(4, "u8")
if os.fork() == 0:
    kept.close()
    ptxgen.get_device().zeros(4, "u8")
os.wait()
print(kept.numpy())"""
    done = python(code, built.parent)
    assert "`spawn`" in done.stderr
    assert done.stdout == "[0 0 0 0]\n"


def test_memory_round_trips_and_nothing_leaks(driver):
    gpu, values = Gpu(0), np.arange(24, dtype=np.int64).reshape(4, 6).T
    arrays = [gpu.array(values), gpu.zeros(5, "f32"), gpu.empty((0, 3), "u8")]
    function = gpu.load(module("ret;"))
    assert [array.numpy().tolist() for array in arrays] == [values.tolist(), [0] * 5, []]
    assert (driver.state.live_allocations, driver.state.live_modules) == (3, 1)
    assert "registers" in function.log
    arrays[0].close()
    arrays[0].close()
    del arrays, function
    gc.collect()
    assert (driver.state.live_allocations, driver.state.live_modules) == (0, 0)


def test_each_thread_gets_the_context_and_none_keeps_it(driver):
    gpu = Gpu(0)

    def work(value):
        result = run(gpu, f"st.global.u32 [%out], {value};", threads=1)
        current = ctypes.c_void_p(1)
        driver.library.cuCtxGetCurrent(ctypes.byref(current))
        return result, current.value

    with ThreadPoolExecutor(1) as pool:
        assert [pool.submit(work, 7).result(), work(8)] == [([7], None), ([8], None)]


def test_a_jit_error_carries_its_log(driver):
    with pytest.raises(DriverError, match=r"(?s)CUDA_ERROR_INVALID_PTX.*<ptx>:8: ld.*'\.globl'") as caught:
        Gpu(0).load(module("ld.globl.u32 %r0, [%out];"))
    assert caught.value.status == 218
    assert driver.state.live_modules == 0


def test_an_old_driver_is_named(driver):
    driver.state.version = 12080
    with pytest.raises(DriverError, match=r"install a newer one. This one supports CUDA 12\.8"):
        Gpu(0).load(module("ret;").replace("8.8", "9.4"))


def test_running_out_of_memory_leaves_the_device_usable(driver):
    gpu = Gpu(0)
    with pytest.raises(DriverError, match=r"(?s)cuMemAlloc_v2.*OUT_OF_MEMORY.*Close arrays"):
        gpu.empty(2**32 + 16, "u8")  # Cut to 32 bits, this would succeed.
    assert gpu.zeros(1, "u8").numpy() == 0


def test_a_fault_surfaces_later_and_asks_for_a_restart(driver):
    gpu = Gpu(0)
    buffer = gpu.zeros(1, "u32")
    gpu.load(module("st.global.u32 [%out+4], 1;")).launch(buffer, grid=1, block=1)
    with pytest.raises(DriverError, match=r"(?s)ILLEGAL_ADDRESS.*restart the process"):
        gpu.synchronize()
    buffer.close()


def test_another_gpu_is_told_what_it_lacks(driver):
    driver.state.sm = 90
    gpu = Gpu(0)
    with pytest.raises(TargetError, match="PTX for sm_120a does not run on sm_90a"):
        gpu.load(module("ret;"))
    ones = ops.quantize(np.ones((1, 64), np.float32), "nvfp4", device=gpu)
    with pytest.raises(TargetError, match=r'(?s)cannot run on cuda:0.*device="sim"'):
        ops.matmul(ones, ones)


def test_a_missing_or_old_gpu_is_named(driver):
    with pytest.raises(NoGpuError, match="no cuda:1; the driver sees 1"):
        Gpu(1)
    driver.state.sm = 70
    with pytest.raises(NoGpuError, match="sm_70; ptxgen needs sm_75"):
        Gpu(0)


def test_a_missing_driver_is_named(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "LIBRARY_NAMES", (str(tmp_path / "absent.so"),))
    with pytest.raises(NoGpuError, match="No CUDA driver was found"):
        Gpu(0)
