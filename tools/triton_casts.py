"""The casts in Triton, as its users write them: a masked tile of rows by columns, with its sizes at run time."""

import triton
import triton.language as tl


@triton.jit
def _to_e2m1(v, NATIVE: tl.constexpr):
    low, high = tl.split(tl.reshape(v, (v.shape[0], v.shape[1] // 2, 2)))
    if NATIVE:
        text: tl.constexpr = "{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, $2; cvt.u16.u8 $0, t; }"
        return tl.inline_asm_elementwise(text, "=h,r,r", [high, low], tl.uint16, True, 1).to(tl.uint8)
    return (_e2m1_code(low) | _e2m1_code(high) << 4).to(tl.uint8)


@triton.jit
def _e2m1_code(v):
    """The adder rounds: this is shorter than the comparisons or the masks that libraries use."""
    size = tl.minimum(tl.abs(v), 6.0)
    power = tl.maximum(size, 1.0).to(tl.uint32, bitcast=True) & 0x7F800000
    steps = (size + power.to(tl.float32, bitcast=True) * 4194304.0).to(tl.uint32, bitcast=True)
    return (steps + (power >> 22) + 2) & 7 | v.to(tl.uint32, bitcast=True) >> 28 & 8


@triton.jit
def _from_e2m1(data, NATIVE: tl.constexpr):
    if NATIVE:
        text: tl.constexpr = "{ .reg .b8 t; cvt.u8.u16 t, $1; cvt.rn.f16x2.e2m1x2 $0, t; }"
        both = tl.inline_asm_elementwise(text, "=r,h", [data.to(tl.uint16)], tl.uint32, True, 1)
        halves = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
    else:
        codes = tl.join(data & 15, data >> 4).to(tl.uint16)
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True) * 16384.0
    return tl.reshape(halves, (data.shape[0], 2 * data.shape[1])).to(tl.float32)


@triton.jit
def _tile(pointer, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    r, c = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    return pointer + r[:, None].to(tl.int64) * columns + c[None, :], (r < rows)[:, None] & (c < columns)[None, :]


@triton.jit
def _scale_tile(pointer, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        r = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        atom = (r // 128 * tl.cdiv(columns, 4) + c // 4).to(tl.int64)
        places, inside = pointer + atom * 512 + (r % 32 * 16 + r % 128 // 32 * 4 + c % 4), (r < rows) & (c < columns)
    else:
        places, inside = _tile(pointer, rows, columns, ROWS, COLUMNS)
    return places, inside


@triton.jit
def _load_codes(
    data, rows, pitch, VALUE: tl.constexpr, NATIVE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    PER_BYTE: tl.constexpr = 2 if VALUE == "e2m1" or VALUE == "q4s" else 1
    places, inside = _tile(data, rows, pitch, ROWS, COLUMNS // PER_BYTE)
    codes = tl.load(places, inside, 0)
    if VALUE == "e2m1":
        values = _from_e2m1(codes, NATIVE)
    elif VALUE == "q4s":
        signed = codes.to(tl.int8, bitcast=True)
        values = tl.reshape(tl.join(signed << 4 >> 4, signed >> 4), (ROWS, COLUMNS)).to(tl.float32)
    else:
        values = codes.to(tl.float8e4nv if VALUE == "e4m3" else tl.int8, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _scaled(values, factors, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = tl.reshape(
        values, (factors.shape[0], ROWS // factors.shape[0], factors.shape[1], COLUMNS // factors.shape[1])
    )
    return tl.reshape(blocks * factors[:, None, :, None], (ROWS, COLUMNS))


@triton.jit
def quantize(
    data, scales, tensor_scale, x, x_scales, rows, columns, pitch, x_pitch,
    VALUE: tl.constexpr, RECIPE: tl.constexpr, DOWN: tl.constexpr, GROUP: tl.constexpr, INTERLEAVED: tl.constexpr,
    SOURCE: tl.constexpr, NATIVE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    if SOURCE == "":
        places, inside = _tile(x, rows, columns, ROWS, COLUMNS)
        values = tl.load(places, inside, 0).to(tl.float32)
    else:  # In blocks of 32x32.
        first = x_scales + (tl.program_id(1) * ROWS // 32) * (columns // 32) + tl.program_id(0) * (COLUMNS // 32)
        down, across = tl.arange(0, (ROWS + 31) // 32)[:, None], tl.arange(0, COLUMNS // 32)[None, :]
        exists = (tl.program_id(1) * ROWS + 32 * down < rows) & (tl.program_id(0) * COLUMNS + 32 * across < columns)
        outer = tl.load(first + down * (columns // 32) + across, exists, 0)
        values = _scaled(_load_codes(x, rows, x_pitch, SOURCE, NATIVE, ROWS, COLUMNS), outer, ROWS, COLUMNS)
    blocks = tl.reshape(values, (ROWS // DOWN, DOWN, COLUMNS // GROUP, GROUP))
    largest = tl.max(tl.max(tl.abs(blocks), 3), 1)
    TOP: tl.constexpr = 6.0 if VALUE == "e2m1" else 448.0 if VALUE == "e4m3" else 127.0 if VALUE == "q8s" else 7.0
    if RECIPE == "finite":
        outer = tl.load(tensor_scale)
        scale = tl.maximum(tl.div_rn(tl.div_rn(largest, TOP), outer), 0.015625).to(tl.float8e4nv)
        values = _scaled(values, tl.div_rn(tl.div_rn(1.0, outer), scale.to(tl.float32)), ROWS, COLUMNS)
        scale = scale.to(tl.uint8, bitcast=True)
    elif RECIPE == "floor":
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - (2 if VALUE == "e2m1" else 8), 0)
        factors = (254 - tl.maximum(exponent, 1) << 23).to(tl.float32, bitcast=True)
        values, scale = _scaled(values, factors, ROWS, COLUMNS), exponent.to(tl.uint8)
    elif RECIPE == "divide":
        scale = tl.where(largest == 0, 1.1920928955078125e-07, tl.div_rn(largest, TOP))
        values = tl.reshape(tl.div_rn(blocks, scale[:, None, :, None]), (ROWS, COLUMNS))
    else:
        largest = tl.maximum(largest, 1e-4 if VALUE == "e4m3" else 7.052966104933725e-38)
        if RECIPE == "tilekernels":
            scale, factors = tl.div_rn(largest, TOP), tl.div_rn(TOP, largest)
        else:
            bits = largest.to(tl.int32, bitcast=True) + (
                0x3FFFFF - 0x1000000 if VALUE == "e2m1" else 0x1FFFFF - 0x4000000
            )
            bits &= 0x7F800000
            scale, factors = bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)
        values = _scaled(values, factors, ROWS, COLUMNS)
    places, inside = _scale_tile(
        scales, tl.cdiv(rows, DOWN), tl.cdiv(columns, GROUP), ROWS // DOWN, COLUMNS // GROUP, INTERLEAVED
    )
    tl.store(places, scale, inside)
    if VALUE == "e2m1":
        codes = _to_e2m1(values, NATIVE)
    elif VALUE == "e4m3":
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        whole = (tl.clamp(values, -TOP, TOP) + 12582912.0).to(tl.int32, bitcast=True)
        if VALUE == "q4s":
            low, high = tl.split(tl.reshape(whole, (ROWS, COLUMNS // 2, 2)))
            whole = low & 15 | high << 4
        codes = whole.to(tl.uint8)
    places, inside = _tile(data, rows, pitch, ROWS, codes.shape[1])
    tl.store(places, codes, inside)


@triton.jit
def dequantize(
    out, data, scales, tensor_scale, rows, columns, pitch,
    VALUE: tl.constexpr, RECIPE: tl.constexpr, DOWN: tl.constexpr, GROUP: tl.constexpr, INTERLEAVED: tl.constexpr,
    NATIVE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    places, inside = _scale_tile(
        scales, tl.cdiv(rows, DOWN), tl.cdiv(columns, GROUP), ROWS // DOWN, COLUMNS // GROUP, INTERLEAVED
    )
    factors = tl.load(places, inside, 0)
    if RECIPE == "finite":
        factors = tl.load(tensor_scale) * factors.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    elif RECIPE == "floor":
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    values = _scaled(_load_codes(data, rows, pitch, VALUE, NATIVE, ROWS, COLUMNS), factors, ROWS, COLUMNS)
    places, inside = _tile(out, rows, columns, ROWS, COLUMNS)
    tl.store(places, values, inside)
