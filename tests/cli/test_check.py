import json
import re
from pathlib import Path

import pytest
from support.running import module

from ptxgen.cli import check


def test_a_kernel_is_checked_and_assembled(cli):
    done = cli("check gemm_nvfp4 --target sm_120a")
    assert done.code == 0
    assert "0 bytes of spills" in done.out


def test_a_kernel_on_the_wrong_target_is_a_finding(cli):
    done = cli("check gemm_nvfp4 --target sm_120")
    assert done.code == 1
    assert 'use target="sm_120a"' in done.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_passes_ptxas(cli, encoding):
    Path("k.ptx").write_bytes(module("popc.b32 %r0, %t;").replace("\n", "\r\n").encode(encoding))
    assert cli("check k.ptx")[::2] == (0, "")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (module("cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r1;", "sm_80"), "--no-ptxas", "It needs sm_89 or later"),
        (module("add.u32 %r0, %r1, %out;"), "--no-ptxas", "k.ptx:8: add.u32"),
        (module("ret;").replace("8.8", "8.0"), "--no-ptxas", "needs .version 8.7"),
        (module("ret;"), "--no-ptxas --target sm_121a", "does not run on sm_121a"),
        (module("ret"), "--no-ptxas", "k.ptx:9:"),
        (module("ld.globl.u32 %r0, [%out];"), "", "The nearest is ld.global.u32"),
        (module("txq.width.b33 %r0, [%base];"), "", "k.ptx:8: txq.width.b33 %r0, [%base];\nptxas error: "),
        (module("wgmma.fence.sync.aligned;"), "--no-ptxas", "for example .target sm_90a with .version 8.0"),
        (module("mov.u32 %r0, %clusterid.x;", "sm_80"), "--no-ptxas", "%clusterid.x does not exist on sm_80"),
        (module("cvt.rn.bf16x2.e4m3x2 %r0, %h0;"), "--no-ptxas", ".target sm_120a with .version 9.2"),
        (module("redux.sync.min.f32 %r0, %t, -1; wgmma.fence.sync.aligned;"), "--no-ptxas", "No one target"),
    ],
    ids=range(11),
)
def test_a_fault_in_a_file_is_a_finding(cli, text, options, message):
    Path("k.ptx").write_text(text)
    done = cli(f"check k.ptx {options}")
    assert (done.code, done.out) == (1, "")
    assert message in done.err


def test_without_ptxas_it_says_what_was_not_checked(cli, monkeypatch):
    monkeypatch.setattr(check, "find_tool", lambda name: None)
    Path("k.ptx").write_text(module("txq.width.b32 %r0, [%base];"))
    done = cli("check k.ptx")
    assert done.code == 0
    assert "ptxas did not run" in done.out
    assert "Not checked: txq.width" in done.err
    assert "ptxas was not found" in done.err


@pytest.mark.parametrize("arguments", ["absent.ptx", "gemm", "gemm_nvfp4 --target sm_999", "binary.ptx"])
def test_bad_input_is_not_a_finding(cli, arguments):
    Path("binary.ptx").write_bytes(b"\x7fELF\xff")
    assert cli(f"check {arguments}").code == 2


def test_json_has_the_findings_or_what_ptxas_made(cli):
    Path("k.ptx").write_text(module("txq.width.b32 %r0, [%base];"))
    passed, unassembled = (json.loads(cli(f"check k.ptx --json {option}").out) for option in ("", "--no-ptxas"))
    assert (passed["ok"], passed["unchecked"], [k["spill_bytes"] for k in passed["ptxas"].values()]) == (True, [], [0])
    assert (unassembled["ptxas"], len(unassembled["unchecked"])) == (None, 1)
    done = cli("check k.ptx --target h100 --json")
    failed = json.loads(done.out)
    assert (done.code, failed["ok"], failed["target"]) == (1, False, "sm_90a")
    assert [finding["kind"] for finding in failed["findings"]] == ["TargetError"]


NARROW = ".reg .b8 two; cvt.rn.satfinite.e2m1x2.f32 two, %r0, %r1;"


@pytest.mark.parametrize(
    ("written", "gpu", "advised"),
    [("sm_120", "gb10", "sm_121a"), ("sm_90", "b300", "sm_103a"), ("sm_100", "sm_110", "sm_110a")],
)
def test_the_advised_target_runs_on_the_named_gpu(cli, written, gpu, advised):
    Path("k.ptx").write_text(module(NARROW, written))
    assert set(re.findall(r'(?:target="|\.target )(\w+)', cli(f"check k.ptx -t {gpu}").err)) == {advised}


def test_no_target_is_advised_for_a_gpu_that_lacks_the_instruction(cli):
    Path("k.ptx").write_text(module(NARROW, "sm_90"))
    assert cli("check k.ptx -t h100").err.rstrip().endswith("and sm_90a runs none of those.")


def test_a_comment_may_hold_any_bytes(cli):
    Path("k.ptx").write_bytes(b"// Jos\xe9\n/* \xff\xfe */" + module("ret;").encode())
    assert cli("check k.ptx").code == 0


def test_what_ptxas_takes_and_then_miscompiles_passes_with_a_warning(cli):
    Path("k.ptx").write_text(module("st.global.v8.u8 [%base], {%t, %t, %t, %t, %t, %t, %t, %t};"))
    done = cli("check k.ptx")
    assert done.code == 0
    assert "k.ptx:8: st.global.v8.u8" in done.err
    assert "makes wrong code" in done.err
