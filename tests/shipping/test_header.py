"""C headers, compiled and run on the stand-in driver."""

import ctypes
import itertools
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import pytest
from support.native import STRICT, gxx, host_library
from support.paths import ROOT

from ptxgen import Ptr, Reg, TensorMap, b128, bf16, f32, f64, kernel, s8, s32, u8, u16, u32, u64
from ptxgen.errors import InputError
from ptxgen.shipping.header import c_header
from ptxgen.shipping.writing import folder_of

INVALID_VALUE, NO_BINARY, OLD_DRIVER, INVALID_HANDLE = 1, 209, 222, 400


def host(driver, gpu, programs, body):
    """`body` has the header of "k", and `it` is the kernel. The GPU's context is current, as after any use of it."""
    gpu.synchronize()
    source = f"{c_header('k', programs)}\nstatic k_kernel it;\nint load(void) {{ return (int)k_load(&it); }}\n{body}"
    return host_library(driver, source)


def test_the_example_runs_the_best_variant_and_frees_all_that_it_took(cli, driver, capfd):
    assert cli(f"gen {ROOT}/driver/example/kernels.toml -o build").code == 0
    example = host_library(driver, (ROOT / "driver/example/main.c").read_text(), "-Ibuild")
    codes = np.array([0.5, 1.125, -1.5, 448], ml_dtypes.float8_e4m3fn).tobytes().hex(" ")
    for sm, version, said in [
        (120, 13000, f"sm_120a: {codes}"),
        (121, 13000, f"sm_89: {codes}"),
        (120, 12040, f"sm_89: {codes}"),
        (89, 12000, f"scale_to_e4m3_load(&kernel): error {OLD_DRIVER}"),
        (86, 13000, f"scale_to_e4m3_load(&kernel): error {NO_BINARY}"),
    ]:
        driver.state.sm[0], driver.state.version = sm, version
        code = example.main()
        ctypes.CDLL(None).fflush(None)
        assert ("".join(capfd.readouterr()), code, driver.state.live) == (f"{said}\n", "error" in said, 0)


@kernel(block=(2, 2), grid=lambda step: (f"cdiv(int, {step})", "stream"))
def awkward(
    k, kernel: Ptr[f64], int: Reg[u32], stream: Reg[s8], NULL: Reg[f32], ok: Reg[f64], grid: Reg[bf16], *, step: int = 1
):
    k.st(k.shared(u8, 60_000, dynamic=True) + 59_999, 0)
    values = k.nctaid.x, k.nctaid.y, k.ntid.y, NULL, k.cvt(f32, grid)
    for n, value in enumerate([*(k.cvt(f64, value) for value in values), ok]):
        k.st(kernel + n, value)


def test_arguments_of_any_name_and_type_arrive_with_the_shape_of_the_variant(driver, gpu):
    programs = [awkward.build("sm_80", step=1), awkward.build("sm_120f", step=4), awkward.build("sm_100f", step=2)]
    library = host(
        driver,
        gpu,
        programs,
        """int run(CUdeviceptr out, uint32_t n) { return (int)k_launch(&it, NULL, out, n, 2, 0.1f, 0.1, 0x3FC0); }
        int run_on(CUdeviceptr out) {
            const unsigned grid[3] = {5, 1, 1};
            return (int)k_launch_on(&it, NULL, grid, out, 0, 0, 0, 0, 0);
        }
        int unload(void) { return (int)k_unload(&it); }""",
    )
    out = gpu.zeros(6, "f64")
    address = ctypes.c_uint64(out.address)
    assert (library.run(address, 9), library.load(), library.run(address, 9)) == (INVALID_HANDLE, 0, 0)
    assert (library.run(address, 0), library.run(ctypes.c_uint64(out.address + 4), 9)) == (0, INVALID_VALUE)
    assert out.numpy().tolist() == [3, 2, 2, np.float32(0.1), 1.5, 0.1]
    assert (library.run_on(address), out.numpy()[0]) == (0, 5)
    assert (library.unload(), library.unload(), library.run_on(address)) == (0, 0, INVALID_HANDLE)

    live = driver.state.live
    for failing in range(1, 8):
        driver.state.failing_call = driver.state.calls + failing
        assert (library.load(), driver.state.live) == (999, live), driver.state.failed


FORMULAS = "a + b|a - b|a * b // a|cdiv(a, b)|a // b|min(a, b)|max(a, b)|c + 2|18446744073709551615 - a".split("|")
EDGES = 0, 1, 3, 2**31 - 1, 2**32, 2**63, 2**64 - 1


def test_c_and_python_work_out_the_same_grid_or_both_refuse():
    def sized(formula):
        @kernel(block=1, grid=formula)
        def nothing(k, a: Reg[u64], b: Reg[u64], c: Reg[s32]): ...

        return nothing.build("sm_80")

    programs = list(map(sized, FORMULAS))
    source = "#include <cuda.h>\nstatic unsigned seen;\n#define cuLaunchKernel(f, x, ...) (seen = x, CUDA_SUCCESS)\n"
    for n, program in enumerate(programs):
        source += f"""{c_header(f"k{n}", [program])}
        long grid{n}(uint64_t a, uint64_t b, int32_t c) {{
            ptxgen_variant variant = {{0}};
            k{n}_kernel kernel = {{{{NULL, NULL, &variant}}}};
            seen = 0;
            return k{n}_launch(&kernel, NULL, a, b, c) ? -1 : (long)seen;
        }}\n"""
    with TemporaryDirectory() as folder:
        gxx("-xc", "-shared", "-fPIC", "-", "-o", f"{folder}/grids.so", source=source)
        library = ctypes.CDLL(f"{folder}/grids.so")
    for (n, program), a, b in itertools.product(enumerate(programs), EDGES, EDGES):
        expected, c = -1, a % 5 - 2
        with suppress(InputError):
            size = program.manifest.grid.evaluate({"a": a, "b": b, "c": c})[0]
            expected = size if size < 2**31 else -1
        assert library[f"grid{n}"](ctypes.c_uint64(a), ctypes.c_uint64(b), c) == expected, (FORMULAS[n], a, b, c)


HOSTILE = '"; int broken = ; "\\" */ ??/\n#error out\n\\\r\0é\u2028 %s ${name} \\'


def test_a_docstring_or_parameter_stays_text_in_the_ptx_and_the_header(driver, gpu):
    def function(k, *, note: str = ""):
        k.comment(note)
        k.raw('.pragma "??/ \\";')

    function.__doc__ = HOSTILE
    program = kernel(function).build("sm_80", note=HOSTILE)
    assert [s.spelling for s in program.entry().body.statements if hasattr(s, "spelling")] == ["ret"]
    library = host(driver, gpu, [program], "const char *text(void) { return it.loaded.variant->ptx; }")
    library.text.restype = ctypes.c_char_p
    assert (library.load(), library.text()) == (0, program.ptx.encode())


@kernel(grid=1)
def unusual(k, tiles: TensorMap, wide: Reg[b128], short: Reg[u16]): ...


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]], ids=["C", "C++"])
def test_headers_can_be_included_together_and_twice(language):
    headers = [c_header("a", [unusual.build("sm_90a")]), c_header("b", [awkward.build("sm_80")])]
    use = """CUresult use(a_kernel *a, const CUtensorMap *map, const unsigned *block) {
        return a_launch(a, NULL, block, map, map, 1);
    }"""
    gxx(*language, *STRICT, "-fsyntax-only", "-", source="".join([*headers, *headers, use]))


def test_targets_whose_arguments_differ_get_a_header_each():
    programs = [unusual.build("sm_90a"), awkward.build("sm_86"), awkward.build("sm_80")]
    files = folder_of("k", programs, cubin=False, header=True)
    assert sorted(str(path) for path in files if path.suffix == ".h") == ["k_sm_80.h", "k_sm_90a.h"]
    assert b"// k_sm_80, for sm_86, sm_80." in files[Path("k_sm_80.h")]


@kernel(block=1, grid=1, dependent=True)
def overlapping(k, out: Ptr[u32]):
    if k.has("griddepcontrol.wait"):
        k.griddepcontrol("wait")
    k.st(out, k.ld(out) + 1)


@pytest.mark.parametrize(("sm", "dependent"), [(120, True), (89, False)])
def test_the_header_makes_a_dependent_launch_of_the_variants_that_wait(driver, gpu, sm, dependent):
    programs = [overlapping.build("sm_80"), overlapping.build("sm_90")]
    library = host(driver, gpu, programs, "int run(CUdeviceptr out) { return (int)k_launch(&it, NULL, out); }")
    driver.state.sm[0], out = sm, gpu.zeros(1, "u32")
    assert (library.load(), library.run(ctypes.c_uint64(out.address)), out.numpy()[0]) == (0, 0, 1)
    assert [launch.dependent for launch in driver.launches] == [dependent]
