"""Ordinary Triton kernels. The first argument of each is its result."""

import triton
import triton.language as tl


@triton.jit
def masked_add(out, x, y, n, block: tl.constexpr):
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def scale_in_place(x, block: tl.constexpr):
    """A block smaller than the threads, so that several warps load each value."""
    i = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(x + i, tl.load(x + i) * 3)


@triton.jit
def column_sums(out, x, rows, columns: tl.constexpr):
    i, j = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, columns)
    tl.atomic_add(out + j, tl.sum(tl.load(x + i[:, None] * columns + j, i[:, None] < rows, 0), axis=0))


@triton.jit
def argmax(out, x, n: tl.constexpr):
    tl.store(out + tl.program_id(0), tl.argmax(tl.load(x + tl.program_id(0) * n + tl.arange(0, n)), 0))


@triton.jit
def layer_norm(out, x, n, block: tl.constexpr):
    j = tl.arange(0, block)
    values = tl.load(x + tl.program_id(0) * n + j, j < n, 0).to(tl.float32)
    centred = tl.where(j < n, values - tl.sum(values) / n, 0)
    tl.store(out + tl.program_id(0) * n + j, centred * tl.rsqrt(tl.sum(centred * centred) / n), j < n)


@triton.jit
def softmax(out, x, n, block: tl.constexpr):
    j = tl.arange(0, block)
    values = tl.load(x + tl.program_id(0) * n + j, j < n, -float("inf"))
    tl.store(out + tl.program_id(0) * n + j, tl.softmax(values), j < n)


@triton.jit
def scan(out, x, rows: tl.constexpr, columns: tl.constexpr):
    at = tl.arange(0, rows)[:, None] * columns + tl.arange(0, columns)
    tl.store(out + at, tl.cumsum(tl.cumsum(tl.load(x + at), 0), 1, reverse=True))


@triton.jit
def sort(out, x, n: tl.constexpr):
    tl.store(out + tl.arange(0, n), tl.sort(tl.load(x + tl.arange(0, n))))


@triton.jit
def histogram(out, x, n: tl.constexpr, bins: tl.constexpr):
    tl.store(out + tl.arange(0, bins), tl.histogram(tl.load(x + tl.arange(0, n)), bins))


@triton.jit
def divide(out, a, b, n: tl.constexpr):
    i = tl.arange(0, n)
    x, y = tl.load(a + i), tl.load(b + i)
    tl.store(out + i, x // y * 1000 + x % y + x // 7)


@triton.jit
def transpose(out, x, n: tl.constexpr):
    at = tl.arange(0, n)[:, None] * n + tl.arange(0, n)
    tl.store(out + at, tl.trans(tl.load(x + at)))


@triton.jit
def locked_add(out, lock, x, n: tl.constexpr):
    i = tl.arange(0, n)
    values = tl.load(x + tl.program_id(0) * n + i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + i, tl.load(out + i) + values)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def attention(out, q, k, v, length, head: tl.constexpr):
    rows, d = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, head)
    query = tl.load(q + rows[:, None] * head + d, rows[:, None] < length, 0)
    top, total, mixed = tl.full([64], -1e30, tl.float32), tl.zeros([64], tl.float32), tl.zeros([64, head], tl.float32)
    for start in range(0, tl.program_id(0) * 64 + 64, 32):
        keys = start + tl.arange(0, 32)
        at, exists = keys[:, None] * head + d, keys[:, None] < length
        scores = tl.where(rows[:, None] >= keys, tl.dot(query, tl.trans(tl.load(k + at, exists, 0))), -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        mixed = tl.dot(weights.to(query.dtype), tl.load(v + at, exists, 0), mixed * shrink[:, None])
        top, total = higher, total * shrink + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * head + d, mixed / total[:, None], rows[:, None] < length)


@triton.jit
def matmul(out, a, b, depth, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, along_k: tl.constexpr):
    """`along_k` has a bit for each operand whose K is contiguous."""
    i, j, step = tl.arange(0, m)[:, None], tl.arange(0, n)[None, :], tl.arange(0, k)
    total = tl.zeros((m, n), out.dtype.element_ty)
    for start in range(0, depth, k):
        x = tl.load(a + (i * depth + start + step if along_k & 1 else i + (start + step) * m))
        y = tl.load(b + (j * depth + start + step[:, None] if along_k & 2 else j + (start + step[:, None]) * n))
        total = tl.dot(x, y, total, out_dtype=out.dtype.element_ty)
    tl.store(out + i * n + j, total)


@triton.jit
def scaled_matmul(out, a, a_scales, b, b_scales, a_type: tl.constexpr, b_type: tl.constexpr, group: tl.constexpr):
    i, groups = tl.arange(0, 128)[:, None], tl.arange(0, 128 // group)
    a_bytes: tl.constexpr = 64 if a_type == "e2m1" else 128
    b_bytes: tl.constexpr = 64 if b_type == "e2m1" else 128
    x, y = tl.load(a + i * a_bytes + tl.arange(0, a_bytes)), tl.load(b + i * b_bytes + tl.arange(0, b_bytes))
    at = i * (128 // group) + groups
    total = tl.dot_scaled(x, tl.load(a_scales + at), a_type, tl.trans(y), tl.load(b_scales + at), b_type)
    tl.store(out + i * 128 + tl.arange(0, 128), total)


@triton.jit
def descriptor_matmul(out, a, b, m, n, depth, k: tl.constexpr, specialise: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, depth], [depth, 1], [128, k])
    right = tl.make_tensor_descriptor(b, [depth, n], [n, 1], [k, 64])
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [128, 64])
    row, column, total = tl.program_id(0) * 128, tl.program_id(1) * 64, tl.zeros((128, 64), tl.float32)
    for start in tl.range(0, depth, k, warp_specialize=specialise):
        total = tl.dot(left.load([row, start]), right.load([start, column]), total)
    result.store([row, column], total.to(out.dtype.element_ty))


@triton.jit
def descriptor_sum(out, x, rows, columns):
    source = tl.make_tensor_descriptor(
        x, [tl.num_programs(0), rows, columns], [rows * columns, columns, 1], [1, 16, 32]
    )
    result = tl.make_tensor_descriptor(out, [rows, columns], [columns, 1], [16, 32])
    result.atomic_add([0, 0], source.load([tl.program_id(0), 0, 0]).reshape(16, 32))
