"""CuTe's algebra of layouts.

A tiler is a layout, an extent, None for a mode that stays whole, or a tuple of tilers, one for each of the first modes.
Where a law cannot hold for the given layouts, that is an error and never a wrong layout.
"""

import itertools
from collections.abc import Callable
from typing import Any, overload

from ptxgen.errors import InputError
from ptxgen.layout.layout import Layout
from ptxgen.layout.nested import Index, ceil_div, equals, flatten, is_static, product, unflatten
from ptxgen.layout.swizzle import Swizzle, SwizzledLayout
from ptxgen.signatures import checked

Tiler = Any
_Leaves = list[tuple[Index, Index]]


def _by_mode(operation: Callable[[Layout, Tiler], Layout], layout: Layout, tiler: Tiler) -> Layout:
    """Apply an operation that takes two layouts to a layout and any tiler, mode by mode."""
    if tiler is None:
        return layout
    if isinstance(tiler, list):
        raise InputError(f"A tiler for several modes is a tuple, not the list {tiler}.")
    if not isinstance(tiler, tuple):
        return operation(layout, tiler if isinstance(tiler, Layout) else Layout(tiler))
    if len(tiler) > layout.rank:
        raise InputError(f"{layout} has {layout.rank} modes, too few for a tiler of {len(tiler)}.")
    changed = (_by_mode(operation, mode, part) for mode, part in zip(layout.modes, tiler, strict=False))
    return Layout.of(*changed, *layout.modes[len(tiler) :])


@checked(InputError)
def coalesce(layout: Layout, profile: int | tuple[Tiler, ...] | None = 1) -> Layout:
    """Return the layout with the fewest leaves that maps each single index to the same offset.

    With a tuple as `profile`, each of that many first modes is coalesced on its own.
    """
    if isinstance(profile, tuple):
        return _by_mode(lambda mode, _: coalesce(mode), layout, profile)
    leaves: _Leaves = []
    for extent, stride in layout.leaves:
        if equals(extent, 1):
            continue
        if leaves and all(map(is_static, leaves[-1])) and equals(stride, product(leaves[-1])):
            leaves[-1] = leaves[-1][0] * extent, leaves[-1][1]
        else:
            leaves.append((extent, stride))
    return Layout.of_leaves(leaves)


@overload
def composition(outer: Layout, inner: Tiler) -> Layout: ...
@overload
def composition(outer: Swizzle | SwizzledLayout, inner: Tiler) -> SwizzledLayout: ...
@checked(InputError)
def composition(outer: Layout | Swizzle | SwizzledLayout, inner: Tiler) -> Layout | SwizzledLayout:
    """Return the layout that maps `i` to `outer(inner(i))`. It has the shape of `inner`."""
    if isinstance(outer, Swizzle):
        return SwizzledLayout(outer, inner)
    if isinstance(outer, SwizzledLayout):
        return SwizzledLayout(outer.swizzle, composition(outer.layout, inner))
    return _by_mode(_compose, outer, inner)


def _compose(outer: Layout, inner: Layout) -> Layout:
    *bounded, (_, last_stride) = coalesce(outer).leaves
    if outer.leaves and all(equals(extent, 1) for extent, _ in outer.leaves):
        last_stride = outer.leaves[-1][1]
    reach = [0] * len(bounded)
    """The highest digit that `inner` can come to in each leaf of `outer`."""

    def refuse(reason: str) -> InputError:
        return InputError(f"No layout is the composition of {outer} with {inner}: {reason}.")

    def through(extent: Index, stride: Index) -> Layout:
        if equals(extent, 1) or equals(stride, 0):
            return Layout(extent, 0)
        leaves: _Leaves = []
        for position, (size, step) in enumerate(bounded):
            if not is_static(size) or not is_static(stride) or stride < 0:
                raise refuse("only the last extent of a mode may be a register; compose mode by mode, with a tuple")
            if stride % size == 0:
                stride //= size
                continue
            if is_static(extent) and (extent - 1) * stride < size:
                reach[position] += (extent - 1) * stride
                return Layout.of_leaves([*leaves, (extent, stride * step)])
            if size % stride or (is_static(extent) and extent % (size // stride)):
                raise refuse(f"{extent} steps of {stride} do not divide the extent {size}, nor it them")
            leaves.append((size // stride, stride * step))
            reach[position] += size - stride
            extent, stride = ceil_div(extent, size // stride), 1
        return Layout.of_leaves([*leaves, (extent, stride * last_stride)])

    parts = [through(*leaf) for leaf in inner.leaves]
    if any(digit and digit >= size for digit, (size, _) in zip(reach, bounded, strict=True)):
        raise refuse("the second's modes overlap, and their sum carries from one extent of the first into the next")
    shapes, strides = (part.shape for part in parts), (part.stride for part in parts)
    return Layout(unflatten(shapes, inner.shape), unflatten(strides, inner.shape))


def _by_stride(layout: Layout, what: str) -> list[tuple[int, int, int]]:
    """Return the stride, extent and weight in an index of each leaf that changes the offset, sorted by stride."""
    if not all(is_static(value) and value >= 0 for leaf in layout.leaves for value in leaf):
        raise InputError(f"The {what} of {layout} needs extents and strides that are constants, from 0 up.")
    weights = flatten(Layout(layout.shape).stride)
    leaves = zip(layout.leaves, weights, strict=True)
    return sorted((stride, extent, weight) for (extent, stride), weight in leaves if extent > 1 and stride)


@checked(InputError)
def complement(layout: Layout, size: Index = 1) -> Layout:
    """Return the layout of ascending offsets at which copies of `layout` fill its gaps and cover at least `size`."""
    leaves: _Leaves = []
    span = 1
    for stride, extent, _ in _by_stride(layout, "complement"):
        if stride % span:
            raise InputError(f"{layout} has no complement: its stride {stride} is no multiple of the {span} below it.")
        leaves.append((stride // span, span))
        span = stride * extent
    return coalesce(Layout.of_leaves([*leaves, (ceil_div(size, span), span)]))


@checked(InputError)
def right_inverse(layout: Layout) -> Layout:
    """Return the largest layout with `layout(result(i)) == i`."""
    leaves, span = [], 1
    for stride, extent, weight in _by_stride(layout, "inverse"):
        if stride == span:
            leaves.append((extent, weight))
            span *= extent
    return coalesce(Layout.of_leaves(leaves))


@checked(InputError)
def left_inverse(layout: Layout) -> Layout:
    """Return a layout with `result(layout(i)) == i`."""
    moving = _by_stride(layout, "inverse")
    strides = [1, *(stride for stride, _, _ in moving)]
    apart = all(
        above % stride == 0 and above >= stride * extent
        for (stride, extent, _), above in zip(moving, strides[2:], strict=False)
    )
    if not apart or product(tuple(extent for _, extent, _ in moving)) != layout.size:
        raise InputError(f"{layout} has no left inverse: it repeats offsets, or its strides do not divide each other.")
    extents = [above // below for below, above in itertools.pairwise(strides)]
    extents += [extent for _, extent, _ in moving[-1:]]
    return coalesce(Layout.of_leaves(list(zip(extents, [0, *(weight for *_, weight in moving)], strict=False))))


@checked(InputError)
def logical_divide(layout: Layout, tiler: Tiler) -> Layout:
    """Return the layout cut into tiles: each divided mode becomes (position in the tile, index of the tile).

    The last tile may reach past the end.
    """
    return _by_mode(lambda mode, tile: _compose(mode, Layout.of(tile, complement(tile, mode.size))), layout, tiler)


@checked(InputError)
def logical_product(layout: Layout, tiler: Tiler) -> Layout:
    """Return the layout repeated as the tiler says: each mode becomes (position in the block, index of the copy)."""

    def multiply(block: Layout, copies: Layout) -> Layout:
        gaps = complement(block, block.size * copies.cosize)
        return Layout.of(block, _compose(gaps, copies))

    return _by_mode(multiply, layout, tiler)


def _zipped(split: Layout, tiler: Tiler) -> Layout:
    if not isinstance(tiler, tuple):
        return Layout.of(Layout(1, 0), split) if tiler is None else split
    pairs = [_zipped(mode, part) for mode, part in zip(split.modes, tiler, strict=False)]
    firsts, seconds = ([pair[side] for pair in pairs] for side in (0, 1))
    return Layout.of(Layout.of(*firsts), Layout.of(*seconds, *split.modes[len(tiler) :]))


@checked(InputError)
def zipped_divide(layout: Layout, tiler: Tiler) -> Layout:
    """Return `logical_divide` regrouped into two modes: (position in the tile, index of the tile)."""
    return _zipped(logical_divide(layout, tiler), tiler)


@checked(InputError)
def zipped_product(layout: Layout, tiler: Tiler) -> Layout:
    """Return `logical_product` regrouped into two modes: (position in the block, index of the copy)."""
    return _zipped(logical_product(layout, tiler), tiler)


def _product_by_mode(block: Layout, copies: Layout, order: int) -> Layout:
    if block.rank != copies.rank:
        raise InputError(f"{block} and {copies} must have as many modes as each other.")
    pairs = zip(block.modes, logical_product(block, Layout.of(*copies.modes))[1].modes, strict=True)
    return Layout.of(*(Layout.of(*pair[::order]) for pair in pairs))


@checked(InputError)
def blocked_product(block: Layout, copies: Layout) -> Layout:
    """Return `block` repeated as `copies` says, with whole blocks one after another along each mode."""
    return _product_by_mode(block, copies, 1)


@checked(InputError)
def raked_product(block: Layout, copies: Layout) -> Layout:
    """Return `block` repeated as `copies` says, with the copies' elements interleaved along each mode."""
    return _product_by_mode(block, copies, -1)
