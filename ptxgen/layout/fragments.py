"""Which lane holds what in `mma.sync`, as layouts from (lane, value) to `row + rows * column`.

A lane is `4 * group + member`. Both A and B have K as their columns, so a row of B is a column of the product.
"""

from ptxgen.layout.layout import Layout


def operand(rows: int, depth: int, per_register: int) -> Layout:
    """Return the layout of A or B. Each group holds one row of every eight, and its members take registers in turn."""
    run = per_register * rows
    return Layout(((4, 8), (per_register, rows // 8, depth // (4 * per_register))), ((run, 1), (rows, 8, 4 * run)))


def accumulator(rows: int, columns: int = 8) -> Layout:
    return operand(rows, columns, 2)


def metadata(groups: int, *, wide: bool) -> Layout:
    """Return the layout of the nibbles that place a sparse A's elements, for selector 0. Unused lanes repeat others."""
    if wide:
        return Layout((((groups // 4, 16 // groups), 8), (4, 2)), (((64, 0), 1), (16, 8)))
    return Layout((((2, groups // 8, 16 // groups), 8), 8), (((8, 128, 0), 1), 16))


# In m8n8k4 on f16, each quarter of the warp makes a product of its own. Together they make one of 16x16x4 here.
_QUARTERS = 4, 2, 2, 2


def quartered_operand(is_a: bool, *, along_k: bool) -> Layout:
    member, value = (1, 16) if along_k else (16, 1)
    return Layout((_QUARTERS, 4), ((member, 8 * is_a, 8 * (not is_a), 4), value))


def quartered_accumulator(*, in_f32: bool) -> Layout:
    if in_f32:
        return Layout((((2, 2), *_QUARTERS[1:]), (2, 2, 2)), (((1, 32), 8, 128, 4), (16, 2, 64)))
    return Layout((_QUARTERS, 8), ((1, 8, 128, 4), 16))
