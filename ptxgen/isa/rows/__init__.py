"""The rows of the instruction table, a module for each chapter."""

from ptxgen.isa.rows import (
    atomic,
    control,
    convert,
    copy,
    floats,
    integer,
    logic,
    matrix,
    memory,
    sync,
    tcgen05,
    video,
    wgmma,
    wmma,
)

CHAPTERS = (integer, video, floats, logic, convert, memory, atomic, copy, sync, control, matrix, wgmma, wmma, tcgen05)
FAMILIES = tuple(family for chapter in CHAPTERS for family in chapter.FAMILIES)
