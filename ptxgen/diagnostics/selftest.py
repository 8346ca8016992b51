"""The self-test: comparing a GPU with the simulator, and the simulator with references on the host."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ptxgen.builder.kernel import Kernel
from ptxgen.diagnostics.conversions import conversion_trials
from ptxgen.diagnostics.matrices import matrix_trials
from ptxgen.diagnostics.trial import Trial, Trials
from ptxgen.diagnostics.workloads import WORKLOADS
from ptxgen.driver.status import STICKY
from ptxgen.errors import DriverError, PtxgenError, TargetError
from ptxgen.isa.chips import nearest_chip
from ptxgen.isa.targets import Target
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.device import Device
from ptxgen.runtime.simulator import Simulator


class Outcome(NamedTuple):
    name: str
    problem: str | None
    ptx: str | None
    """The PTX of a trial that failed."""


def _library_trial(kernel: Kernel, target: Target) -> Trial:
    workload = WORKLOADS[kernel.name]
    return workload.job(kernel, nearest_chip(target), kernel.defaults, workload.to_try).trial(target)


def _library_trials(target: Target) -> Trials:
    trials: Trials = {}
    for name, kernel in CATALOGUE.items():
        try:
            kernel.build(target)
        except TargetError:
            continue
        trials[name] = partial(_library_trial, kernel, target)
    return trials


def all_trials(target: Target) -> Trials:
    groups = {"conversion": conversion_trials, "matrix": matrix_trials, "kernel": _library_trials}
    return {f"{group}: {name}": trial for group, make in groups.items() for name, trial in make(target).items()}


def run_trials(trials: Trials, target: Target, gpu: Device | None) -> Iterator[Outcome]:
    """Run each trial on the simulator and on the GPU, and yield its outcome. Stop if the GPU's context is lost."""
    sim = Simulator(target)
    for name, make in trials.items():
        trial, lost = make(), False
        try:
            simulated = trial.run(sim)
            problem = trial.against_host(simulated)
            problem = problem and f"On the simulator. {problem}"
            if gpu and (difference := trial.against(trial.run(gpu), simulated, "the simulator's")):
                problem = f"{problem or ''} On the GPU. {difference}".strip()
        except PtxgenError as error:
            problem, lost = error.render(), isinstance(error, DriverError) and error.status in STICKY
        yield Outcome(name, problem, problem and trial.program.ptx)
        if lost:
            return
