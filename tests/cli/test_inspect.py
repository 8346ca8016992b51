import json
import re
from xml.etree import ElementTree

import pytest
from support.running import module

from ptxgen.isa.chips import CHIPS
from ptxgen.kernels.gemm.choice import candidates
from ptxgen.kernels.gemm.model import estimate
from ptxgen.kernels.gemm.options import Config, Operation
from ptxgen.kernels.gemm.plan import Problem


def test_a_gemm_is_counted_and_its_model_gives_the_bounds_that_arithmetic_does(cli):
    done = cli("inspect gemm_mxfp4 --gpu RTX-5090 --shape 2048x2048x1024 -p tile_m=128 -p tile_n=128 --json")
    model, counts = (report := json.loads(done.out))["model"], report["kernels"]["gemm_mxfp4"]
    assert (counts["spill_bytes"], counts["blocks_per_sm"], counts["main_loop"]["mix"]["OMMA"]) == (0, 2, 128)
    assert model["peak"] == pytest.approx(2 * 2048 * 2048 * 1024 / 1676e6)
    assert (model["binds"], model["wave_fill"]) == ("tensor", pytest.approx(256 / 340))
    assert model["bounds"]["tensor"] == pytest.approx(model["peak"] * 340 / 256)
    operand, out = 2048 * 1024 * (1 / 2 + 1 / 32), 2 * 2048 * 2048
    assert (model["traffic"]["memory"], model["traffic"]["l2"]) == (2 * operand + out, 32 * operand + out)


def test_for_ptx_of_your_own_a_gpu_sets_the_target_and_there_is_no_model(cli):
    assert cli("gen absmax -t sm_80 -o mine.ptx").code == 0
    report = json.loads(cli("inspect mine.ptx --gpu rtx4090 --json").out)
    assert (report["target"], report["model"]) == ("sm_89", None)
    assert "model the library's at the same tile" in cli("inspect mine.ptx --gpu rtx4090 --shape 8,8").err


def test_rows_that_read_one_address_do_not_conflict(cli):
    assert "no conflict" in json.loads(cli("layout (8,8):(0,1) -e bf16 --json").out)["legend"]


def test_a_time_is_labelled_as_a_model(cli):
    done = cli("inspect dequantize --gpu a100 --shape 256,512")
    assert "A model, not a measurement: 256x512 on the 108 SMs of a100" in done.out
    assert re.search(r"memory +0\.2 µs +0\.4 MB +\(this binds\)", done.out)


def test_anyones_ptx_is_counted(cli, tmp_path):
    body = "mov.u32 %r1, %t;\nagain: st.volatile.shared.u32 [%s], %r1; ld.volatile.u32 %r1, [%out];"
    (tmp_path / "k.ptx").write_text(module(body + "setp.ne.u32 %p1, %r1, 0; @%p1 bra again;", "sm_80"))
    assert "give the block's size with --threads" in cli("inspect k.ptx").out
    counts = json.loads(cli("inspect k.ptx --threads 64 --shared 40000 --json").out)["kernels"]["test"]
    assert (counts["shared_bytes"], counts["blocks_per_sm"], counts["main_loop"]["mmas"]) == (41024, 3, 0)
    assert counts["main_loop"]["mix"]["STS"] >= 1


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
@pytest.mark.parametrize("m", [1, 8, 9, 32])
def test_with_few_rows_each_weight_is_read_once_by_blocks_that_fill_the_chip(chip, m):
    for n, depth in [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]:
        best = candidates(Operation(b="nvfp4"), Problem(m, n, depth), chip)[0]
        assert best.plan.config.tile_m >= m
        assert best.busy_blocks >= 0.9 * chip.sms


def test_stream_k_wins_where_the_last_wave_would_be_nearly_empty():
    chip, operation, tile = CHIPS["rtx5090"], Operation(a="nvfp4", b="nvfp4"), Config(tile_m=128, tile_n=256)
    full, over = (candidates(operation, Problem(128 * tiles, 256, 8192), chip, tile)[0] for tiles in (170, 180))
    assert (full.split_tiles, over.split_tiles > 0) == (0, True)
    assert estimate(over, chip).wave_fill > 0.95


def test_an_operand_is_drawn_as_the_manual_has_it(cli):
    picture = json.loads(cli("layout m16n8k16.bf16 A --json").out)
    for row, column in ((row, column) for row in range(16) for column in range(16)):
        expected = f"L{row % 8 * 4 + column % 8 // 2} r{row // 8 + column // 8 * 2}"
        assert picture["cells"][row][column // picture["run"]] == expected
    assert re.search(r"\n +8 +w0 L0 r2 ", cli("layout m16n8k16.bf16 c --warps 2,1").out)


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("8x64 -e bf16", "no conflict"),
        ("8x64 -e bf16 --swizzle none", "8 ways"),
        ("(8,64):(72,1) -e f16", "no conflict"),
    ],
)
def test_the_banks_of_a_tile_are_drawn(cli, line, verdict):
    done = cli(f"layout {line}")
    assert verdict in done.out
    assert "\x1b" not in done.out


def test_the_svg_holds_the_same_cells(cli, tmp_path):
    cells = json.loads(cli("layout (2,3):(3,1) --swizzle 1,0,1 --json -o a.svg").out)["cells"]
    assert cells == [["0", "1", "3"], ["2", "4", "5"]]
    groups = ElementTree.parse(tmp_path / "a.svg").findall("{*}g")[1:]
    assert [[text.text for text in group.findall("{*}text")[1:]] for group in groups] == cells


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect gemm_bf16 --shape 1,2,3", "takes a library kernel, --gpu and --shape"),
        ("inspect gemm_bf16 --gpu h100 -t sm_80", "no other --target"),
        ("inspect gemm_bf16 --gpu voodoo", "rtx5090"),
        ("inspect gemm_bf16 --gpu h100 --shape 1,2", "3 sizes from 1 up"),
        ("inspect gemm_bf16 --gpu h100 --shape 1,2,9999999999", "past the limits"),
        ("layout m16n8k16.bf16 d", "scale_a"),
        ("layout m16n8k16.bf16 scale_a", "no block scaling"),
        ("layout m16n8k16.bf16 -e bf16", "are for a tile"),
        ("layout m16n8k16.bf16 --shape 4096,4096,16", "at most 65536"),
        ("layout 9999x9999 -e bf16", "at most 65536"),
        ("layout 8x8 -o a.png", "name it FILE.svg"),
        ("layout 8x8x8", "such as 5,2, not"),
        ("layout (2,3,4)", "two modes"),
        ("layout '(2,3):(<script>,1)' -o a.svg", "SHAPE:STRIDE"),
        ("layout 8x8 -e '</svg>' -o a.svg", "</svg>"),
    ],
)
def test_bad_input_is_refused(cli, tmp_path, line, message):
    done = cli(line)
    assert (done.code, done.out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in done.err
