"""The builder, put together from its parts."""

from ptxgen.builder.calls.instructions import Instructions
from ptxgen.builder.control import Control
from ptxgen.builder.convert.convert import Conversions
from ptxgen.builder.memory import Memory
from ptxgen.builder.raw import Raw


class Builder(Control, Conversions, Memory, Raw, Instructions):
    """The first argument of a kernel function. Each call adds an instruction, and checks it against the target."""
