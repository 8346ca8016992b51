"""Which lane holds what in a 16x8 `mma.sync` whose operand rows are 32 bytes long, as in m16n8k64 on fp4.

A "row" of B is a column of the product. A chunk is 16 bytes of a row.
"""

from ptxgen.layout.layout import Layout

MMA_M, MMA_N = 16, 8
CHUNK_BYTES = 16
MMA_CHUNKS = 2

# Lane -> the row and chunk that it points to, for one `ldmatrix.x4` to load a fragment of A.
LOAD_A_ROW = Layout((16, 2), (1, 0))
LOAD_A_CHUNK = Layout((16, 2), (0, 1))

# The same for the fragments of two tiles of B, whose rows are numbered 0 to 15.
LOAD_B_ROW = Layout((8, 2, 2), (1, 0, 8))
LOAD_B_CHUNK = Layout((8, 2, 2), (0, 1, 0))

# Lane -> the row whose scales it supplies. Lanes that the selectors {0, 0} pass over repeat their neighbours.
SCALE_A_ROW = Layout((2, 2, 8), (8, 0, 1))
SCALE_B_ROW = Layout((4, 8), (0, 1))

# (lane, register) -> the row and column of an accumulator.
ACCUMULATOR_ROW = Layout(((4, 8), (2, 2)), ((0, 1), (0, 8)))
ACCUMULATOR_COLUMN = Layout(((4, 8), (2, 2)), ((2, 0), (1, 0)))
