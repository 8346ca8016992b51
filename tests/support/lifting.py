from ptxgen import Kernel, Program
from ptxgen.lift.module import lift


def lifted(program, entry=None):
    """The lifted source of a kernel, and the program that it builds."""
    program = Program(program) if isinstance(program, str) else program
    text, names = lift(program, entry), {}
    exec(compile(text, "lifted.py", "exec"), names)
    (kernel,) = (value for value in names.values() if isinstance(value, Kernel))
    return text, kernel.build(program.target)
