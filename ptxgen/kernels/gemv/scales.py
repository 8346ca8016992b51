"""The scales that change along K: how they get into a stage beside their weights, and from there into registers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptxgen.builder.convert.formats import FORMATS
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.isa.types import TYPES, e4m3, f16x2, f32, pred, u8, u16, u32, ue8m0
from ptxgen.kernels import dependent
from ptxgen.kernels.cast.codes import from_words
from ptxgen.kernels.gemv.plan import CODE_BYTES, LINES, QUAD, THREAD_ROWS, TILE_ROWS, VECTOR_BYTES, Plan
from ptxgen.kernels.gemv.share import Share, either
from ptxgen.kernels.gemv.unpack import Unpacker, times
from ptxgen.layout.nested import ceil_div
from ptxgen.layout.scales import ATOM, ATOM_COLUMNS, ATOM_ROWS
from ptxgen.tiles.words import Words, load_words

_NAN_CODE = 0x7F
_SIGN_OF = 8
"""Added to a selector of `prmt`, it gives a byte that repeats that byte's top bit."""


def copy(share: Share, to: Ptr[Any], source: Ptr[Any], size: Any, absent: Reg[pred] | None, **options: Any) -> None:
    """Start an asynchronous copy, which brings zeros where `absent` holds."""
    if absent is not None:
        options["ignore_src"] = absent
    share.k.cp_async(to, source, size, **options)


def fuses_scales(plan: Plan) -> bool:
    """Return whether one multiplication both restores the exponent of a weight and scales it."""
    return bool(plan.kind.inner_group) and plan.kind.scale.name == "ue4m3"


def left_over(plan: Plan) -> float:
    """Return the power of two that fused scales leave to the epilogue, since the 16-bit type has no room for it."""
    return 2.0 ** (8 if plan.options.a == "bf16" else 7) if fuses_scales(plan) else 1.0


class InnerScales:
    """Interleaved scales, which multiply the weights. 16 bytes hold four columns of a thread's four rows."""

    def __init__(self, share: Share, scales: Sequence[Ptr[u8]]) -> None:
        self._share, self._scales, plan, lane = share, scales, share.plan, share.lane
        group = plan.kind.inner_group
        self._across = ceil_div(plan.options.depth, group * ATOM_COLUMNS)
        """The number of atoms in a band of 128 rows."""
        self._groups = plan.step // group
        """The number of groups in a step."""
        self._atom = lane // LINES + share.warp * self._groups // ATOM_COLUMNS
        """The atom of which this lane copies 16 bytes in the first pass."""
        own = share.kept(self._atom * ATOM.size + lane % LINES * VECTOR_BYTES)
        self._sources = [pointer.row(share.top // ATOM_ROWS, self._across * ATOM.size) + own for pointer in scales]
        self._copies = lane < plan.scale_bytes // VECTOR_BYTES
        self._to, self._from = (share.kept(CODE_BYTES + VECTOR_BYTES * index) for index in (lane, share.line))
        starts = (share.warp * plan.step + (chunk * QUAD + share.in_quad) * plan.run for chunk in (0, 1))
        first, second = (start // group % ATOM_COLUMNS for start in starts)
        if fuses_scales(plan):
            self._selector = share.kept(first * 0x11 + (second + 4) * 0x1100 + _SIGN_OF * 0x1010)
        else:
            self._selector = share.kept(first + (second + 4) * 0x10)

    def prefetch(self, row: Reg[u32], depth: int) -> None:
        """Ask L2 for eight rows' share of their band's scales, as far as `depth` weights of each would take."""
        share_of_atom = ATOM.size * LINES // ATOM_ROWS
        size = share_of_atom * ceil_div(depth, self._share.plan.kind.inner_group * ATOM_COLUMNS)
        for scales in self._scales:
            dependent.prefetch(self._share.k, scales.row(row // LINES, self._across * share_of_atom), size)

    def fetch(self, stage: Ptr[u8], matrix: int, tile: Reg[u32], pass_: Reg[u32], when: Reg[pred]) -> None:
        share, plan = self._share, self._share.plan
        moved = pass_ * (self._groups * plan.options.warps // ATOM_COLUMNS)
        # A tile starts within the first 32 rows of its band, and each of those has 16 bytes of an atom.
        band = (self._across * ATOM.size - ATOM_ROWS * VECTOR_BYTES) % 2**32
        offset = tile // ATOM_ROWS * band + tile * VECTOR_BYTES + moved * ATOM.size
        absent = self._atom + moved >= self._across if plan.has_tail else None
        source = self._sources[matrix] + offset
        copy(share, stage + self._to, source, VECTOR_BYTES, absent, when=when & self._copies)

    def read(self, stage: Ptr[u8]) -> Words:
        own, starts = stage + self._from, range(0, self._share.plan.scale_bytes, LINES * VECTOR_BYTES)
        return [word for start in starts for word in load_words(self._share.k, own + start, VECTOR_BYTES)]

    def factors(self, words: Words, unpacker: Unpacker) -> list[list[Reg[Any]]]:
        """Return, by row and then by chunk, a pair that holds the scale of the thread's run twice."""
        k, found = self._share.k, []
        for row in range(THREAD_ROWS):
            codes = k.prmt(words[row], words[row - THREAD_ROWS], self._selector)
            if fuses_scales(self._share.plan):
                both = self._ue4m3(codes, unpacker)
            else:
                (both,) = from_words(k, ue8m0, [codes], 2, unpacker.pair)
            found.append([k.pack([half, half]).view(unpacker.pair) for half in k.unpack(both, u16)])
        return found

    def _ue4m3(self, codes: Reg[u32], unpacker: Unpacker) -> Reg[Any]:
        """Return two scales times `fp4_factor / left_over`. The NaN code, and any with its sign set, give NaN."""
        k, plan = self._share.k, self._share.plan
        wide, narrow = FORMATS[TYPES[plan.options.a]], FORMATS[e4m3]
        invalid = k.set("geu", codes.view(f16x2), _NAN_CODE * 2.0**-24, to=u32)  # All ones are a NaN.
        tiny = (codes << wide.mantissa - narrow.mantissa).view(unpacker.pair)
        gain = 2.0 ** (wide.bias - narrow.bias) * unpacker.fp4_factor / left_over(plan)
        first = min(gain, 2.0**wide.bias)
        scales = k.fma(tiny, first, invalid.view(unpacker.pair))
        return scales if first == gain else times(k, scales, gain / first)


class Entry(NamedTuple):
    """What is stored for one group."""

    scale: Reg[f32]
    zero: Reg[f32] | None


class OuterScales:
    """Plain scales, which multiply the f32 sums of their groups. Each lane copies those of one row."""

    def __init__(self, share: Share, scales: Sequence[Ptr[u8]]) -> None:
        self._share, self._scales, plan = share, scales, share.plan
        self._width = plan.scale_bytes // TILE_ROWS
        self._own_row = share.kept(share.top + share.line + share.in_quad * plan.row_stride)
        self._to = share.kept(CODE_BYTES + share.lane * self._width)
        self._from = share.kept(CODE_BYTES + share.line * THREAD_ROWS * self._width)
        self._block, _ = plan.kind.outer or (None, None)
        self._skew = self._own_row * plan.scale_pitch % 4 if plan.scale_pitch % 4 else None
        """How far into a word a row's scales start. It is the same for all of a quad's rows."""
        self._is_in_words = self._skew is None and plan.scale_span % 4 == 0

    def _position(self, step: Reg[u32]) -> Reg[u32]:
        """Return where a step's scales are, in bytes from the word in which their row starts."""
        plan = self._share.plan
        column = step // ceil_div(plan.outer_group, plan.step) * plan.scale_span
        return column if self._skew is None else column + self._skew

    def prefetch(self, row: Reg[u32], depth: int) -> None:
        """Ask L2 for eight rows' scales, as far as `depth` weights of each would take, if their alignment allows."""
        plan = self._share.plan
        if self._block == 1 and (plan.scale_pitch % VECTOR_BYTES == 0 or not plan.options.ragged):
            size = ceil_div(LINES * ceil_div(depth, plan.outer_group) * plan.entry_bytes, VECTOR_BYTES) * VECTOR_BYTES
            for scales in self._scales:
                dependent.prefetch(self._share.k, scales.row(row, plan.scale_pitch), size)

    def fetch(self, stage: Ptr[u8], matrix: int, tile: Reg[u32], pass_: Reg[u32], when: Reg[pred]) -> None:
        share, k, plan, row = self._share, self._share.k, self._share.plan, tile + self._own_row
        column = self._position(pass_ * plan.options.warps + share.warp)
        column = column if self._is_in_words else column // 4 * 4
        source, own = self._scales[matrix], stage + self._to
        if self._block == 1:
            first = source.row(self._own_row, plan.scale_pitch)
            source = (first if self._skew is None else first - self._skew) + (tile * plan.scale_pitch + column)
        else:
            source = (source.row(row // self._block, plan.scale_pitch) if self._block else source) + column
        lacks = share.lacks(row)
        if self._skew is None:
            size = math.gcd(VECTOR_BYTES, plan.scale_pitch, self._width)
            for start in range(0, self._width, size):
                absent = either(lacks, column + start >= plan.scale_pitch if plan.has_tail else None)
                copy(share, own + start, source + start, size, absent, cache="ca", when=when)
            return
        end = self._skew + plan.scale_pitch
        end = end if lacks is None else k.selp(0, end, lacks)
        for start in range(0, self._width, 4):
            left = k.min(end - k.min(column + start, end), 4)
            k.cp_async(own + start, source + start, 4, cache="ca", src_size=left, when=when)

    def read(self, stage: Ptr[u8]) -> Words:
        return load_words(self._share.k, stage + self._from, THREAD_ROWS * self._width)

    def entries(self, words: Words, step: Reg[u32]) -> list[list[Entry]]:
        """Return the scales and zero points by row, and then by group."""
        k, plan, count = self._share.k, self._share.plan, self._width // 4
        found = []
        for row in range(THREAD_ROWS):
            own = words[row * count : (row + 1) * count]
            if not self._is_in_words:
                shift, pairs = self._position(step) % 4 * 8, zip(own, [*own[1:], own[-1]], strict=True)
                own = [k.shf_r(low, high, shift, mode="wrap") for low, high in pairs][: ceil_div(plan.scale_span, 4)]
            numbers = from_words(k, plan.kind.scale.ptx, own, plan.scale_span * 8 // plan.kind.scale.bits, f32)
            if plan.kind.has_zeros:
                found.append(list(map(Entry, numbers[::2], numbers[1::2])))
            else:
                found.append([Entry(number, None) for number in numbers])
        return found
