import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ptxgen import Ptr, Reg, f32, kernel, u32

X = np.array([1, np.nan, -3, np.inf], np.float32)
INPUT, OUTPUT = {"file": "x.npy"}, {"zeros": [4], "dtype": "float32", "expect": "y.npy"}
SCALARS = [{"u32": 4}, {"f32": 0.5}]


@kernel
def scale(k, x: Ptr[f32], y: Ptr[f32], count: Reg[u32], factor: Reg[f32]):
    k.st(y + k.tid.x, k.ld(x + k.tid.x) * factor, when=k.tid.x < count)


def write_case(expected=X / 2, encoding="utf-8", **changes):
    folder = Path("a case")
    folder.mkdir(exist_ok=True)
    (folder / "k.ptx").write_bytes(scale.build("sm_90a").ptx.replace("\n", "\r\n").encode(encoding))
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", expected)
    case = {"ptx": "k.ptx", "grid": [1, 1, 1], "block": [4, 1, 1], "args": [INPUT, OUTPUT, *SCALARS]} | changes
    (folder / "case.json").write_bytes(json.dumps(case).encode(encoding))
    return "run 'a case/case.json'"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_case_runs_on_its_own_target_and_saves_its_buffers(cli, encoding):
    done = cli(f"{write_case(encoding=encoding)} --sanitize -o out")
    assert done.code == 0
    assert "sim:sm_90a" in done.err
    assert sorted(path.name for path in Path("out").iterdir()) == ["arg0.npy", "arg1.npy"]
    np.testing.assert_array_equal(np.load("out/arg1.npy"), X / 2, strict=True)


def test_a_difference_exits_1_unless_it_is_within_the_tolerance(cli):
    off = X / 2 + np.float32([0, 0, 0.01, 0])
    done = cli(write_case(off))
    assert done.code == 1
    assert "Argument 1: 1 of 4 values differ from y.npy; the first, at [2], is -1.5" in done.err
    assert cli(write_case(off, args=[INPUT, OUTPUT | {"atol": 0.02}, *SCALARS])).code == 0
    assert cli(write_case(off, args=[INPUT, OUTPUT | {"rtol": 0.001}, *SCALARS])).code == 1


def test_large_integers_are_compared_exactly(cli):
    args = [INPUT, OUTPUT | {"zeros": [2], "dtype": "uint64"}, *SCALARS]
    assert cli(write_case((X / 2).view(np.uint64)[[1, 1]], args=args)).code == 1
    bits = np.array([0x7FFFFFFF_3F000000, (X / 2).view(np.uint64)[1]], np.uint64)
    assert [cli(write_case(bits + off, args=args)).code for off in (0, 1)] == [0, 1]


def test_bf16_is_stored_as_its_bits(cli):
    args = [INPUT, OUTPUT | {"zeros": [8], "dtype": "bfloat16"}, {"u32": 1}, {"f32": 0.5}]
    expected = np.array([0, 0.5, 0, 0, 0, 0, 0, 0], ml_dtypes.bfloat16)
    assert cli(f"{write_case(expected.view(np.uint16), args=args)} -o out").code == 0
    np.testing.assert_array_equal(np.load("out/arg1.npy"), expected.view(np.uint16), strict=True)
    assert cli(write_case(expected, args=args)).code == 0


def test_a_fault_exits_1(cli):
    done = cli(write_case(block=[5]))
    assert done.code == 1
    assert "Thread (4, 0, 0)" in done.err
    assert cli(f"{write_case()} --max-steps 3").code == 1


def test_profile_prints_the_counts_of_each_line(cli):
    rows = [line.split() for line in cli(f"{write_case()} --profile").out.splitlines()]
    assert [row[1:] for row in rows if row[-1] == "ld.global.f32"] == [["1", "4", "0.5", "1", "ld.global.f32"]]
    assert rows[-1][0] == "total"


def test_a_trace_prints_the_values_of_one_thread(cli):
    command = write_case()
    (register,) = re.findall(r"ld\.global\.f32 (%\w+)", next(Path().rglob("*.ptx")).read_text())
    assert cli(f"{command} --trace {register} --thread 2").out.split()[1:] == [register, "=", "-3.0", "(0xc0400000)"]
    for options in ("--thread 2", f"--trace {register} --thread two", f"--trace {register} --block 5", "--trace %no"):
        assert cli(f"{command} {options}")[:2] == (2, "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gird": [1]}, "Did you mean 'grid'"),
        ({"grid": "1"}, '"grid" must be a list'),
        ({"grid": [0]}, "no blocks"),
        ({"grid": [[1], 2]}, "whole numbers"),
        ({"block": [2048]}, "out of range"),
        ({"shared": 10**6}, "dynamic shared"),
        ({"entry": "scael"}, "Did you mean 'scale'"),
        ({"ptx": "absent.ptx"}, "Cannot read"),
        ({"ptx": "a\0b"}, "Cannot read"),
        ({"args": [INPUT]}, "takes 4 arguments"),
        ({"args": [INPUT, OUTPUT, {"u32": -1}, {"f32": 1}]}, "Argument 2: The value is u32"),
        ({"args": [INPUT, OUTPUT, {"u64": 4}, {"f32": 1}]}, "as u32, not u64"),
        ({"args": [INPUT, OUTPUT, {"u32": 4}, {"u32": 1}]}, "as f32, not u32"),
        ({"args": [INPUT, OUTPUT, INPUT, {"f32": 1}]}, "not a pointer"),
        ({"args": [7, OUTPUT, *SCALARS]}, "must be a JSON object"),
        ({"args": [{"file": "k.ptx"}, OUTPUT, *SCALARS]}, "not a whole .npy file"),
        ({"args": [INPUT, OUTPUT | {"expcet": "y.npy"}, *SCALARS]}, "Did you mean 'expect'"),
        ({"args": [INPUT, OUTPUT | {"zeros": [5]}, *SCALARS]}, "y.npy has shape (4,)"),
        ({"args": [INPUT, OUTPUT | {"zeros": [10**15]}, *SCALARS]}, "fits in memory"),
        ({"args": [INPUT, OUTPUT | {"dtype": "object"}, *SCALARS]}, "does not hold numbers"),
        ({"args": [INPUT, OUTPUT | {"atol": -1}, *SCALARS]}, "0 or more"),
    ],
)
def test_a_bad_case_exits_2_with_its_cause(cli, changes, message):
    done = cli(f"{write_case(**changes)} -o out")
    assert done.code == 2
    assert message in done.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [("--device sim:sm_80", "does not run on sm_80"), ("--device cuda --sanitize", "need the simulator")],
)
def test_an_unfit_device_exits_2(cli, options, message):
    done = cli(f"{write_case()} {options}")
    assert done.code == 2
    assert message in done.err


def test_json_has_the_differences_the_profile_the_trace_or_the_fault(cli):
    done = cli(f"{write_case(X)} --json --profile --trace %f1 --thread 1")
    result = json.loads(done.out)
    assert (done.code, result["ok"], result["fault"], result["device"]) == (1, False, None, "sim:sm_90a")
    assert result["differences"]["1"].startswith("2 of 4 values differ")
    assert [row["value"] for row in result["trace"]] == ["nan"]
    assert sum(row["sectors_moved"] for row in result["profile"]) == 2
    done = cli(f"{write_case(block=5)} --json")
    assert (done.code, json.loads(done.out)["fault"]["kind"]) == (1, "KernelFault")


def test_what_a_kernel_prints_stays_out_of_the_json(cli):
    @kernel(block=1)
    def hello(k):
        k.printf("hello\n")

    Path("k.ptx").write_text(hello.build("sm_80").ptx)
    Path("case.json").write_text('{"ptx": "k.ptx", "grid": 1}')
    done = cli("run case.json --json")
    assert (json.loads(done.out)["ok"], done.err.splitlines()[0]) == (True, "hello")
    assert cli("run case.json").out == "hello\n"


BY_VALUE = """.version 8.0
.target sm_90a
.address_size 64
.visible .entry k(.param .align 8 .b8 slice[24], .param .align 64 .b8 map[128], .param .u64 map_address) {
    .reg .b16 h; .reg .b32 r, zero, stage; .reg .b64 p, m;
    .shared .align 128 .b8 tile[16];
    ld.param.u16 h, [slice]; cvt.u32.u16 r, h; ld.param.u64 p, [slice+8]; st.global.u32 [p], r;
    ld.param.u32 r, [slice+16]; st.global.u32 [p+4], r;
    mov.b32 zero, 0; mov.b32 stage, tile; st.shared.v4.b32 [stage], {r, r, r, r}; fence.proxy.async;
    mov.u64 m, map; cvta.param.u64 m, m;
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [m, {zero}], [stage];
    ld.param.u64 m, [map_address];
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [m, {zero}], [stage];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    ret;
}"""
MEMBERS = [{"u16": 5}, {"zeros": 2, "dtype": "uint32", "expect": "pair.npy"}, {"u32": 7}]
MAPPED = {"zeros": 6, "dtype": "uint32", "tensor_map": {"box": [4]}, "expect": "stored.npy"}


def write_by_value(*args):
    Path("k.ptx").write_text(BY_VALUE)
    np.save("pair.npy", np.uint32([5, 7]))
    np.save("stored.npy", np.uint32([7, 7, 7, 7, 0, 0]))
    Path("case.json").write_text(json.dumps({"ptx": "k.ptx", "grid": 1, "block": 1, "args": args}))
    return "run case.json"


def test_a_case_passes_a_struct_with_a_pointer_and_tensor_maps_by_value_and_by_address(cli):
    done = cli(f"{write_by_value({'struct': MEMBERS}, MAPPED, MAPPED)} --json -o out")
    assert (done.code, json.loads(done.out)["differences"]) == (0, {"0.1": None, "1": None, "2": None})
    assert np.load("out/arg0.1.npy").tolist() == [5, 7]


def test_a_file_of_records_is_passed_as_a_struct(cli):
    Path("k.ptx").write_text(
        """.version 7.0\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 out, .param .align 4 .b8 pair[8]) {
            .reg .b32 r; .reg .b64 p; ld.param.u64 p, [out]; ld.param.u32 r, [pair+4]; st.global.u32 [p], r; ret;
        }"""
    )
    np.save("pair.npy", np.array((1, 2.5), [("count", "u4"), ("scale", ">f4")]))
    args = [{"zeros": 1, "dtype": "f32"}, {"file": "pair.npy"}]
    Path("case.json").write_text(json.dumps({"ptx": "k.ptx", "grid": 1, "block": 1, "args": args}))
    assert (cli("run case.json -o out").code, np.load("out/arg0.npy").tolist()) == (0, [2.5])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([{"struct": MEMBERS[:2]}, MAPPED, MAPPED], "as 24 bytes, but these members take 16"),
        ([{"struct": [{"u16": -1}]}, MAPPED, MAPPED], "Argument 0: Member 0: The value is u16"),
        ([{"file": "pair.npy"}, MAPPED, MAPPED], "by value as 24 bytes, but this has 8"),
        ([MAPPED, MAPPED, MAPPED], "not a tensor map or a pointer"),
        ([{"struct": MEMBERS}, {"file": "pair.npy"}, MAPPED], 'add "tensor_map"'),
        ([{"struct": MEMBERS}, MAPPED | {"tensor_map": {"box": [3]}}, MAPPED], "Argument 1: In a tensor map"),
    ],
)
def test_a_bad_struct_or_map_exits_2(cli, args, message):
    done = cli(write_by_value(*args))
    assert (done.code, message in done.err) == (2, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"atol": 10**400}, "must be finite"),
        ({"zeros": [10**30]}, "fits in memory"),
        ({"zeros": [0, 2**63]}, "fits in memory"),
        ({"zeros": [1] * 99}, "fits in memory"),
    ],
)
def test_absurd_sizes_exit_2(cli, change, message):
    done = cli(write_case(args=[INPUT, OUTPUT | change, *SCALARS]))
    assert (done.code, message in done.err) == (2, True)


def test_buffers_past_a_quarter_of_the_memory_are_refused_before_they_are_touched(cli, sim):
    done = cli(write_case(args=[INPUT, {"zeros": sim.memory()[1] // 3, "dtype": "u8"}, *SCALARS]))
    assert (done.code, "fits in memory" in done.err) == (2, True)


def test_results_do_not_replace_the_files_of_the_case(cli):
    command = write_case(args=[{"file": "arg1.npy"}, OUTPUT, *SCALARS])
    np.save("a case/arg1.npy", X)
    done = cli(f"{command} -o 'a case'")
    assert (done.code, "arg1.npy is a file of the case" in done.err) == (2, True)
    np.testing.assert_array_equal(np.load("a case/arg1.npy"), X)
