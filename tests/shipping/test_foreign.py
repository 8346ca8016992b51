"""`ptxgen gen` of another compiler's PTX."""

import ctypes
import json
from pathlib import Path

import pytest
from support.native import host_library

from ptxgen import Simulator
from ptxgen.errors import InputError

PTX = """// .target sm_52
.version 7.0\r
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 stage[];
.visible .entry _Z4fill$(.param .u64 p0, .param .u64 p1, .param .align 4 .b8 p2[8]) .maxntid 64 {
.reg .b32 r<2>; .reg .b64 rd<2>;
ld.param.u64 rd0, [p0]; ld.param.u64 rd1, [p1]; ld.param.u32 r0, [p2+4];
cvta.to.global.u64 rd0, rd0; add.u64 rd0, rd0, rd1;
st.shared.u32 [stage+60000], r0; ld.shared.u32 r1, [stage+60000]; st.global.u32 [rd0], r1;
}
"""
STRUCT = bytes([0, 0, 0, 0, 7, 0, 0, 0])


@pytest.fixture(autouse=True)
def source(cli):
    Path("k.ptx").write_bytes(PTX.encode())
    yield
    assert Path("k.ptx").read_bytes() == PTX.encode()


def test_its_files_go_beside_it_and_load(cli):
    assert cli("gen k.ptx --cubin --header").code == 0
    assert {path.name for path in Path().iterdir()} == {"k.ptx", "k.json", "k.cubin", "k.h"}
    arguments = json.loads(Path("k.json").read_text())["arguments"]
    assert [(a["type"], a["points_to"]) for a in arguments] == [("u64", "any"), ("u64", None), ("struct8", None)]
    sim = Simulator("sm_80")
    function, out = sim.load_best(".", "k"), sim.zeros(2, "s32")
    with pytest.raises(InputError, match="give it as shared="):
        function.launch(out, 4, STRUCT, grid=1, block=1)
    function.launch(out, 4, STRUCT, grid=1, block=1, shared=60004)
    assert out.numpy().tolist() == [0, 7]


def test_settings_and_later_targets_go_into_a_folder(cli):
    assert cli("gen k.ptx -t sm_80 -t h100 -p shared=60004 -p block=1 -p 'grid=min(p1, 1); 1' -o out/").code == 0
    sim = Simulator("h100")
    function, out = sim.load_best("out", "_Z4fill_"), sim.zeros(2, "s32")
    function.launch(out, 4, STRUCT)
    assert (function.manifest.target, out.numpy().tolist()) == ("sm_90a", [0, 7])


def test_the_header_takes_what_the_ptx_leaves_open(cli, driver, gpu):
    assert cli("gen k.ptx --header").code == 0
    out = gpu.zeros(2, "s32")
    gpu.synchronize()
    body = """
    int run(uint64_t out) {
        _Z4fill__kernel it;
        const unsigned one[3] = {1, 1, 1}, pair[2] = {0, 7};
        CUresult status = _Z4fill__load(&it);
        if (!status) status = _Z4fill__launch_on(&it, NULL, one, one, 60004, out, 4, pair);
        if (!status) status = cuCtxSynchronize();
        _Z4fill__unload(&it);
        return (int)status;
    }"""
    assert host_library(driver, Path("k.h").read_text() + body).run(ctypes.c_uint64(out.address)) == 0
    assert out.numpy().tolist() == [0, 7]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("k.ptx -t sm_75 -o out/", "does not run on sm_75"),
        ("k.ptx -t sm_90", "would replace k.ptx itself"),
        ("k.ptx:other", "Unknown entry"),
        ("k.ptx -p shared=999999", "0 to"),
        ("k.ptx -p block=128", "limit of 64"),
        ("k.ptx -p stages=2", "Unknown setting"),
        ("k.ptx -o mine.ptx", "mine.json was not written by ptxgen"),
    ],
)
def test_a_refusal_writes_nothing(cli, words, reason):
    Path("mine.json").write_text('{"shared": 16}')
    done = cli(f"gen {words}")
    assert (done.code, reason in done.err) == (2, True), done.err
    assert {path.name for path in Path().iterdir()} == {"k.ptx", "mine.json"}
