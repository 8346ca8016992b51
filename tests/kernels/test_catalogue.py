from contextlib import suppress

import pytest
from support.paths import ROOT

from ptxgen import TARGETS
from ptxgen.cli import main
from ptxgen.errors import TargetError
from ptxgen.kernels import CATALOGUE
from ptxgen.toolchain.ptxas import assemble


def test_the_golden_files_are_todays_output():
    with pytest.raises(SystemExit) as done:
        main(["diff", str(ROOT / "kernels")])
    assert done.value.code == 0, "if the change is meant, run `make golden`"


def each_target():
    usual = "sm_75", "sm_80", "sm_90a", "sm_120a"
    return [pytest.param(target, marks=[pytest.mark.full] * (target.name not in usual)) for target in TARGETS]


@pytest.mark.parametrize("target", each_target(), ids=str)
def test_ptxas_takes_each_kernel_on_each_of_its_targets_without_spills(target):
    programs = {}
    for name, kernel in CATALOGUE.items():
        with suppress(TargetError):
            programs[name] = kernel.build(target)
    assert {name for name, program in programs.items() if assemble(program).usage[name].spill_bytes} == set()
    assert programs.keys() == {name for name, kernel in CATALOGUE.items() if kernel._exists_on(target)}
    has_block_scales = target.suffix and target.family in (100, 110, 120)
    block_scaled = set() if has_block_scales else {"gemm_nvfp4", "gemm_mxfp4", "gemm_mxfp8"}
    on_wgmma = {"attention_prefill_wgmma"} if target.name != "sm_90a" else set()
    assert target.sm < 80 or CATALOGUE.keys() - programs.keys() == block_scaled | on_wgmma | (
        {"gemm_fp8"} if target.sm < 89 else set()
    )
