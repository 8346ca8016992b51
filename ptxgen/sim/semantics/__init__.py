"""What each instruction computes, by opcode. The scheduler runs branches and barriers itself."""

from ptxgen.sim.semantics import async_copy, convert, matrix, memory, scalar, shuffle
from ptxgen.sim.semantics.base import Factory

SEMANTICS: dict[str, Factory] = {
    **scalar.SEMANTICS,
    "cvt": convert.cvt,
    "ld": memory.ld,
    "st": memory.st,
    "red": memory.red,
    "cp": async_copy.cp,
    "shfl": shuffle.shfl,
    "ldmatrix": matrix.ldmatrix,
    "mma": matrix.mma,
}
