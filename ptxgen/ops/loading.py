"""Library kernels, built and loaded once for each device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from ptxgen.builder.kernel import Kernel
from ptxgen.errors import TargetError
from ptxgen.ir.program import ParamValue
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function


@contextmanager
def for_device(device: Device, name: str) -> Iterator[None]:
    """Where the device's target lacks something, it adds the way out."""
    try:
        yield
    except TargetError as error:
        raise TargetError(f'{name} cannot run on {device}: {error.message}\ndevice="sim" runs it on the CPU.') from None


@lru_cache(maxsize=1024)
def loaded(device: Device, kernel: Kernel, **params: ParamValue) -> Function:
    with for_device(device, kernel.name):
        program = kernel.build(device.target, **params)
    return device.load(program)
