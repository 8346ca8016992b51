"""`autotune`: from a kernel, its parameter choices and a launch to a search."""

import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ptxgen.builder.kernel import Kernel
from ptxgen.errors import InputError
from ptxgen.ir.program import ParamValue
from ptxgen.isa.targets import Dims
from ptxgen.runtime import foreign
from ptxgen.runtime.array import Array
from ptxgen.runtime.backend import HOST
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function
from ptxgen.runtime.loan import Loan
from ptxgen.runtime.select import get_device
from ptxgen.runtime.tensor_map import EncodedMap
from ptxgen.runtime.timing import require_runs
from ptxgen.tuning.results import Tuning
from ptxgen.tuning.search import TOLERANCE, Entrant, Prepared, Search
from ptxgen.tuning.store import KeptResult

MAX_CANDIDATES = 1024

Params = Mapping[str, ParamValue]
Choices = Mapping[str, ParamValue | Iterable[ParamValue]] | Iterable[Params]


def autotune(
    kernel: Kernel,
    choices: Choices,
    arguments: Sequence[object] | Callable[[Params], Sequence[object]],
    *,
    grid: Dims | Callable[[Params], Dims] | None = None,
    block: Dims | Callable[[Params], Dims] | None = None,
    outputs: Sequence[object] | None = None,
    tolerance: float = TOLERANCE,
    check: bool | None = None,
    allow_spills: bool = False,
    runs: int = 20,
    cache: bool = True,
    quiet: bool = False,
    device: Device | str | None = None,
) -> Tuning:
    """Find the parameters with which a kernel runs a launch fastest, and return every candidate's outcome.

    `choices` maps each parameter to its values, all of whose combinations are tried; or it lists the combinations.
    `arguments`, `grid` and `block` are as for `Function.launch`, and each may be a function of the parameters.

    A candidate is dropped if it cannot be built, spills registers, does not fit the device, or gives other `outputs`
    than the first usable one, within `tolerance` of their largest magnitude. `outputs` defaults to every array among
    the arguments, and they are left as they were. The rest are timed over `runs` launches with a cold L2 cache.

    The result is kept on disk for this model of GPU, these shapes and integers, and this PTX; `cache=False` measures
    again. Without a GPU nothing is timed, and the candidates are run only with `check=True`. Unless `quiet`, a table
    of the candidates goes to stderr.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(f"autotune takes a function marked with @kernel, not {kernel!r}.")
    if not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number from 0 up, not {tolerance!r}.")
    require_runs(runs)
    combinations = _combinations(choices)
    bound = [kernel._bind(params) for params in combinations]
    launches = [
        _Launch(*(x(params) if callable(x) else x for x in (arguments, grid, block)), outputs) for params in bound
    ]
    chosen = get_device(_device_of(launches[0].arguments) if device is None else device)
    problem = [(params, launch.describe(chosen)) for params, launch in zip(combinations, launches, strict=True)]

    entrants = [
        Entrant(params, partial(kernel.build, chosen.target, **params), chosen.load, launch.prepare)
        for params, launch in zip(combinations, launches, strict=True)
    ]
    search, checks = Search(chosen, entrants), isinstance(chosen, Gpu) if check is None else bool(check)
    entry = KeptResult(chosen, repr([problem, checks, tolerance, allow_spills])) if isinstance(chosen, Gpu) else None
    if cache and entry and (kept := entry.read()) and kept[1] == search.codes:
        result = Tuning(kernel, chosen, kept[0], checks, cached=True)
    else:
        candidates = search.run(runs=runs, check=checks, tolerance=tolerance, allow_spills=allow_spills)
        result = Tuning(kernel, chosen, candidates, checks)
        if entry:
            entry.write(candidates, search.codes)
    if not quiet:
        print(result, file=sys.stderr)
    return result


def _device_of(arguments: Sequence[object]) -> Device | str | None:
    """Return the device that holds the arguments, if any of them is on one."""
    for value in arguments:
        if isinstance(value, Array | EncodedMap):
            return value.device
        if _is_array(value) and (place := foreign.place_of(value)) != HOST:
            return f"cuda:{place}"
    return None


def _combinations(choices: Choices) -> list[dict[str, Any]]:
    """Return the distinct combinations in order. A single value stands for a list of one."""
    listed: Iterable[Any] = choices if isinstance(choices, Iterable) else [choices]
    if isinstance(choices, Mapping):
        values = [x if isinstance(x, Iterable) and not isinstance(x, str) else [x] for x in choices.values()]
        columns = [itertools.islice(each, MAX_CANDIDATES + 1) for each in values]
        listed = (dict(zip(choices, row, strict=True)) for row in itertools.product(*columns))
    rows = list(itertools.islice(listed, MAX_CANDIDATES + 1))
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError('Give at least one choice, as {"tile": [64, 128]} or as [{"tile": 64}, {"tile": 128}].')
    if len(rows) > MAX_CANDIDATES:
        raise InputError(f"The choices make more than {MAX_CANDIDATES} candidates; give fewer.")
    plain = [{name: x.item() if isinstance(x, np.generic) else x for name, x in row.items()} for row in rows]
    return list({repr(sorted(row.items())): row for row in plain}.values())


class _Launch:
    """One candidate's arguments and sizes."""

    def __init__(self, arguments: Any, grid: Any, block: Any, outputs: Sequence[object] | None) -> None:
        for name, given in [("arguments", arguments), ("outputs", () if outputs is None else outputs)]:
            if not isinstance(given, list | tuple):
                raise InputError(f"{name} takes a list, not a {type(given).__name__}; put it in brackets.")
        if outputs is None and any(isinstance(value, EncodedMap) for value in arguments):
            raise InputError("A tensor map hides its array; list the arrays that the kernel writes as outputs=[...].")
        self.arguments: Sequence[object] = arguments
        self._sizes, self._outputs = {"grid": grid, "block": block}, outputs

    def describe(self, device: Device) -> object:
        """Return what tells this problem from others: shapes, types, integers and sizes, but no addresses or floats."""
        loan = Loan(device, None, self.arguments)

        def described(value: object, what: str, *, is_restored: bool) -> object:
            if isinstance(value, EncodedMap):
                return value.description
            if not (_is_array(value) or (is_restored and self._outputs)):
                return int(value) if isinstance(value, numbers.Integral) else None
            view = loan.look(value, what)
            if is_restored and not view.contiguous:
                raise InputError(f"{what} is not contiguous, so it cannot be restored; leave it out of outputs=[...].")
            return view.shape, view.steps, str(view.dtype)

        by_default = self._outputs is None
        arguments = [described(x, f"Argument {n}", is_restored=by_default) for n, x in enumerate(self.arguments)]
        outputs = [described(x, f"Output {n}", is_restored=True) for n, x in enumerate(self._outputs or ())]
        return arguments, outputs, self._sizes

    def prepare(self, function: Function) -> Prepared:
        run = function.prepare(*self.arguments, **self._sizes)
        if self._outputs is not None:
            return Prepared(run, {f"output {n}": array for n, array in enumerate(self._outputs)})
        named = zip(function._signature.arguments, self.arguments, strict=True)
        return Prepared(run, {argument.name: value for argument, value in named if _is_array(value)})


def _is_array(value: object) -> bool:
    """A NumPy array with no axes is passed as a number."""
    return foreign.is_array(value) and not (isinstance(value, np.ndarray) and not value.ndim)
