"""NumPy statements of what each operation computes, and helpers to compare bits."""

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float16), BF16, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEX = [np.dtype(np.complex64), np.dtype(np.complex128)]
INTEGERS = [np.dtype(f"{kind}int{bits}") for kind in ("", "u") for bits in (8, 16, 32, 64)]
BYTE_FLOATS = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2fnuz)]
SUB_BYTE = [np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.float4_e2m1fn)]
WHOLE_BYTES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX, *BYTE_FLOATS]


def accumulator(dtype):
    return np.dtype(np.float32) if dtype in FLOATS[:2] else np.dtype(dtype)


def ordered_sum(terms):
    """Along axis 0: runs of 64, each left to right from -0.0, then the run totals likewise."""
    zero = -np.zeros((1, *terms.shape[1:]), terms.dtype)
    runs = [np.concatenate([zero, terms[i : i + 64]]) for i in range(0, max(len(terms), 1), 64)]
    totals = np.stack([np.add.accumulate(run, dtype=terms.dtype)[-1] for run in runs])
    return totals[0] if len(totals) == 1 else ordered_sum(totals)


def _extreme(op, values):
    """Along axis 0, where NaN wins and -0.0 < +0.0."""
    best = values.min(0) if op == "min" else values.max(0)
    if values.dtype.kind != "f":
        return best
    signs = np.signbit(values)
    negative = signs.any(0) if op == "min" else (signs | (values != 0)).all(0)
    return np.where(best == 0, np.where(negative, -0.0, 0.0), best)


def index_update(op, x, indices, updates, axis=0):
    """index_add, index_min, index_max or index_set. `updates` may have the accumulator type."""
    x, indices = np.asarray(x), np.asarray(indices)
    axis %= x.ndim
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    updates = np.broadcast_to(updates, before + indices.shape + after)
    rows = np.moveaxis(updates.reshape(*before, indices.size, *after), axis, 0)
    result, ids, wide = x.copy(), indices.ravel(), accumulator(x.dtype)
    cells = np.moveaxis(result, axis, 0)
    order = np.argsort(ids, kind="stable")
    keys, starts = np.unique(ids[order], return_index=True)
    with np.errstate(all="ignore"):
        for key, positions in zip(keys.tolist(), np.split(order, starts[1:]), strict=False):
            if not 0 <= key < len(cells):
                continue
            cell = cells[key : key + 1]
            if op == "set":
                cell[:] = rows[positions[-1]]
            elif op == "add":
                cell[:] = cell.astype(wide) + ordered_sum(rows[positions].astype(wide))
            else:
                cell[:] = _extreme(op, np.concatenate([cell, rows[positions]]).astype(wide))
    return result


def flat_cells(shape, indices, axis):
    """The flat cell of x that each element of broadcast `indices` names, or -1."""
    others = list(shape)
    others[axis] = 1
    indices = np.broadcast_to(indices, np.broadcast_shapes(tuple(others), indices.shape))
    valid = (indices >= 0) & (indices < shape[axis])
    if not valid.any():
        return np.full(indices.shape, -1)
    numbers = np.arange(np.prod(shape)).reshape(shape)
    safe = np.where(valid, indices, 0).astype(np.int64)
    return np.where(valid, np.take_along_axis(numbers, safe, axis), -1)


def scatter_update(op, x, indices, updates, axis=0):
    cells = flat_cells(x.shape, indices, axis)
    return index_update(op, x.ravel(), cells, updates).reshape(x.shape)


def gather(x, indices, axis=0, fill=0):
    return np.append(x.ravel(), np.array([fill]).astype(x.dtype))[
        flat_cells(x.shape, indices, axis)
    ]


def index_select(x, indices, axis=0, fill=0):
    indices, length = np.asarray(indices), x.shape[axis]
    pad = list(x.shape)
    pad[axis] = 1
    padded = np.concatenate([x, np.full(pad, fill).astype(x.dtype)], axis)
    valid = (indices >= 0) & (indices < length)
    return np.take(padded, np.where(valid, indices.astype(np.int64), length), axis)


def segment_reduce(op, data, ids, count):
    start = 0
    if op != "add" and data.dtype.kind in "iu":
        start = np.iinfo(data.dtype).max if op == "min" else np.iinfo(data.dtype).min
    elif op != "add":
        start = np.inf if op == "min" else -np.inf
    return index_update(op, np.full((count, *data.shape[1:]), start, data.dtype), ids, data)


def _per_edge(weights, rank):
    return weights.reshape(weights.shape + (1,) * (rank - weights.ndim))


def gather_sum(x, sources, targets, count, weights=None):
    messages = index_select(x.astype(accumulator(x.dtype)), sources)
    if weights is not None:
        live = _per_edge((sources >= 0) & (sources < len(x)), weights.ndim)
        messages = messages * _per_edge(np.where(live, weights, 0).astype(messages.dtype), x.ndim)
    return index_update("add", np.zeros((count, *x.shape[1:]), x.dtype), targets, messages)


def edge_dot(a, b, a_ids, b_ids, heads=()):
    """Tables are [batch, nodes, ...] and ids [batch, edges]. The batch is summed over too."""
    wide, terms = accumulator(a.dtype), []
    for x, y, i, j in zip(a.astype(wide), b.astype(wide), a_ids, b_ids, strict=True):
        live = (i >= 0) & (i < len(x)) & (j >= 0) & (j < len(y))
        products = index_select(x, np.where(live, i, -1)) * index_select(y, np.where(live, j, -1))
        terms.append(np.moveaxis(products.reshape(len(i), *heads, -1), -1, 0))
    return wide.type(0) + ordered_sum(np.concatenate(terms))


def nonzero(x, size, fill=None):
    found = np.argwhere(x.astype(np.complex128) != 0)
    result = np.empty((size, x.ndim), np.int64)
    result[:] = x.shape if fill is None else fill
    result[: len(found)] = found[:size]
    return result, len(found)


def copy2d(dst, src, *, rows, cols, dst_stride, src_stride, dst_offset=0, src_offset=0):
    i, j = np.indices((rows, cols))
    to, source = dst_offset + i * dst_stride + j, src_offset + i * src_stride + j
    inside = (to >= 0) & (to < dst.size) & (source >= 0) & (source < src.size)
    result = dst.flatten()
    result[to[inside]] = src.ravel()[source[inside]]
    return result.reshape(dst.shape)


def triangle(x, k, upper, fill=0):
    i, j = np.indices(x.shape[-2:])
    result = x.copy()
    result[..., j - i < k if upper else j - i > k] = fill
    return result


def random_values(rng, shape, dtype):
    """Floats span several magnitudes, so that any other order of summation changes the bits."""
    dtype = np.dtype(dtype)
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype == ml_dtypes.int4:
        return rng.integers(-8, 8, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(bool)
    values = np.asarray(rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 3, shape))
    return (values + 1j * rng.standard_normal(shape) if dtype in COMPLEX else values).astype(dtype)


def random_ids(rng, shape, length, skew="uniform"):
    """With padding on both sides of the range."""
    ids = rng.integers(-1 - length // 16, length + 1 + length // 16, shape)
    if skew == "zipf":
        ids = np.minimum(rng.zipf(1.3, shape) - 1, length)
    elif skew == "half":
        ids = np.where(rng.random(shape) < 0.5, length // 2, ids)
    elif skew == "equal":
        ids = np.full(shape, length - 1)
    elif skew == "padding":
        ids = np.where(rng.random(shape) < 0.5, -1, length)
    return np.asarray(ids, np.int32)


def ids_of_lengths(rng, lengths):
    """Shuffled, with some padding."""
    ids = np.repeat(np.arange(-1, len(lengths)), [17, *lengths])
    return rng.permutation(ids).astype(np.int32)


def assert_same_bits(actual, expected):
    """Except for the payloads of NaNs."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype in COMPLEX:
        assert_same_bits(actual.real, expected.real)
        return assert_same_bits(actual.imag, expected.imag)
    if actual.dtype in SUB_BYTE:
        return assert_same_bits(actual.astype(np.float32), expected.astype(np.float32))
    bits = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | (
            (actual != actual) & (expected != expected)
        )
    wrong = np.argwhere(~same)
    assert same.all(), (
        f"{len(wrong)} of {same.size} differ, first at {wrong[0]}: "
        f"{actual[tuple(wrong[0])]} != {expected[tuple(wrong[0])]}"
    )
