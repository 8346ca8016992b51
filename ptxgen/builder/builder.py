"""The builder, put together from its parts."""

from ptxgen.builder.control import Control
from ptxgen.builder.convert import Conversions
from ptxgen.builder.matrix import Matrices
from ptxgen.builder.memory import MemoryAccess
from ptxgen.builder.scalar import Scalars


class Builder(Control, Scalars, Conversions, MemoryAccess, Matrices):
    """The first argument of a kernel function. Each call adds an instruction, and checks it against the target."""
