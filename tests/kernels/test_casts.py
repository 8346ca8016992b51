"""The cast kernels at sizes that cannot be simulated whole, and their cost."""

import re

import bench_casts
import bench_roof
import ml_dtypes
import numpy as np
import pytest
from attrs import evolve

from ptxgen import Simulator, ops
from ptxgen.formats import get_scheme
from ptxgen.formats.dtypes import as_dtype
from ptxgen.kernels.cast import dequantize, quantize
from ptxgen.kernels.cast.plan import dequantize_launch, quantize_launch
from ptxgen.ops.buffers import buffers_of


def run_one_block(launch, block, **given):
    """As if it were that block of the whole grid."""
    program = launch.build("sm_120a")
    places = {
        f"%{name}.{axis}": dims[n]
        for name, dims in [("ctaid", block), ("nctaid", launch.grid)]
        for n, axis in enumerate("xyz")
    }
    ptx = re.sub(r"%n?ctaid\.[xyz]", lambda found: str(places[found[0]]), program.ptx)
    named = {**launch.arguments, **given}
    Simulator().load(evolve(program, ptx=ptx)).launch(*(named[x.name] for x in program.manifest.arguments), grid=1)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("nvfp4", (2**17 + 128, 2**16)),
        ("mxfp8,layout=plain", (2**33 + 8192,)),
        ("mxfp4,layout=tma,packed_scales=true", (2**24, 512)),
        ("fp8_token", (2**20 + 1, 8192)),
        ("fp8_block", (256, 2**25)),
        ("int4,axis=-2", (2**20, 8192)),
    ],
)
def test_the_last_block_of_more_than_2_to_the_32_values_finds_its_place(tmp_path, name, shape):
    def sparse(sizes, dtype):
        return np.memmap(tmp_path / str(len(list(tmp_path.iterdir()))), as_dtype(dtype), "w+", shape=sizes or (1,))

    scheme = get_scheme(name)
    x, out, (data, scales, *outer) = (
        sparse(shape, "bf16"),
        sparse(shape, "bf16"),
        (sparse(*b) for b in buffers_of(scheme, shape)),
    )
    there, back = quantize_launch(scheme, "bf16", shape, scheme.two_level), dequantize_launch(scheme, "bf16", shape)
    first, second = quantize.tile_of(**there.params), dequantize.tile_of(**back.params)
    corner = np.s_[-first.rows :, -first.columns :][-len(shape) :]
    x[corner] = np.random.default_rng(0).normal(size=x[corner].shape).astype(ml_dtypes.bfloat16)
    outer, options = (np.float32([0.01]), {"global_scale": 0.01}) if outer else (0, {})

    def last(launch, tile):
        layer, down = divmod(-(-launch.arguments["rows"] // tile.rows) - 1, launch.grid[1])
        return launch.grid[0] - 1, down, layer

    run_one_block(there, last(there, first), data=data, scales=scales, tensor_scale=outer, x=x)
    run_one_block(back, last(back, second), data=data, scales=scales, tensor_scale=outer, out=out)
    small = ops.quantize(np.array(x[corner]), scheme, **options)
    end = np.s_[-1:, -second.columns :][-len(shape) :]
    np.testing.assert_array_equal(out[end], ops.dequantize(small, out_dtype="bf16")[end])
    for whole, part in [(data, small.data), (scales, small.stored_scales)]:
        assert whole.reshape(-1)[-1:].tobytes() == part.reshape(-1)[-1:].tobytes() != bytes(whole.itemsize)


OTHERS = ["mxfp6", "fp8", "int2", "int4,axis=-2", "mxfp8,layout=plain", "int8,granularity=column"]
OTHERS += ["e4m3,granularity=128,layout=tma", "mxfp4,layout=tma,packed_scales=true"]


@pytest.mark.parametrize(
    "case",
    [*bench_casts.CASES, *(bench_casts.Case(f"{x} {text}", text, x) for text in OTHERS for x in ("bf16", None))],
    ids=lambda case: case.title,
)
@pytest.mark.sweep(5)
def test_a_cast_reads_once_in_16_bytes_and_uses_its_sectors(case):
    traffic = bench_casts.traffic(case)
    assert (traffic.reads, traffic.load_bytes) == (1, 16)
    assert traffic.used >= 0.95


@pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(
            case, target, id=f"{case.title}-{target}", marks=[pytest.mark.full] * bool(number % 5 or target != "sm_90a")
        )
        for number, case in enumerate(bench_casts.CASES)
        for target in bench_casts.TARGETS
    ],
)
@pytest.mark.sweep(4)
def test_a_cast_takes_fewer_instructions_than_tritons_and_spills_nothing(case, target):
    ours, theirs = bench_casts.ours(case, target), bench_casts.theirs(case, target)
    assert ours.spills == 0
    assert theirs is None or ours.per_value < theirs.per_value


@pytest.mark.parametrize("case", bench_casts.CASES, ids=lambda case: case.title)
@pytest.mark.sweep(3)
def test_tritons_cast_is_the_same_cast(case):
    assert bench_casts.agree(case)


def test_hopper_rounds_to_e2m1_as_ml_dtypes_does_at_and_beside_every_step():
    grid = np.float32([*np.arange(0, 9, 1 / 8), 1e-30, 1e30]).view(np.int32)
    near = np.maximum(grid[:, None] + np.int32([-(2**16), -4, -3, -2, -1, 0, 1, 2, 3, 4, 2**16]), 0).view(np.float32)
    values = np.resize(np.float32([*near.flat, *-near.ravel(), np.inf, -np.inf, np.nan, -np.nan]), (1, 2048))
    q = ops.quantize(values, "e2m1,granularity=tensor,recipe=tilekernels", absmax=6, device="sim:sm_90a")
    expected = np.where(np.isnan(values), 6, values.clip(-6, 6)).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    np.testing.assert_array_equal(q.data, expected[:, ::2] | expected[:, 1::2] << 4)


@pytest.mark.full
@pytest.mark.parametrize("case", bench_roof.CASES, ids=lambda case: case.title)
def test_an_h100_has_the_instruction_slots_and_the_loads_in_flight_for_a_copys_rate(case):
    demand = bench_roof.demand(case)
    assert max(demand.busy.values()) < 0.85
    assert demand.in_flight >= 32 << 10
