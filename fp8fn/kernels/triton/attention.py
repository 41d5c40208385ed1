"""Flash attention over documents of any number and length, with grouped keys and a band.

torch's variable-length kernel sizes its grid and its workspace by the number of documents, which
only the device knows. These kernels have a program for each tile of tokens instead. `spans` finds
the range of the other side's tokens that a tile's documents reach, and the tile visits only those.

A tile is TILE_ROWS tokens of one head: queries, except in `key_gradients`. It goes through the
other side STEP tokens at a time. Tensors come as (pointer, *strides), and logits are in base 2.
"""

import triton
import triton.language as tl

from fp8fn.kernels.triton.tiles import Value

# They vary with the length and the rank, and no load is the wider for knowing their factors.
_SIZES = ["size", "length", "chunk", "q0", "q1", "k0", "k1", "before", "after"]
_LOG2_E = tl.constexpr(1.4426950408889634)
_INF = tl.constexpr(float("inf"))
_SCAN = tl.constexpr(1024)


@triton.jit
def _place(heads: Value, size: Value, ROWS: tl.constexpr) -> Value:
    """This program's sequence, head and tile. Late tiles have the most keys, so they go first."""
    program, tiles = tl.program_id(0), tl.cdiv(size, ROWS)
    sequence, head = program // heads // tiles, program % heads
    return sequence.to(tl.int64), head.to(tl.int64), tiles - 1 - program // heads % tiles


@triton.jit
def _count(position: Value, theirs: Value, length: Value, chunk: Value) -> Value:
    """`Shard.count`, for the shard whose chunks start at `theirs`."""
    end = tl.minimum(position, length)
    early = tl.minimum(tl.maximum(end - theirs[0], 0), chunk)
    return early + tl.minimum(tl.maximum(end - theirs[1], 0), chunk)


@triton.jit
def _reach(index: Value, ids: Value, sequence: Value, side: Value) -> Value:
    """Each token's id, and the range [low, high) of the other side's tokens in its band."""
    size, length, chunk, mine, theirs, before, after = side
    position = tl.where(index < chunk, mine[0] + index, mine[1] + index - chunk)
    real = (index < size) & (position < length)
    own = index
    if ids is not None:
        own = tl.load(ids + sequence * size + index, real, -1)
        real = real & (own >= 0)
    low = tl.where(real, _count(position - before, theirs, length, chunk), size)
    return own, low, tl.where(real, _count(position + after + 1, theirs, length, chunk), 0)


@triton.jit
def _span(
    found: Value, sequence: Value, tile: Value, low: Value, high: Value, size: Value,
    ROWS: tl.constexpr,
) -> Value:  # fmt: skip
    if found is None:
        start, stop = tl.min(low), tl.max(high)
    else:
        entry = found + 2 * (sequence * tl.cdiv(size, ROWS) + tile)
        start, stop = tl.load(entry), tl.load(entry + 1)
    return start, stop


@triton.jit
def _visible(reach: Value, ids: Value, sequence: Value, size: Value, others: Value) -> Value:
    own, low, high = reach
    visible = (others[None, :] >= low[:, None]) & (others[None, :] < high[:, None])
    if ids is not None:
        theirs = tl.load(ids + sequence * size + others, others < size, -1)
        visible = visible & (own[:, None] == theirs[None, :])
    return visible


@triton.jit
def _pointers(
    x: Value, sequence: Value, head: Value, start: Value, wanted: Value, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    rows, dims = tl.arange(0, wanted.shape[0])[:, None], tl.arange(0, WIDTH)[None, :]
    first = x[0] + sequence * x[1] + head * x[2] + tl.cast(start, tl.int64) * x[3]
    return first + rows * x[3] + dims.to(tl.int64) * x[4], wanted[:, None] & (dims < HEAD_DIM)


@triton.jit
def _load(
    x: Value, sequence: Value, head: Value, start: Value, wanted: Value, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> Value:  # fmt: skip
    """The tokens from `start` on, with zeros for those that are not `wanted`."""
    pointers, mask = _pointers(x, sequence, head, start, wanted, HEAD_DIM, WIDTH)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(
    x: Value, sequence: Value, head: Value, start: Value, wanted: Value, values: Value,
    HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _pointers(x, sequence, head, start, wanted, HEAD_DIM, values.shape[1])
    tl.store(pointers, values.to(x[0].dtype.element_ty), mask)


@triton.jit
def _logits(a: Value, b: Value, scale: Value, cap: Value) -> Value:
    """The logits of the rows of `a` with those of `b`, and the slope of the cap, if any."""
    products = tl.dot(a, tl.trans(b))
    if cap is None:
        logits, slope = products * (tl.cast(scale, tl.float32) * _LOG2_E), 1.0
    else:
        x = products * tl.cast(scale / cap, tl.float32)
        # Near zero the exponential would cancel, and a large cap would magnify what is lost.
        series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
        exact = 1 - 2 / (tl.exp2(tl.minimum(x, 20.0, tl.PropagateNan.ALL) * (2 * _LOG2_E)) + 1)
        tanh = tl.where(tl.abs(x) < 1 / 16, series, exact)
        logits, slope = tanh * (tl.cast(cap, tl.float32) * _LOG2_E), 1 - tanh * tanh
    return logits, slope


@triton.jit
def _find_span(found: Value, ids: Value, other_ids: Value, side: Value, ROWS: tl.constexpr) -> None:
    size = side[0]
    sequence, _, tile = _place(1, size, ROWS)
    own, low, high = _reach(tile * ROWS + tl.arange(0, ROWS), ids, sequence, side)
    most = tl.max(tl.where(low < high, own, -1))
    least, stop = tl.min(tl.where(low < high, own, most)), tl.max(high)
    first, last = tl.zeros([_SCAN], tl.int32) + size, tl.zeros([_SCAN], tl.int32)
    for start in range(tl.min(low), stop, _SCAN):
        others = start + tl.arange(0, _SCAN)
        theirs = tl.load(other_ids + sequence * size + others, others < stop, -1)
        shared = (theirs >= least) & (theirs <= most) & (theirs >= 0)
        first = tl.where(shared, tl.minimum(first, others), first)
        last = tl.where(shared, others + 1, last)
    entry = found + 2 * (sequence * tl.cdiv(size, ROWS) + tile)
    tl.store(entry, tl.min(first))
    tl.store(entry + 1, tl.max(last))


@triton.jit(do_not_specialize=_SIZES)
def spans(
    query_spans: Value, key_spans: Value, query_ids: Value, key_ids: Value, size: Value,
    length: Value, chunk: Value, q0: Value, q1: Value, k0: Value, k1: Value, before: Value,
    after: Value, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes [batch, tiles, 2]. A span may hold other documents too, if ids come in no order."""
    side = size, length, chunk, (q0, q1), (k0, k1), before, after
    _find_span(query_spans, query_ids, key_ids, side, TILE_ROWS)
    if key_spans is not None:
        side = size, length, chunk, (k0, k1), (q0, q1), after, before
        _find_span(key_spans, key_ids, query_ids, side, TILE_ROWS)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    q: Value, k: Value, v: Value, out: Value, lse: Value, earlier_out: Value, earlier_lse: Value,
    found: Value, scale: Value, cap: Value, query_ids: Value, key_ids: Value, size: Value,
    length: Value, chunk: Value, q0: Value, q1: Value, k0: Value, k1: Value, before: Value,
    after: Value, HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, STEP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` and `lse`, over these keys and those of the earlier results, if any."""
    sequence, head, tile = _place(HEADS, size, TILE_ROWS)
    row, side = tile * TILE_ROWS, (size, length, chunk, (q0, q1), (k0, k1), before, after)
    index = row + tl.arange(0, TILE_ROWS)
    reach = _reach(index, query_ids, sequence, side)
    start, stop = _span(found, sequence, tile, reach[1], reach[2], size, TILE_ROWS)
    queries = _load(q, sequence, head, row, reach[1] < reach[2], HEAD_DIM, WIDTH)
    entries = (sequence * HEADS + head) * size + index
    if earlier_lse is None:
        top = tl.full([TILE_ROWS], -_INF, tl.float32)
        total = tl.zeros([TILE_ROWS, V_WIDTH], tl.float32)
    else:
        top = tl.load(earlier_lse + entries, index < size, -_INF) * _LOG2_E
        total = _load(earlier_out, sequence, head, row, index < size, V_DIM, V_WIDTH)
    mass = tl.where(top == -_INF, 0.0, 1.0)
    for col in range(start, stop, STEP):
        others = col + tl.arange(0, STEP)
        keys = _load(k, sequence, head // GROUP, col, others < stop, HEAD_DIM, WIDTH)
        values = _load(v, sequence, head // GROUP, col, others < stop, V_DIM, V_WIDTH)
        logits, _ = _logits(queries, keys, scale, cap)
        logits = tl.where(_visible(reach, key_ids, sequence, size, others), logits, -_INF)
        new_top = tl.maximum(top, tl.max(logits, 1))
        shift = tl.where(new_top == -_INF, 0.0, new_top)
        probs, decay = tl.exp2(logits - shift[:, None]), tl.exp2(top - shift)
        mass, top = mass * decay + tl.sum(probs, 1), new_top
        total = tl.dot(probs.to(values.dtype), values, total * decay[:, None])
    mass = tl.where(mass == 0, 1.0, mass)  # a query that sees no key gets zeros, and -inf
    _store(out, sequence, head, row, index < size, total / mass[:, None], V_DIM)
    tl.store(lse + entries, (top + tl.log2(mass)) / _LOG2_E, index < size)


@triton.jit(do_not_specialize=_SIZES)
def query_gradients(
    q: Value, k: Value, v: Value, out: Value, grad: Value, lse: Value, delta: Value, dq: Value,
    earlier_dq: Value, found: Value, scale: Value, cap: Value, query_ids: Value, key_ids: Value,
    size: Value, length: Value, chunk: Value, q0: Value, q1: Value, k0: Value, k1: Value,
    before: Value, after: Value, HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, STEP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `dq`, added to any earlier one, and `delta`: each query's sum of `out * grad`."""
    sequence, head, tile = _place(HEADS, size, TILE_ROWS)
    row, side = tile * TILE_ROWS, (size, length, chunk, (q0, q1), (k0, k1), before, after)
    index = row + tl.arange(0, TILE_ROWS)
    reach = _reach(index, query_ids, sequence, side)
    start, stop = _span(found, sequence, tile, reach[1], reach[2], size, TILE_ROWS)
    sees, entries = reach[1] < reach[2], (sequence * HEADS + head) * size + index
    queries = _load(q, sequence, head, row, sees, HEAD_DIM, WIDTH)
    grads = _load(grad, sequence, head, row, sees, V_DIM, V_WIDTH)
    outs = _load(out, sequence, head, row, sees, V_DIM, V_WIDTH)
    deltas = tl.sum(outs.to(tl.float32) * grads.to(tl.float32), 1)
    tl.store(delta + entries, deltas, index < size)
    shift = tl.load(lse + entries, sees, 0.0) * _LOG2_E
    total, factor = tl.zeros([TILE_ROWS, WIDTH], tl.float32), tl.cast(scale, tl.float32)
    for col in range(start, stop, STEP):
        others = col + tl.arange(0, STEP)
        keys = _load(k, sequence, head // GROUP, col, others < stop, HEAD_DIM, WIDTH)
        values = _load(v, sequence, head // GROUP, col, others < stop, V_DIM, V_WIDTH)
        logits, slope = _logits(queries, keys, scale, cap)
        logits -= shift[:, None]
        probs = tl.exp2(tl.where(_visible(reach, key_ids, sequence, size, others), logits, -_INF))
        grad_logits = probs * (tl.dot(grads, tl.trans(values)) - deltas[:, None]) * slope
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)
    total *= factor
    if earlier_dq is not None:
        total += _load(earlier_dq, sequence, head, row, index < size, HEAD_DIM, WIDTH)
    _store(dq, sequence, head, row, index < size, total, HEAD_DIM)


@triton.jit(do_not_specialize=_SIZES)
def key_gradients(
    q: Value, k: Value, v: Value, grad: Value, lse: Value, delta: Value, dk: Value, dv: Value,
    found: Value, scale: Value, cap: Value, query_ids: Value, key_ids: Value, size: Value,
    length: Value, chunk: Value, q0: Value, q1: Value, k0: Value, k1: Value, before: Value,
    after: Value, HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr, STEP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `dk` and `dv`, summed over each group of query heads."""
    sequence, kv_head, tile = _place(HEADS // GROUP, size, TILE_ROWS)
    row, side = tile * TILE_ROWS, (size, length, chunk, (k0, k1), (q0, q1), after, before)
    index = row + tl.arange(0, TILE_ROWS)
    reach = _reach(index, key_ids, sequence, side)
    start, stop = _span(found, sequence, tile, reach[1], reach[2], size, TILE_ROWS)
    keys = _load(k, sequence, kv_head, row, reach[1] < reach[2], HEAD_DIM, WIDTH)
    values = _load(v, sequence, kv_head, row, reach[1] < reach[2], V_DIM, V_WIDTH)
    grad_keys = tl.zeros([TILE_ROWS, WIDTH], tl.float32)
    grad_values = tl.zeros([TILE_ROWS, V_WIDTH], tl.float32)
    factor = tl.cast(scale, tl.float32)
    for step in range(tl.cdiv(tl.maximum(stop - start, 0), STEP) * GROUP):
        col, head = start + step // GROUP * STEP, kv_head * GROUP + step % GROUP
        others = col + tl.arange(0, STEP)
        entries = (sequence * HEADS + head) * size + others
        queries = _load(q, sequence, head, col, others < stop, HEAD_DIM, WIDTH)
        grads = _load(grad, sequence, head, col, others < stop, V_DIM, V_WIDTH)
        shift = tl.load(lse + entries, others < stop, 0.0) * _LOG2_E
        deltas = tl.load(delta + entries, others < stop, 0.0)
        logits, slope = _logits(keys, queries, scale, cap)
        visible = _visible(reach, query_ids, sequence, size, others)
        probs = tl.exp2(tl.where(visible, logits - shift[None, :], -_INF))
        grad_values = tl.dot(probs.to(grads.dtype), grads, grad_values)
        grad_logits = probs * (tl.dot(values, tl.trans(grads)) - deltas[None, :]) * slope
        grad_keys = tl.dot(grad_logits.to(queries.dtype), queries, grad_keys)
    _store(dk, sequence, kv_head, row, index < size, grad_keys * factor, HEAD_DIM)
    _store(dv, sequence, kv_head, row, index < size, grad_values, V_DIM)
