"""`tcgen05`. Each instruction takes effect at once; the sanitiser finds a kernel that relies on that."""

from ptxgen.sim.semantics.tcgen05 import control, mma, moves

SEMANTICS = control.SEMANTICS | moves.SEMANTICS | mma.SEMANTICS
