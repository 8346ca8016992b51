"""The self-test: comparing a GPU with the simulator, and the simulator with references on the host."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ptxgen.builder.kernel import Kernel
from ptxgen.builder.tensor_memory import TCGEN05
from ptxgen.diagnostics.conversions import conversion_trials
from ptxgen.diagnostics.matrices import matrix_trials
from ptxgen.diagnostics.trial import Trial, Trials
from ptxgen.diagnostics.workloads import WORKLOADS
from ptxgen.driver.status import STICKY
from ptxgen.errors import DriverError, PtxgenError, TargetError
from ptxgen.isa.chips import nearest_chip
from ptxgen.isa.table import exists_on
from ptxgen.isa.targets import Target
from ptxgen.kernels import CATALOGUE
from ptxgen.runtime.device import Device
from ptxgen.runtime.simulator import Simulator


class Outcome(NamedTuple):
    name: str
    problem: str | None
    ptx: str | None
    """The PTX of a trial that failed."""


_ON_TCGEN05: dict[str, tuple[dict[str, Any], ...]] = {
    **{f"gemm_{kind}": ({"cluster_m": 2},) for kind in ("mxfp4", "mxfp8", "f16")},
    "gemm_nvfp4": ({"cluster_m": 2, "tile_n": 256}, {"cluster_m": 1, "grouped": True}),
    "gemm_fp8": ({"cluster_m": 2}, {"cluster_m": 2, "a": "e4m3,granularity=128"}),
    "gemm_bf16": ({"cluster_m": 2}, {"cluster_m": 1, "grouped": True}),
}
"""The builds of each GEMM to try on `tcgen05`, which a small product might not choose by itself."""


def _tcgen05_trial(kernel: Kernel, target: Target, params: Mapping[str, Any]) -> Trial:
    """Return a trial on two SMs, so that each block takes several tiles and its accumulators take turns."""
    asked = {**kernel.defaults, "pipeline": "tcgen05", **params}
    return WORKLOADS[kernel.name].job(kernel, nearest_chip(target).with_sms(2), asked, (130, 264, 384)).trial(target)


def _library_trial(kernel: Kernel, target: Target, /, **params: Any) -> Trial:
    workload = WORKLOADS[kernel.name]
    return workload.job(kernel, nearest_chip(target), kernel.defaults | params, workload.to_try).trial(target)


def _library_trials(target: Target) -> Trials:
    trials: Trials = {}
    for name, kernel in CATALOGUE.items():
        try:
            kernel.build(target)
        except TargetError:
            continue
        trials[name] = partial(_library_trial, kernel, target)
        for variant in WORKLOADS[name].variants:
            with suppress(TargetError):
                kernel.build(target, **variant)
                choices = " ".join(f"{key}={value}" for key, value in variant.items())
                trials[f"{name}, {choices}"] = partial(_library_trial, kernel, target, **variant)
        for params in _ON_TCGEN05.get(name, ()) if exists_on(TCGEN05, target) else ():
            choices = " ".join(f"{key}={value}" for key, value in params.items())
            trials[f"{name} on tcgen05, {choices}"] = partial(_tcgen05_trial, kernel, target, params)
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
