"""The builder, put together from its parts."""

from ptxgen.builder.control import Control
from ptxgen.builder.convert.convert import Conversions
from ptxgen.builder.memory import Memory
from ptxgen.builder.printing import Printing
from ptxgen.builder.raw import Raw
from ptxgen.builder.tensor_maps import TensorMaps
from ptxgen.builder.tensor_memory import TensorMemoryOperands


class Builder(Control, Raw, Printing, Memory, TensorMaps, Conversions, TensorMemoryOperands):
    """The first argument of a kernel function, by convention `k`.

    Each call adds an instruction to the kernel, after checking its operands and that the target has it.
    """
