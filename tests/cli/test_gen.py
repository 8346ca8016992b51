"""list, gen and diff."""

import errno
import json
import os
from pathlib import Path

import pytest

from ptxgen.kernels import CATALOGUE

USER_FILE = """from ptxgen import *
print("noise")
@kernel
def mine(k, out: Ptr[f32], *, n: int = 1, negate: bool = False):
    k.st(out + n, -1.0 if negate else 1.0)
@kernel
def broken(k):
    k.sync()
def plain(): ...
"""


def test_list_prints_one_json_value(cli):
    rows = {row.pop("name"): row for row in json.loads(cli("list --json").out)}
    assert set(rows) == set(CATALOGUE)
    assert {"sm_100a", "sm_110f", "sm_120a", "sm_121f"} <= set(rows["gemm_nvfp4"]["targets"])
    assert not {"sm_90a", "sm_100", "sm_120"} & set(rows["gemm_nvfp4"]["targets"])
    assert rows["quantize_nvfp4"]["params"].items() >= {"scheme": "nvfp4", "dtype": "bf16"}.items()
    assert all(row["summary"] for row in rows.values())
    assert "gemm_nvfp4\n" in cli("list").out


def test_gen_writes_the_same_ptx_to_stdout_or_a_file(cli):
    ptx = CATALOGUE["gemm_nvfp4"].build("sm_121a", out_dtype="f16", stages=2).ptx
    line = "gen gemm_nvfp4 --target sm_121a -p out_dtype=f16 -p stages=2"
    assert cli(line) == (0, ptx, "")
    assert cli(f"{line} -o new/k.ptx") == (0, "", "")
    assert Path("new/k.ptx").read_text() == ptx


def test_gen_builds_a_users_kernel_from_a_file_saved_on_windows(cli):
    Path("mine.py").write_bytes(USER_FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    done = cli("gen mine.py:mine --target sm_75 -p n=3 -p negate=true")
    assert done.out.startswith("// Generated")
    assert "+12], 0fBF800000;" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gemm_nvfp4 --target sm_120", 'use target="sm_120a"'),
        ("gemm_nvfp4 --target sm_90a", "sm_100, sm_110 or sm_120 family, which takes another GPU, for example sm_100a"),
        ("gemm_nvfp4 --target sm_75", "sm_100, sm_110 or sm_120 family, which takes another GPU, for example sm_100a"),
        ("gemm_nvpf4 --target sm_120a", "Did you mean 'gemm_nvfp4'"),
        ("gemm_nvfp4 --target sm_120aa", "Did you mean 'sm_120a'"),
        ("gemm_nvfp4 --target sm_120a -p stage=2", "Did you mean 'stages'"),
        ("gemm_nvfp4 --target sm_120a -p out_dtype=fp16", "Did you mean 'f16'"),
        ("gemm_nvfp4 --target sm_120a -p stages=many", "Choose from: 0, 2, 3, 4, 5"),
        ("gemm_nvfp4 --target sm_120a -p stages", "NAME=VALUE"),
        ("gemm_nvfp4", "Give a --target"),
        ("--target sm_120a", "Name a kernel"),
        ("--all gemm_nvfp4", "with no kernel"),
        ("mine.py:mien --target sm_80", "Did you mean 'mine'"),
        ("mine.py --target sm_80", "The file has: mine, broken"),
        ("mine.py:plain --target sm_80", "put @kernel above it"),
        ("mine.py:broken --target sm_80", "mine.py:8:\n    k.sync()\n"),
        ("mine.py:mine --target sm_80 -p n=1.5", "n must be a whole number"),
        ("absent.py:f --target sm_80", "no file absent.py"),
        ("old.py:f --target sm_80", "old.py:1:"),
    ],
)
def test_a_failed_gen_exits_2_names_the_way_out_and_leaves_the_old_file(cli, arguments, message):
    Path("mine.py").write_text(USER_FILE)
    Path("old.py").write_text("print 'x'")
    Path("k.ptx").write_text("old")
    done = cli(f"gen {arguments} -o k.ptx")
    assert (done.code, done.out, Path("k.ptx").read_text()) == (2, "", "old")
    assert message in done.err


def test_a_file_that_exits_is_an_error_and_not_an_empty_success(cli):
    Path("script.py").write_text(f"{USER_FILE}raise SystemExit(0)")
    done = cli("gen script.py:mine --target sm_80")
    assert (done.code, done.out) == (2, "")
    assert "script.py:10:" in done.err


def test_a_full_disk_leaves_the_old_file_whole_and_nothing_beside_it(cli, monkeypatch):
    def half_write(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("k.ptx").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", half_write)
    done = cli("gen quantize_nvfp4 --target sm_120a -o k.ptx")
    assert (done.code, os.listdir(), Path("k.ptx").read_text()) == (2, ["k.ptx"], "old")
    assert "Cannot write k.json: No space left" in done.err


def test_gen_writes_through_a_link_and_refuses_a_folder(cli):
    Path("link.ptx").symlink_to("real.ptx")
    assert cli("gen quantize_nvfp4 --target sm_120a -o link.ptx").code == 0
    assert Path("link.ptx").is_symlink()
    assert ".entry" in Path("real.ptx").read_text()
    assert "Is a directory" in cli("gen quantize_nvfp4 --target sm_120a -o .").err


def test_gen_all_writes_manifests_and_says_what_it_left_out(cli):
    done = cli("gen --all --target sm_100 --target sm_120a -o out")
    assert "Left out gemm_nvfp4" in done.err
    assert {path.stem for path in Path("out/sm_100").iterdir()} == set(CATALOGUE) - {
        "gemm_nvfp4",
        "gemm_mxfp4",
        "gemm_mxfp8",
        "attention_prefill_wgmma",
    }
    manifest = json.loads(Path("out/sm_120a/gemm_nvfp4.json").read_text())
    assert (manifest["format"], manifest["block"], manifest["dynamic_shared"]) == (1, [384, 1, 1], 82992)


def test_gen_all_names_the_kernels_that_a_target_lacks(cli):
    done = cli("gen --all --target sm_75 -o out")
    assert (done.code, Path("out/sm_75/quantize_nvfp4.ptx").exists()) == (0, True)
    assert "Left out gemm_nvfp4" in done.err


def test_line_info_is_added_on_request(cli):
    assert 'cast/quantize.py"' in cli("gen quantize_nvfp4 --target sm_80 --line-info").out
    assert ".loc" not in cli("gen quantize_nvfp4 --target sm_80").out


def test_diff_finds_changed_missing_and_orphaned_files_but_not_line_endings(cli):
    cli("gen --all --target sm_100a -o out")
    path = Path("out/sm_100a/quantize_nvfp4.ptx")
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert cli("diff out").code == 0

    path.write_text(text.replace("rcp.rn", "rcp.rz", 1))
    Path("out/sm_100a/dequantize_nvfp4.ptx").rename("out/sm_100a/gone.ptx")
    done = cli("diff out")
    assert done.code == 1
    assert [line.split()[:2] for line in done.out.splitlines()[2:] if line[0] in "+-"] == [
        ["-", "rcp.rz.f32"],
        ["+", "rcp.rn.f32"],
    ]
    for finding in ("/quantize_nvfp4.ptx differs", "dequantize_nvfp4.ptx is missing", "gone.ptx belongs to no kernel"):
        assert finding in done.err


@pytest.mark.parametrize("folder", [".", "absent"])
def test_diff_of_nothing_is_no_pass(cli, folder):
    assert cli(f"diff {folder}").code == 2


def test_diff_of_two_files_prints_the_change_and_its_sum(cli):
    Path("mine.py").write_text(USER_FILE)
    cli("gen mine.py:mine -t sm_80 -o a.ptx")
    text = Path("a.ptx").read_text()
    Path("renamed.ptx").write_text(text.replace("%rd", "%address"))
    Path("b.ptx").write_text(text.replace("    ret;", "    bar.sync 0;\n    ret;"))
    assert cli("diff a.ptx renamed.ptx")[:2] == (0, "")
    done = cli("diff a.ptx b.ptx")
    assert (done.code, [line for line in done.out.splitlines()[2:] if line[0] in "+-"]) == (1, ["+    bar.sync 0;"])
    assert "Instructions: 4 -> 5 (+1 bar.sync)\nPTX registers: 2 -> 2\n" in done.out
    (finding,) = json.loads(cli("diff a.ptx b.ptx --json").out)
    assert (finding["added"], finding["removed"], finding["instructions"]["bar.sync"]) == (1, 0, [0, 1])
    for line, message in [("a.ptx", "a second file"), ("a.ptx mine.py", "mine.py:1:"), (". a.ptx", "not with a.ptx")]:
        done = cli(f"diff {line}")
        assert (done.code, message in done.err) == (2, True)
