import pytest
from support.paths import ROOT

from ptxgen import TARGETS
from ptxgen.cli import main
from ptxgen.cli.resolve import build_catalogue
from ptxgen.kernels import CATALOGUE
from ptxgen.toolchain.ptxas import assemble


def test_the_golden_files_are_todays_output():
    with pytest.raises(SystemExit) as done:
        main(["diff", str(ROOT / "kernels")])
    assert done.value.code == 0, "if the change is meant, run `make golden`"


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_ptxas_takes_each_kernel_on_each_of_its_targets_without_spills(target):
    programs, _ = build_catalogue(target)
    assert {assemble(program).usage[name].spill_bytes for name, program in programs.items()} <= {0}
    assert ("gemm_nvfp4" in programs) == (target.name in ("sm_120a", "sm_120f", "sm_121a", "sm_121f"))
    assert programs.keys() >= CATALOGUE.keys() - {"gemm_nvfp4"}
