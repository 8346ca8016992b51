"""Loading a module, and asking what it holds."""

import ctypes
import itertools
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from ptxgen.driver.context import Context, Handle
from ptxgen.driver.declarations import Constant
from ptxgen.driver.status import Status
from ptxgen.errors import DriverError

_LOG_BYTES = 1 << 16
_INSPECTION = 12, 4


def load(context: Context, image: bytes, line_info: bool = False) -> tuple[Handle, str]:
    """Load a cubin, or compile PTX with the driver's JIT. Return the module and the JIT's log."""
    info, errors = ctypes.create_string_buffer(_LOG_BYTES), ctypes.create_string_buffer(_LOG_BYTES)
    options = (  # A number goes in its slot, not behind a pointer.
        (Constant.JIT_INFO_LOG_BUFFER, ctypes.addressof(info)),
        (Constant.JIT_INFO_LOG_BUFFER_SIZE_BYTES, _LOG_BYTES),
        (Constant.JIT_ERROR_LOG_BUFFER, ctypes.addressof(errors)),
        (Constant.JIT_ERROR_LOG_BUFFER_SIZE_BYTES, _LOG_BYTES),
        (Constant.JIT_LOG_VERBOSE, 1),
        (Constant.JIT_GENERATE_LINE_INFO, int(line_info)),
    )
    keys, values = zip(*options, strict=True)
    arguments = image + b"\0", len(keys), (c_int * len(keys))(*keys), (c_void_p * len(keys))(*values)
    try:
        module = context.create("cuModuleLoadDataEx", *arguments, release="cuModuleUnload", size=len(image))
    except DriverError as error:
        log = errors.value.decode(errors="replace").strip()
        raise DriverError(f"{error}\nThe JIT's log:\n{log}" if log else str(error), error.status) from None
    return module, info.value.decode(errors="replace")


def function(context: Context, module: int, name: str) -> int:
    with context.beside_captures() as driver:  # The driver may load it only now.
        return driver.query("cuModuleGetFunction", module, name.encode())


def entries(context: Context, module: int) -> list[str]:
    context.driver.require(_INSPECTION, "Reading a cubin's kernels")
    with context.current() as driver:
        functions, name, names = (c_void_p * driver.query("cuModuleGetFunctionCount", module))(), c_char_p(), []
        if functions:
            driver.call("cuModuleEnumerateFunctions", functions, len(functions), module)
        for handle in functions:
            driver.call("cuFuncGetName", name, handle)
            names.append((name.value or b"").decode(errors="replace"))
    return names


def parameter_sizes(context: Context, function: int) -> list[int]:
    """Return the size of each parameter. The driver does not give their number, but refuses the index past the last."""
    sizes, offset, size = [], c_size_t(), c_size_t()
    for index in itertools.count():
        if not context.call("cuFuncGetParamInfo", function, index, offset, size, allowed=Status.INVALID_VALUE):
            break
        sizes.append(size.value)
    return sizes
