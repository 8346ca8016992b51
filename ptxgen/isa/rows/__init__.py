"""The rows of the instruction table, a module for each chapter."""

from ptxgen.isa.rows import control, convert, matrix, memory, scalar

FAMILIES = (*scalar.FAMILIES, *convert.FAMILIES, *memory.FAMILIES, *matrix.FAMILIES, *control.FAMILIES)
