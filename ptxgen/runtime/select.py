"""Choosing a device by name."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache

from ptxgen.errors import InputError, NoGpuError, unknown
from ptxgen.isa.targets import DEFAULT_TARGET, Target, get_target
from ptxgen.runtime.cuda import Gpu
from ptxgen.runtime.device import Device
from ptxgen.runtime.simulator import Simulator
from ptxgen.sim.launch import Sanitize, Sums

_DEVICES: dict[object, Device] = {}


def get_device(device: Device | str | None = None) -> Device:
    """Return the device named `cuda`, `cuda:N`, `sim` or `sim:TARGET`. A name gives the same device every time.

    Without a name, it is the one that PTXGEN_DEVICE names, or else the first GPU, or else the simulator. A `Device` is
    returned as it is.
    """
    return device if isinstance(device, Device) else open_device(device, DEFAULT_TARGET)


def requested_name(name: str | None) -> str | None:
    """Return the device name that the caller or PTXGEN_DEVICE asks for, or None if neither does."""
    return str(name) if name is not None else os.environ.get("PTXGEN_DEVICE", "").strip() or None


def requested_sums() -> Sums:
    """Return the setting of the simulator's tensor-core sums that PTXGEN_SUMS asks for."""
    if (setting := os.environ.get("PTXGEN_SUMS", "").strip().lower()) not in ("", "exact", "fast"):
        raise InputError(f"PTXGEN_SUMS must be exact or fast, not {setting!r}.")
    return "fast" if setting == "fast" else "exact"


def open_device(name: str | None, sim_target: Target) -> Device:
    """Return a device as `get_device` does, except that a bare `sim` simulates `sim_target`."""
    name = requested_name(name)
    if name is None:
        return _first_gpu() or _simulator(sim_target)
    if name == "sim" or name.startswith("sim:"):
        return _simulator(sim_target if name == "sim" else get_target(name.removeprefix("sim:")))
    if gpu := re.fullmatch(r"cuda(?::([0-9]{1,6}))?", name):
        try:
            return _gpu(int(gpu[1] or 0))
        except NoGpuError as error:
            raise NoGpuError(f'{error}\nThe device "sim" runs the same PTX on the CPU.') from None
    if name == "cpu":
        raise InputError("Unknown device 'cpu'. The one that runs PTX on the CPU is 'sim'.")
    raise unknown("device", name, ["cuda", "cuda:N", "sim", "sim:TARGET"])


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false")


def _opened(key: object, create: Callable[[], Device]) -> Device:
    """Return the device for `key`, and create it on first use. Threads that race to do so all get the same one."""
    return _DEVICES.get(key) or _DEVICES.setdefault(key, create())


def _gpu(ordinal: int) -> Device:
    return _opened(ordinal, lambda: Gpu(ordinal, synchronous=_switched_on("PTXGEN_SYNC")))


def _simulator(target: Target) -> Device:
    is_strict = os.environ.get("PTXGEN_SANITIZE", "").strip().lower() == "strict"
    sanitize: Sanitize = "strict" if is_strict else _switched_on("PTXGEN_SANITIZE")
    sums = requested_sums()
    return _opened((target, sanitize, sums), lambda: Simulator(target, sanitize=sanitize, sums=sums))


@cache
def _first_gpu() -> Device | None:
    try:
        return _gpu(0)
    except NoGpuError as error:
        reason = " ".join(str(error).splitlines())
        print(f"ptxgen: using the CPU simulator. {reason} PTXGEN_DEVICE=sim hides this notice.", file=sys.stderr)
        return None
