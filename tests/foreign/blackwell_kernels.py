"""Kernels for Triton and Gluon that use tensor memory."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, clc, mbarrier, tma


@triton.jit
def product(out, a, b, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, flipped: tl.constexpr):
    """If `flipped`, A is stored [k, m] and B [k, n]; else both have K last."""
    rows, columns, inner = tl.arange(0, m)[:, None], tl.arange(0, n)[None, :], tl.arange(0, k)
    left = tl.load(a + (inner[None, :] * m + rows if flipped else rows * k + inner[None, :]))
    right = tl.load(b + (inner[:, None] * n + columns if flipped else columns * k + inner[:, None]))
    tl.store(out + rows * n + columns, tl.dot(left, right, out_dtype=out.dtype.element_ty))


@triton.jit
def persistent(out, a, b, tiles, depth, specialise: tl.constexpr):
    """Tiles of 128 x 128 down a product of 128 columns."""
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True, warp_specialize=specialise):
        total = tl.zeros((128, 128), tl.float32)
        for k in range(0, depth, 64):
            total = tl.dot(a.load([128 * tile, k]), b.load([0, k]).T, total)
        out.store([128 * tile, 0], total)


@triton.jit
def _unblocked(scales, rows: tl.constexpr, count: tl.constexpr):
    return scales.reshape(rows // 128, count // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(rows, count)


@triton.jit
def scaled(out, a, b, a_scales, b_scales, steps, a_type: tl.constexpr, b_type: tl.constexpr, count: tl.constexpr):
    """The scales come in blocks of 128 x 4, `count` to a row and step, so that `tcgen05.cp` can move them."""
    n: tl.constexpr = b.block_shape[0]
    total = tl.zeros((128, n), tl.float32)
    for step in range(steps):
        left, right = a.load([0, step * a.block_shape[1]]), b.load([0, step * b.block_shape[1]])
        of_a = _unblocked(a_scales.load([0, 0, step * (count // 4), 0, 0]), 128, count)
        of_b = _unblocked(b_scales.load([0, 0, step * (count // 4), 0, 0]), n, count)
        total = tl.dot_scaled(left, of_a, a_type, right.T, of_b, b_type, total)
    out.store([0, 0], total)


@gluon.jit
def _offsets(rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    down, across = gl.arange(0, rows, gl.SliceLayout(1, layout)), gl.arange(0, columns, gl.SliceLayout(0, layout))
    return down[:, None] * columns + across[None, :]


@gluon.jit
def round_trip(out, x, stored_as: gl.constexpr, loaded_as: gl.constexpr, stride: gl.constexpr):
    tile = blackwell.allocate_tensor_memory(x.dtype.element_ty, [128, 32], TensorMemoryLayout((128, 32), stride))
    tile.store(gl.load(x + _offsets(128, 32, tile.get_reg_layout(instr_variant=stored_as))))
    layout: gl.constexpr = tile.get_reg_layout(instr_variant=loaded_as)
    gl.store(out + _offsets(128, 32, layout), tile.load(layout))


@gluon.jit
def row_maxima(out, x):
    tile = blackwell.allocate_tensor_memory(gl.float32, [128, 32], TensorMemoryLayout((128, 32), 1))
    tile.store(gl.load(x + _offsets(128, 32, tile.get_reg_layout())))
    _, maxima = tile.load_max(abs=True)
    gl.store(out + gl.arange(0, 128, maxima.type.layout), maxima)


@gluon.jit
def copy_in(out, x):
    tile = blackwell.allocate_tensor_memory(gl.float32, x.block_shape, TensorMemoryLayout(x.block_shape, 1))
    staged, done = gl.allocate_shared_memory(x.dtype, x.block_shape, x.layout), mbarrier.allocate_mbarrier()
    mbarrier.init(done, count=1)
    mbarrier.expect(done, x.nbytes_per_cta)
    tma.async_load(x, [0, 0], done, staged)
    mbarrier.wait(done, 0)
    blackwell.tcgen05_copy(staged, tile)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 1, deps=[staged])
    gl.store(out + _offsets(x.block_shape[0], x.block_shape[1], tile.get_reg_layout()), tile.load())


@gluon.jit
def _loads(a, b, a_stages, b_stages, full, empty, tiles, steps):
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        for step in range(steps):
            stage, k = turn % 2, step * a.block_shape[1]
            mbarrier.wait(empty.index(stage), (turn // 2 + 1) % 2)
            mbarrier.expect(full.index(stage), a.nbytes_per_cta + b.nbytes_per_cta)
            tma.async_load(a, [tile * a.block_shape[0], k], full.index(stage), a_stages.index(stage))
            tma.async_load(b, [k, 0], full.index(stage), b_stages.index(stage), multicast=gl.num_ctas() > 2)
            turn += 1


@gluon.jit
def _multiplies(a_stages, b_stages, full, empty, sums, summed, stored, tiles, steps):
    turn, count = 0, 0
    for _ in range(gl.program_id(0), tiles, gl.num_programs(0)):
        mbarrier.wait(stored.index(count % 2), (count // 2 + 1) % 2)
        for step in range(steps):
            stage = turn % 2
            mbarrier.wait(full.index(stage), turn // 2 % 2)
            blackwell.tcgen05_mma(
                a_stages.index(stage),
                b_stages.index(stage),
                sums.index(count % 2),
                use_acc=step > 0,
                multicast=gl.num_ctas() > 2,
                mbarriers=[empty.index(stage)],
            )
            turn += 1
        blackwell.tcgen05_commit(summed.index(count % 2))
        count += 1  # noqa: SIM113


@gluon.jit
def _stores(out, sums, summed, stored, tiles):
    staged, count = gl.allocate_shared_memory(out.dtype, out.block_shape, out.layout), 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        mbarrier.wait(summed.index(count % 2), count // 2 % 2)
        staged.store(sums.index(count % 2).load())
        mbarrier.arrive(stored.index(count % 2))
        blackwell.fence_async_shared()
        tma.async_store(out, [tile * out.block_shape[0], 0], staged)
        tma.store_wait(0)
        count += 1  # noqa: SIM113


@gluon.jit
def specialised(out, a, b, tiles, steps):
    """A warp loads, another multiplies and four store, with two stages and two accumulators; B is stored [k, n]."""
    pairs: gl.constexpr = gl.num_ctas() > 1
    rows: gl.constexpr = out.block_shape[0] // gl.num_ctas()
    layout: gl.constexpr = TensorMemoryLayout((rows, out.block_shape[1]), 1, out.layout.cga_layout, pairs)
    sums = blackwell.allocate_tensor_memory(gl.float32, [2, out.block_shape[0], out.block_shape[1]], layout)
    a_stages = gl.allocate_shared_memory(a.dtype, [2, a.block_shape[0], a.block_shape[1]], a.layout)
    b_stages = gl.allocate_shared_memory(b.dtype, [2, b.block_shape[0], b.block_shape[1]], b.layout)
    full, stored = mbarrier.allocate_mbarrier(2, pairs), mbarrier.allocate_mbarrier(2, pairs)
    empty, summed = mbarrier.allocate_mbarrier(2), mbarrier.allocate_mbarrier(2)
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=2 if gl.num_ctas() > 2 else 1)
        mbarrier.init(summed.index(i), count=1)
        mbarrier.init(stored.index(i), count=1)
    gl.warp_specialize(
        [
            (_stores, (out, sums, summed, stored, tiles)),
            (_multiplies, (a_stages, b_stages, full, empty, sums, summed, stored, tiles, steps)),
            (_loads, (a, b, a_stages, b_stages, full, empty, tiles, steps)),
        ],
        [1, 1],
        [24, 24],
    )


@gluon.jit
def _staged(tensor, full, multicast: gl.constexpr):
    staged = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)
    tma.async_load(tensor, [0] * len(tensor.block_shape), full, staged, multicast=multicast)
    return staged


@gluon.jit
def _copied_scales(staged, split: gl.constexpr):
    scales = blackwell.allocate_tensor_memory(staged.dtype, [256, 16], blackwell.TensorMemoryScalesLayout(split))
    blackwell.tcgen05_copy(staged.reshape((2, 4, 32, 4, 4)).permute((0, 3, 2, 1, 4)).reshape((256, 16)), scales)
    return scales


@gluon.jit
def scaled_pair(out, a, b, a_scales, b_scales):
    """NVFP4 of 256 x 256 x 256 on a pair. Each block has its own rows' scales of A, and all those of B."""
    full, done = mbarrier.allocate_mbarrier(two_ctas=True), mbarrier.allocate_mbarrier()
    mbarrier.init(full, count=1)
    mbarrier.init(done, count=1)
    mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta + a_scales.nbytes_per_cta + b_scales.nbytes_per_cta)
    left, right = _staged(a, full, False), _staged(b, full, False)
    of_a, of_b = _staged(a_scales, full, False), _staged(b_scales, full, True)
    total = blackwell.allocate_tensor_memory(gl.float32, [256, 256], TensorMemoryLayout((128, 256), 1, ((1, 0),), True))
    mbarrier.wait(full, 0)
    in_a, in_b = _copied_scales(of_a, ((1, 0),)), _copied_scales(of_b, ((0, 0),))
    blackwell.tcgen05_mma_scaled(left, right.permute((1, 0)), total, in_a, in_b, "e2m1", "e2m1", use_acc=False)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    gl.store(out + _offsets(256, 256, total.get_reg_layout()), total.load())


@gluon.jit
def take_over(out):
    """Each cluster writes its own number for every cluster whose work it does."""
    every: gl.constexpr = [[0]] * (gl.num_ctas() // 2)
    response = gl.allocate_shared_memory(gl.int64, [2], gl.SwizzledSharedLayout(1, 1, 1, [0], every))
    answered, work, phase, more = mbarrier.allocate_mbarrier(), gl.program_id(0), 0, True
    mbarrier.init(answered, count=1)
    while more:
        mbarrier.expect(answered, 16)
        clc.try_cancel(response, answered)
        gl.store(out + work, gl.program_id(0))
        mbarrier.wait(answered, phase)
        answer = clc.load_result(response)
        more, work, phase = answer.is_canceled(), answer.program_id(0), phase ^ 1
