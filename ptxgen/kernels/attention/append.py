"""Writing new keys and values into the slots of a paged cache, quantised as the cache is."""

import functools
from typing import Any

from ptxgen.builder.bounds import Bounds
from ptxgen.builder.builder import Builder
from ptxgen.builder.pointers import Ptr
from ptxgen.builder.values import Reg
from ptxgen.errors import InputError
from ptxgen.formats.schemes import get_scheme
from ptxgen.ir.program import Argument
from ptxgen.isa.types import TYPES, f32, u8, u32, u64
from ptxgen.kernels import dependent
from ptxgen.kernels.attention import arguments
from ptxgen.kernels.attention.arguments import CACHE_PARAMS, AttentionKernel, Given
from ptxgen.kernels.attention.cache import Plane
from ptxgen.kernels.attention.options import SCALE_GROUP, Options
from ptxgen.kernels.attention.softmax import tensor_scale
from ptxgen.kernels.cast.codes import from_words, to_words
from ptxgen.kernels.cast.recipes import recipe_of
from ptxgen.tiles.words import Words, load_words, store_words

THREADS = 128
"""Each takes 16 elements of a key and of a value."""


def _store(k: Builder, place: Ptr[u8], words: Words, align: int) -> None:
    size = min(align, 4 * len(words))
    for at in range(0, 4 * len(words), size):
        store_words(k, place + at, [words[at // 4] >> (at % 4 * 8), *words[at // 4 + 1 :]], size)


def _quantized(k: Builder, options: Options, words: Words, scale: Reg[f32]) -> tuple[Words, Reg[Any] | None]:
    """The codes of 16 elements and their block scale, as `ops.quantize` makes them for that tensor scale."""
    values, block = from_words(k, TYPES[options.dtype], words, SCALE_GROUP, f32), None
    if options.cache == "nvfp4":
        recipe = recipe_of(k, get_scheme("nvfp4"), f32, paired=False, calibrated=True)
        block, factors = recipe.scale(functools.reduce(functools.partial(k.max, nan=True), map(abs, values)), [scale])
        values = recipe.apply(values, factors)
    else:
        values = [value / scale for value in values]
    return to_words(k, TYPES[options.stored], values), block


def _append(k: Builder, options: Options, given: Given) -> None:
    """Write each token's key and value into its slot of a paged cache; a slot out of range is skipped."""
    dependent.wait_for_inputs(k)
    token, runs = k.ctaid.x, options.head // SCALE_GROUP
    number, slot = k.ctaid.y * THREADS + k.tid.x, k.ld(given["slots"] + token)
    head, run, page = number // runs, number % runs, slot // options.page_size
    pages = k.cvt(u64, given["pages"]) if slot.type is u64 else given["pages"]
    k.ret(when=(head >= options.kv_heads) | (page >= pages))
    within, page = (k.cvt(u32, x) if x.type is u64 else x for x in (slot % options.page_size, page))
    loaded = []
    for name in "kv":
        start = given[name] + k.mul_wide(token, given[f"{name}_token_stride"])
        start = start + k.mul_wide(head, given[f"{name}_head_stride"]) + run * SCALE_GROUP
        loaded.append(load_words(k, start, 2 * SCALE_GROUP, nc=False))
    for name, words in zip("kv", loaded, strict=True):
        if options.is_quantized:
            words, block = _quantized(k, options, words, tensor_scale(k, given[f"{name}_scale"]))
            if block is not None:
                k.st(Plane.of(k, given, f"{name}_blocks", head, None).row(within, page) + run, block.view(u8))
        row = Plane.of(k, given, f"{name}_cache", head, None).row(within, page)
        _store(k, row + run * (4 * len(words)), words, options.align)


def _declare(options: Options) -> tuple[list[Argument], Bounds]:
    if not options.page_size:
        raise InputError("paged_append writes into pages; give a page_size from 1 up.")
    strides = [Argument(f"{name}_{axis}_stride", "u32") for name in "kv" for axis in ("token", "head")]
    given = arguments.pointers(k=options.dtype, v=options.dtype, slots=options.slot_type)
    given += [Argument("tokens", "u32"), *strides, *arguments.cache_arguments(options)]
    return given, Bounds(block=THREADS, grid=("tokens", f"cdiv(kv_heads * head, {SCALE_GROUP * THREADS})"))


paged_append = AttentionKernel("paged_append", _append, [*CACHE_PARAMS, "slot_type"], _declare, page_size=16)
