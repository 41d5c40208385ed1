"""What a Triton program does with one tile of fp32 values: measure it, cast it and store it.

Magnitudes are compared as integers. That orders them as floats, and puts NaN above infinity, where
`tl.max` on floats would drop it.

A tile's `place` is its first row and column, the matrix's shape, and the mask of what lies inside.

`len` fails in Triton 3.6 on a tuple that holds None, so the kernels call `__len__`.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from fp8fn.kernels import layouts

Value: TypeAlias = tl.tensor  # Triton resolves a kernel's annotations, and refuses Any

_MAGNITUDE = tl.constexpr(0x7FFFFFFF)
_INFINITY = tl.constexpr(0x7F800000)  # also the mask of the exponent
_NAN = tl.constexpr(0x7FC00000)

_GRID, _EXPONENTS, _ROWS, _RUNS, _TILES, _ = map(tl.constexpr, range(len(layouts.ALL)))


class Span(NamedTuple):
    """A block, and its amaxes in memory as int32. Without those, each block lies in one tile."""

    amax: Any
    ROWS: tl.constexpr
    COLS: tl.constexpr


class Output(NamedTuple):
    """One orientation of a result. With REPEATS, it has the bytes and scales of the one before.

    If the matrix is part of a larger result, `within` is its first row and column there, and that
    result's shape.
    """

    span: Span
    data: Any
    scale: Any
    within: Any
    LAYOUT: tl.constexpr
    COLUMN_MAJOR: tl.constexpr
    REPEATS: tl.constexpr


class Encoding(NamedTuple):
    """With NATIVE, the GPU's conversion from fp32 rounds and saturates as `reference.encode`."""

    DTYPE: tl.constexpr
    MAX: tl.constexpr
    MAX_BITS: tl.constexpr
    MIN_NORMAL: tl.constexpr
    ROUNDER: tl.constexpr
    POWER_OF_TWO: tl.constexpr
    NATIVE: tl.constexpr


class Sink(NamedTuple):
    """The one or two casts of one matrix, and the state of delayed scaling if there is one.

    With OBSERVES, a cast under a warm state writes the amax that it sees.
    """

    sides: tuple[Output, ...]
    bins: Any
    format: Encoding
    OBSERVES: tl.constexpr


@triton.jit
def widen(x: Value) -> Value:
    """`x` in fp32. The interpreter's own conversion is wrong for subnormal bf16."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def load_scales(at: Value, mask: Value) -> Value:
    """fp32 scales, from a grid of them or of e8m0 bytes."""
    scale = tl.load(at, mask=mask, other=0)
    if scale.dtype == tl.uint8:
        bits = scale.to(tl.int32) << 23
        scale = tl.where(bits == _INFINITY, _NAN, bits).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def highest_bin(bins: Value) -> Value:
    index = tl.arange(0, 256)
    return tl.max(tl.where(tl.load(bins + index) != 0, index, 0))


@triton.jit
def _blocks_along(start: Value, size: Value, BLOCK: tl.constexpr, TILE: tl.constexpr) -> Value:
    """Along one dim: the blocks that a tile touches, whether it starts them, and their total."""
    if BLOCK == -1:
        index, first, count = tl.zeros((1,), start.dtype), start == 0, 1
    elif BLOCK > TILE:
        index, first = start // BLOCK + tl.zeros((1,), start.dtype), start % BLOCK == 0
        count = tl.cdiv(size, BLOCK)
    else:
        index, first = start // BLOCK + tl.arange(0, TILE // BLOCK), start >= 0
        count = tl.cdiv(size, BLOCK)
    return index, first, count


@triton.jit
def grid_of(span: Value, place: Value, ROWS: tl.constexpr, COLS: tl.constexpr) -> Value:
    """For the tile's blocks: offsets in a row-major and a column-major grid, and two masks."""
    top, left, rows, cols, _ = place
    i, first_i, down = _blocks_along(top, rows, span.ROWS, ROWS)
    j, first_j, across = _blocks_along(left, cols, span.COLS, COLS)
    i, j = i[:, None], j[None, :]
    exists = (i < down) & (j < across)
    return i * across + j, j * down + i, exists, exists & first_i & first_j


@triton.jit
def _split(tile: Value, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> Value:
    return tl.reshape(tile, (DOWN, tile.shape[0] // DOWN, ACROSS, tile.shape[1] // ACROSS))


@triton.jit
def spread_over(grid: Value, ROWS: tl.constexpr, COLS: tl.constexpr) -> Value:
    """`grid`, with each entry repeated so that the whole is ROWS by COLS."""
    DOWN: tl.constexpr = grid.shape[0]
    ACROSS: tl.constexpr = grid.shape[1]
    if (DOWN == 1 or DOWN == ROWS) and (ACROSS == 1 or ACROSS == COLS):
        spread = tl.broadcast_to(grid, (ROWS, COLS))
    else:
        wide = tl.broadcast_to(grid[:, None, :, None], (DOWN, ROWS // DOWN, ACROSS, COLS // ACROSS))
        spread = tl.reshape(wide, (ROWS, COLS))
    return spread


@triton.jit
def block_amax(tile: Value, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> Value:
    """The bits of the largest magnitude in each of the tile's DOWN by ACROSS blocks."""
    magnitude = tile.to(tl.int32, bitcast=True) & _MAGNITUDE
    if DOWN == 1 and ACROSS == 1:
        largest = tl.max(magnitude) + tl.zeros((1, 1), tl.int32)
    elif tile.shape[0] == DOWN and ACROSS == 1:
        largest = tl.max(magnitude, 1, keep_dims=True)
    elif DOWN == 1 and tile.shape[1] == ACROSS:
        largest = tl.max(magnitude, 0, keep_dims=True)
    else:
        largest = tl.max(tl.max(_split(magnitude, DOWN, ACROSS), 3), 1)
    return largest


@triton.jit
def raise_amax(tile: Value, span: Value, place: Value) -> None:
    """Raise the amaxes in memory to this tile's."""
    at, _, exists, _ = grid_of(span, place, tile.shape[0], tile.shape[1])
    largest = block_amax(tile, at.shape[0], at.shape[1])
    tl.atomic_max(span.amax + at, largest, mask=exists, sem="relaxed")


@triton.jit
def choose(amax: Value, fmt: Value) -> Value:
    """`scales.choose`, from the bits of an amax to the scale's bits and the multiplier."""
    if fmt.POWER_OF_TWO:  # the division and the rounding up, on the bits
        scale = tl.minimum(amax, _INFINITY) + (0x3FFFFFFF - fmt.MAX_BITS)
        scale = tl.maximum(scale, 0x00800000) & _INFINITY
        multiplier = (0x7F000000 - scale).to(tl.float32, bitcast=True)
    else:
        floored = tl.maximum(amax.to(tl.float32, bitcast=True), fmt.MAX * 2.0**-126)
        top = tl.full(floored.shape, fmt.MAX, tl.float32)
        scale = tl.div_rn(floored, top).to(tl.int32, bitcast=True)
        multiplier = tl.div_rn(top, floored)
    scale = tl.where(amax < _INFINITY, scale, _NAN)
    return scale, tl.where(amax < _INFINITY, multiplier, scale.to(tl.float32, bitcast=True))


@triton.jit
def overrule(scale: Value, remembered: Value) -> Value:
    """The bits of one scale and its multiplier, from the `remembered` bin unless that is 0."""
    scale = tl.where(remembered > 0, remembered << 23, scale)
    return scale, tl.div_rn(tl.full((1, 1), 1.0, tl.float32), scale.to(tl.float32, bitcast=True))


@triton.jit
def encode(tile: Value, multiplier: Value, fmt: Value, MAY_OVERFLOW: tl.constexpr) -> Value:
    """FP8 bytes. Unless MAY_OVERFLOW, the multiplier is NaN wherever the tile is not finite."""
    scaled = tile * multiplier
    if MAY_OVERFLOW:
        scaled += tile * 0.0  # an infinity must become NaN, and not saturate
    if fmt.NATIVE:
        byte = scaled.to(fmt.DTYPE).to(tl.uint8, bitcast=True)
    else:  # round in fp32, so that the conversion is exact: sm89's rounds twice, through fp16
        bits = scaled.to(tl.int32, bitcast=True)
        value = tl.minimum(bits & _MAGNITUDE, fmt.MAX_BITS)
        binade = (value & _INFINITY).to(tl.float32, bitcast=True)
        rounder = tl.maximum(binade, fmt.MIN_NORMAL) * fmt.ROUNDER
        rounded = (value.to(tl.float32, bitcast=True) + rounder) - rounder
        byte = rounded.to(fmt.DTYPE).to(tl.uint8, bitcast=True) | ((bits >> 24) & 0x80).to(tl.uint8)
        byte = tl.where(scaled == scaled, byte, 0x7F).to(tl.uint8)
    return byte


@triton.jit
def _store_flat(
    side: Value, scale: Value, start: Value, depth_start: Value, rows: Value, depth: Value,
    ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Scales in a vendor's layout, padding included. Everything is given as the operand has it."""
    r = (start + tl.arange(0, ROWS))[:, None]
    tiles, padded = tl.cdiv(depth, 128), tl.cdiv(rows, 128) * 128
    if side.LAYOUT == _ROWS:
        mask = (r < tl.cdiv(rows, 16) * 16) & (depth_start == 0)
        tl.store(side.scale + r, spread_over(scale, ROWS, 1), mask=mask)
    elif side.LAYOUT == _RUNS:
        tl.store(side.scale + depth_start // 128 * padded + r, scale)
    elif side.LAYOUT == _TILES:
        # The last tile of a row also fills the padding behind it.
        k, width = depth_start // 128 + tl.arange(0, 4)[None, :], tl.cdiv(tiles, 4) * 4
        mask = (k == depth_start // 128) | ((depth_start // 128 == tiles - 1) & (k < width))
        tl.store(side.scale + start // 128 * width + k, spread_over(scale, 1, 4), mask=mask)
    else:
        k = (depth_start // 32 + tl.arange(0, DEPTH // 32))[None, :]
        at = 512 * (r // 128 * tiles + k // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + k % 4
        tl.store(side.scale + at, spread_over((scale >> 23).to(tl.uint8), ROWS, DEPTH // 32))


@triton.jit
def emit(tile: Value, sink: Value, place: Value) -> None:
    """Write the tile's data and scales. If the state is warm, find the amax on the way."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    if sink.bins is not None:
        remembered = highest_bin(sink.bins)
        if sink.OBSERVES:  # noqa: SIM102 (one condition is static, and the other is not)
            if remembered > 0:
                raise_amax(tile, sink.sides[0].span, place)

    for index in tl.static_range(tl.constexpr(sink.sides.__len__())):
        at, _, exists, owned = grid_of(sink.sides[index].span, place, ROWS, COLS)
        if not sink.sides[index].REPEATS:
            if sink.sides[index].span.amax is None:
                amax = block_amax(tile, at.shape[0], at.shape[1])
            else:
                amax = tl.load(sink.sides[index].span.amax + at, mask=exists, other=0)
            scale, multiplier = choose(amax, sink.format)
            if sink.bins is not None:
                scale, multiplier = overrule(scale, remembered)
            multiplier = spread_over(multiplier, ROWS, COLS)
            byte = encode(tile, multiplier, sink.format, sink.bins is not None)
        _store(sink.sides[index], byte, scale, owned, place)


@triton.jit
def _store(side: Value, byte: Value, scale: Value, owned: Value, place: Value) -> None:
    top, left, rows, cols, inside = place
    if side.within is not None:
        top, left = top + side.within[0], left + side.within[1]
        rows, cols = side.within[2], side.within[3]
    r = (top + tl.arange(0, byte.shape[0]))[:, None]
    c = (left + tl.arange(0, byte.shape[1]))[None, :]
    whole = (top, left, rows, cols, inside)
    at, at_by_column, _, _ = grid_of(side.span, whole, byte.shape[0], byte.shape[1])
    if side.COLUMN_MAJOR:
        tl.store(side.data + c * rows + r, byte, mask=inside)
    else:
        tl.store(side.data + r * cols + c, byte, mask=inside)

    if side.LAYOUT == _GRID:
        tl.store(side.scale + at, scale, mask=owned)
    elif side.LAYOUT == _EXPONENTS:
        if side.span.ROWS < side.span.COLS:
            at = at_by_column
        tl.store(side.scale + at, (scale >> 23).to(tl.uint8), mask=owned)
    elif side.COLUMN_MAJOR:
        _store_flat(side, tl.trans(scale), left, top, cols, rows, c.shape[1], r.shape[0])
    else:
        _store_flat(side, scale, top, left, rows, cols, r.shape[0], c.shape[1])
