"""The reference cases: PTX from Triton and nvcc, with NumPy's answers."""

import pytest
from support.paths import outside

from ptxgen import Simulator
from ptxgen.runtime.case import Buffer, Case


@pytest.mark.parametrize("sanitize", [False, True])
def test_every_reference_case_gives_numpys_answer(sanitize):
    differences = {}
    for path in outside("cases").glob("*/case.json"):
        case = Case.read(path)
        buffers = case.run(Simulator(case.program.target, sanitize=sanitize))
        for position, argument in enumerate(case.arguments):
            if isinstance(argument, Buffer) and argument.expectation:
                differences[path.parent.name] = argument.expectation.difference(buffers[position])
    assert len(differences) >= 15
    assert differences == dict.fromkeys(differences)
