"""Library kernels, built and loaded once for each device."""

from functools import lru_cache

from ptxgen.builder.kernel import Kernel
from ptxgen.errors import TargetError
from ptxgen.ir.program import ParamValue
from ptxgen.runtime.device import Device
from ptxgen.runtime.function import Function


@lru_cache(maxsize=1024)
def loaded(device: Device, kernel: Kernel, **params: ParamValue) -> Function:
    try:
        program = kernel.build(device.target, **params)
    except TargetError as error:
        raise TargetError(
            f'{kernel.name} cannot run on {device}: {error.message}\ndevice="sim" runs it on the CPU.'
        ) from None
    return device.load(program)
