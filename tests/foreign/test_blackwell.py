"""`tcgen05` and cluster launch control as Triton and Gluon write them, on the sanitised simulator, against NumPy."""

import re
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import triton
from foreign import blackwell_kernels as kernels
from numpy.testing import assert_array_equal
from support.paths import outside
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import GluonASTSource
from triton.experimental.gluon import language as gl

from ptxgen import Program, Simulator
from ptxgen.errors import KernelFault
from ptxgen.formats.dtypes import PACKED_FP4
from ptxgen.runtime.case import Buffer, Case

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
NAMES = {"bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
MBARRIER_WAIT = re.compile(r"mbarrier\.try_wait\S* (\w+),.*;")


class Boxes(NamedTuple):
    """An array that the kernel reaches by TMA. Gluon also needs to know how a box is cut among a cluster's blocks."""

    array: np.ndarray
    box: tuple
    split: tuple = ()
    swizzle: int | None = None


def type_name(dtype):
    return NAMES.get(dtype.name, f"{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}")


def signature_of(value, gluon):
    if not isinstance(value, Boxes):
        return "i32" if isinstance(value, int) else f"*{type_name(value.dtype)}"
    name, layout = type_name(value.array.dtype), ""
    if gluon:
        layout = gl.NVMMASharedLayout.get_default_for(
            value.box, gl.dtype(re.sub("^u", "uint", name)), cga_layout=value.split
        )
        if value.swizzle is not None:
            layout = gl.NVMMASharedLayout(
                value.swizzle, 8 * value.array.itemsize, len(value.box), cga_layout=value.split
            )
    return f"tensordesc<{name}{list(value.box)}{f',{layout!r}' * gluon}>"


def run(function, *arguments, expect, target="sm_100a", grid=1, ctas=1, edit=str, **constants):
    """Returns the first argument's contents afterwards. The PTX must match `expect`, and passes through `edit`."""
    signature = {
        name: signature_of(x, function.is_gluon()) for name, x in zip(function.arg_names, arguments, strict=False)
    }
    hints = {(i,): [["tt.divisibility", 16]] for i, x in enumerate(arguments) if isinstance(x, np.ndarray)}
    source = GluonASTSource if function.is_gluon() else ASTSource
    sim = Simulator(target, sanitize=True, max_steps=50_000)
    compiled = triton.compile(
        source(function, signature | dict.fromkeys(constants, "constexpr"), constants, hints),
        target=GPUTarget("cuda", sim.target.sm, 32),
        options={"num_ctas": ctas, "num_stages": 2},
    )
    assert re.search(expect, compiled.asm["ptx"], re.DOTALL)
    maps, arrays, passed = iter(compiled.metadata.tensordesc_meta or ()), [], []
    for value in arguments:
        if isinstance(value, Boxes):
            facts, host = next(maps), value.array
            arrays.append(sim.array(host.view(PACKED_FP4) if facts["fp4_padded"] else host))
            options = {"swizzle": (0, 32, 64, 128)[facts["swizzle"]], "padded": bool(facts["fp4_padded"])}
            passed += [sim.tensor_map(arrays[-1], facts["block_size"], **options), *host.shape]
            passed += [stride // host.itemsize for stride in host.strides]
        else:
            arrays.append(value if isinstance(value, int) else sim.array(value))
            passed.append(arrays[-1])
    loaded = sim.load(Program(edit(compiled.asm["ptx"]), f"{function.__name__}.ptx"))
    loaded.launch(*passed, 0, 0, grid=grid * ctas, cluster=ctas, shared=compiled.metadata.shared)
    return arrays[0].numpy()


def small(rng, *shape, dtype=np.float16):
    """Whole numbers, so that any order of summing is exact."""
    return rng.integers(-3, 4, shape).astype(dtype)


def block_scaled(rng, rows, depth, name, block):
    """A matrix's values, its codes, and its scales in blocks of 128 x 4."""
    values, powers = small(rng, rows, depth, dtype="f8"), 2.0 ** rng.integers(-1, 2, (rows, depth // block))
    codes = values.astype(ml_dtypes.float4_e2m1fn).view("u1")
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else values.astype(E4M3)
    scales = powers.astype(E4M3) if block == 16 else powers.astype(ml_dtypes.float8_e8m0fnu).view("u1")
    blocked = scales.reshape(rows // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).reshape(1, rows // 128, -1, 2, 256)
    return values * powers.repeat(block, axis=1), stored, blocked.copy()


def without_wait(number):
    """An edit that lets the text's `number`th wait on an mbarrier pass at once."""

    def edit(text):
        wait = list(MBARRIER_WAIT.finditer(text))[number]
        return f"{text[: wait.start()]}setp.eq.u32 {wait[1]}, 0, 0;{text[wait.end() :]}"

    return edit


CASES = [
    f"triton_{name}_sm100" for name in ("fp16_gemm", "attention", "nvfp4_gemm", "bf16_gemm", "mxfp4_gemm", "mxfp8_gemm")
]


def run_case(name, tmp_path, edit=str):
    for path in outside(f"blackwell_cases/{name}").iterdir():
        (tmp_path / path.name).write_bytes(
            edit(path.read_text()).encode() if path.suffix == ".ptx" else path.read_bytes()
        )
    case = Case.read(tmp_path / "case.json")
    buffers = case.run(Simulator(case.program.target, sanitize="strict"))
    checked = [(x, buffers[i]) for i, x in enumerate(case.arguments) if isinstance(x, Buffer) and x.expectation]
    return [argument.expectation.difference(buffer) for argument, buffer in checked]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(2)
def test_a_reference_case_gives_numpys_answer(name, tmp_path):
    assert run_case(name, tmp_path) == [None]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        (without_wait(-1), "have finished|run tcgen05.commit"),
        (lambda text: re.sub(r"tcgen05\.wait::st\S*;", "", text), "tcgen05.wait::st"),
    ],
    ids=["mbarrier", "store"],
)
@pytest.mark.sweep(7)
def test_a_reference_case_without_a_wait_is_a_finding(name, edit, finding, tmp_path):
    with pytest.raises(KernelFault, match=finding):
        run_case(name, tmp_path, edit)


@pytest.mark.full
@pytest.mark.parametrize(
    ("dtype", "result", "m", "flipped", "kind"),
    [
        ("f2", "f2", 128, False, "f16"),
        (BF16, "f4", 64, True, "f16"),
        ("f4", "f4", 128, False, "tf32"),
        ("f4", "f4", 64, True, "tf32"),
        (E4M3, "f4", 128, True, "f8f6f4"),
        (E5M2, "f4", 64, False, "f8f6f4"),
        ("i1", "i4", 128, False, "i8"),
        ("i1", "i4", 128, True, "i8"),
    ],
)
def test_a_product_of_each_kind(dtype, result, m, flipped, kind, rng):
    a, b = small(rng, m, 64, dtype=dtype), small(rng, 32, 64, dtype=dtype)
    stored = [x.T.copy() if flipped else x for x in (a, b)]
    out = run(kernels.product, np.zeros((m, 32), result), *stored, m=m, n=32, k=64, flipped=flipped, expect=f"::{kind}")
    assert_array_equal(out, a.astype("f8") @ b.astype("f8").T)


@pytest.mark.full
@pytest.mark.parametrize("specialise", [False, True])
def test_a_persistent_product_that_triton_pipelines(specialise, rng):
    a, b = small(rng, 600, 160), small(rng, 128, 160)
    boxes = Boxes(np.zeros((600, 128), "f4"), (128, 128)), Boxes(a, (128, 64)), Boxes(b, (128, 64))
    expect = "setmaxnreg" if specialise else "tcgen05.mma"
    out = run(kernels.persistent, *boxes, 5, 160, specialise=specialise, grid=2, expect=expect)
    assert_array_equal(out, a.astype("f8") @ b.astype("f8").T)


@pytest.mark.full
@pytest.mark.parametrize(
    ("a_type", "b_type", "block", "n"),
    [("e2m1", "e2m1", 16, 256), ("e2m1", "e2m1", 32, 128), ("e4m3", "e2m1", 32, 128)],
)
def test_a_scaled_product_whose_scales_are_copied(a_type, b_type, block, n, rng):
    depth, tiles, scales = 256, [], []
    operands = [block_scaled(rng, rows, 3 * depth, name, block) for rows, name in ((128, a_type), (n, b_type))]
    for _, stored, blocked in operands:
        tiles.append(Boxes(stored, (len(stored), stored.shape[1] // 3)))
        scales.append(Boxes(blocked, (1, len(stored) // 128, depth // block // 4, 2, 256)))
    result, options = Boxes(np.zeros((128, n), "f4"), (128, n)), {"a_type": a_type, "b_type": b_type}
    out = run(kernels.scaled, result, *tiles, *scales, 3, count=depth // block, expect="tcgen05.cp", **options)
    assert_array_equal(out, operands[0][0] @ operands[1][0].T)


@pytest.mark.full
def test_a_scaled_product_on_a_pair(rng):
    (a, a_codes, a_scales), (b, b_codes, b_scales) = (block_scaled(rng, 256, 256, "e2m1", 16) for _ in range(2))
    tiles = [Boxes(codes, codes.shape, ((1, 0),)) for codes in (a_codes, b_codes)]
    scales = [Boxes(x, x.shape, ((0, halved, 0, 0, 0),), 0) for x, halved in ((a_scales, 1), (b_scales, 0))]
    out = run(kernels.scaled_pair, np.zeros((256, 256), "f4"), *tiles, *scales, ctas=2, expect="cp.cta_group::2")
    assert_array_equal(out, a @ b.T)


@pytest.mark.full
@pytest.mark.parametrize("shape", ["16x64b", "16x128b", "16x256b"])  # The reference cases have 16x32bx2.
@pytest.mark.parametrize(("dtype", "packing"), [("f4", ""), ("f2", "pack::16b")])
def test_each_shape_of_load_and_store_agrees_with_the_plain_one(shape, dtype, packing, rng):
    x = rng.normal(size=(128, 32)).astype(dtype)
    for stored_as, loaded_as in (("32x32b", shape), (shape, "32x32b")):
        shapes = {"stored_as": stored_as, "loaded_as": loaded_as, "stride": 4 // x.itemsize}
        assert_array_equal(run(kernels.round_trip, np.zeros_like(x), x, expect=rf"{shape}\S*{packing}", **shapes), x)


@pytest.mark.full
def test_a_load_that_reduces(rng):
    x = rng.normal(size=(128, 32)).astype("f4")
    out = run(kernels.row_maxima, np.zeros(128, "f4"), x, target="sm_103a", expect="tcgen05.ld.red")
    assert_array_equal(out, np.abs(x).max(axis=1))


@pytest.mark.full
@pytest.mark.parametrize(("columns", "swizzle"), [(16, 32), (32, 64), (64, 128)])
def test_a_copy_from_shared_memory_undoes_each_swizzle(columns, swizzle, rng):
    x = rng.normal(size=(128, columns)).astype("f4")
    assert_array_equal(run(kernels.copy_in, np.zeros_like(x), Boxes(x, x.shape, (), swizzle), expect="tcgen05.cp"), x)


def specialised(rng, ctas, rows, **options):
    m, down = rows * ctas, ((1, 0), (2, 0))[: ctas // 2]
    a, b = small(rng, 3 * m - 20, 144), small(rng, 144, 64)
    result = Boxes(np.zeros((len(a), 64), "f4"), (m, 64), down)
    boxes = Boxes(a, (m, 64), down), Boxes(b, (64, 64), ((0, 1), (0, 0))[: ctas // 2])
    out = run(kernels.specialised, result, *boxes, 3, 3, ctas=ctas, expect=f"mma.cta_group::{min(ctas, 2)}", **options)
    assert_array_equal(out, a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize(("ctas", "rows"), [(2, 128), (1, 128), (1, 64), (2, 64), (4, 128)])
@pytest.mark.sweep(5)
def test_a_product_with_specialised_warps(ctas, rows, rng):
    specialised(rng, ctas, rows)


@pytest.mark.full
@pytest.mark.parametrize("ctas", [1, 2])
@pytest.mark.parametrize("wait", range(4))
def test_specialised_warps_without_any_one_wait_are_a_finding(ctas, wait, rng):
    with pytest.raises(KernelFault):
        specialised(rng, ctas, 128, edit=without_wait(wait))


@pytest.mark.full
@pytest.mark.parametrize("ctas", [1, 2])
def test_clusters_take_over_the_work_of_those_that_have_not_started(ctas):
    done_by = run(kernels.take_over, np.full(11, -1, "i4"), grid=11, ctas=ctas, expect="try_cancel")
    workers = np.unique(done_by)
    assert 0 <= workers[0] < len(workers) < 11
    assert_array_equal(done_by[workers], workers)
