"""Sums match the NumPy statement of the order bit for bit, by every route through the kernels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import BF16, assert_same_bits, ids_of_lengths, random_ids, random_values

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("platform")


def test_the_oracle_tells_orders_apart():
    terms = random_values(np.random.default_rng(0), (5000, 50), np.float32)
    assert (oracles.ordered_sum(terms) != np.add.accumulate(terms)[-1]).mean() > 0.5
    np.testing.assert_allclose(oracles.ordered_sum(terms), terms.sum(0, float), atol=1e-3)


def routes(data, ids, count):
    yield jk.segment_sum(data, ids, count)
    yield jk.segment_sum(data, jk.group_by(ids, count))
    order = np.argsort(ids, kind="stable")
    yield jk.segment_sum(data[order], ids[order], count, indices_are_sorted=True)
    yield jk.gather_sum(data[::-1], np.arange(len(ids))[::-1], ids, count)


@pytest.mark.parametrize(
    ("dtype", "row"), [(np.float32, 1), (np.float32, 3), (np.float32, 8), (BF16, 16)], ids=str
)
def test_segment_lengths_around_every_level(dtype, row):
    rng = np.random.default_rng(1)
    lengths = [
        0,
        1,
        63,
        64,
        65,
        65,
        127,
        128,
        129,
        4095,
        4096,
        4097,
        4097,
        0,
        8193,
        262_144,
        262_145,
        3,
    ]
    ids = ids_of_lengths(rng, lengths)
    data = random_values(rng, (len(ids), row), dtype)
    expected = oracles.segment_reduce("add", data, ids, len(lengths))
    for result in routes(data, ids, len(lengths)):
        assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("count", "segments"), [(1, 1), (64, 3), (2049, 700), (30_011, 2048), (70_001, 5000)]
)
def test_any_skew(count, segments):
    rng = np.random.default_rng(2)
    data = random_values(rng, (count, 20), np.float32)
    for skew in ("uniform", "zipf", "half", "equal", "padding"):
        ids = random_ids(rng, count, segments, skew)
        expected = oracles.segment_reduce("add", data, ids, segments)
        for result in routes(data, ids, segments):
            assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("dtype", "row"), [(np.float32, 1), (np.float16, 2), (np.float32, 3), (np.float64, 1)], ids=str
)
def test_many_narrow_rows_with_evenly_spread_ids(dtype, row, x64):
    """One segment passes 4096 rows without ever being common enough to count as skew."""
    rng = np.random.default_rng(9)
    count, segments = 2_200_003, 25_001
    ids = rng.integers(-20, segments + 20, count).astype(np.int64 if row == 2 else np.int32)
    ids[ids % 2039 == 7] = -1
    ids[::500] = 7
    data = random_values(rng, (count, row), dtype)
    expected = oracles.segment_reduce("add", data, ids, segments)
    assert_same_bits(jk.segment_sum(data, ids, segments), expected)


@pytest.mark.parametrize("shape", [(3, 200_001), (200_001, 3), (2, 90_001, 3)], ids=str)
def test_many_narrow_rows_in_several_planes(shape):
    rng = np.random.default_rng(10)
    axis = int(np.argmax(shape))
    x = random_values(rng, tuple(9001 if n == max(shape) else n for n in shape), np.float32)
    ids, updates = random_ids(rng, shape, 9001), random_values(rng, shape, np.float32)
    expected = oracles.scatter_update("add", x, ids, updates, axis)
    assert_same_bits(jk.scatter_add(x, ids, updates, axis=axis), expected)


@pytest.mark.parametrize("count", [4097, 16_384, 16_385])
@pytest.mark.parametrize(("dtype", "row"), [(np.float32, 1), (BF16, 72), (np.float64, 5)], ids=str)
def test_small_inputs_with_long_segments(count, dtype, row, x64):
    rng = np.random.default_rng(11)
    data = random_values(rng, (count, row), dtype)
    for skew in ("zipf", "equal"):
        ids = random_ids(rng, count, 700, skew)
        expected = oracles.segment_reduce("add", data, ids, 700)
        for result in routes(data, ids, 700):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", oracles.FLOATS, ids=str)
def test_an_index_per_element_with_every_short_segment_length(dtype, x64):
    """Row i has segments of up to i positions."""
    rng = np.random.default_rng(12)
    lengths = np.minimum(np.arange(30), np.arange(70)[:, None])
    ids = np.full((70, 450), -1)
    for row, counts in zip(ids, lengths, strict=True):
        row[rng.permutation(450)[: counts.sum()]] = np.repeat(7 * np.arange(30), counts)
    x, updates = random_values(rng, (70, 210), dtype), random_values(rng, ids.shape, dtype)
    expected = oracles.scatter_update("add", x, ids, updates, 1)
    assert_same_bits(jk.scatter_add(x, ids, updates, axis=1), expected)


@pytest.mark.parametrize("dtype", oracles.FLOATS, ids=str)
@pytest.mark.parametrize("row", [1, 16])
def test_subnormals_are_kept(dtype, row, x64):
    tiny = jnp.finfo(dtype).smallest_subnormal
    result = jk.segment_sum(np.full((3, row), tiny, dtype), np.zeros(3, int), 1)
    assert_same_bits(result, np.full((1, row), 3 * float(tiny)).astype(dtype))


@pytest.mark.parametrize("dtype", oracles.FLOATS[:2], ids=str)
@pytest.mark.parametrize("row", [1, 64])
def test_every_16_bit_value_is_widened_and_rounded_exactly(dtype, row):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, row)
    for shift in (0, 1, 1029, 5000, 2**15 + 3):
        updates = np.roll(x, shift)
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float32) + updates.astype(np.float32)).astype(dtype)
        assert_same_bits(jk.index_add(x, np.arange(len(x)), updates), expected)


def test_gradient_of_a_read_is_the_ordered_sum():
    rng = np.random.default_rng(3)
    ids, ct = random_ids(rng, (40, 200), 30, "zipf"), random_values(rng, (3, 40, 200, 8), BF16)
    x = np.zeros((3, 30, 8), BF16)
    (gradient,) = jax.vjp(partial(jk.index_select, indices=ids, axis=1), x)[1](ct)
    assert_same_bits(gradient, oracles.index_update("add", x, ids, ct, 1))


def test_gradient_of_a_table_shared_across_vmaps_is_one_sum():
    rng = np.random.default_rng(4)
    ids, ct = random_ids(rng, (7, 5, 90), 4), random_values(rng, (7, 5, 90, 3), np.float32)
    x = np.zeros((4, 3), np.float32)
    expected = oracles.index_update("add", x, ids, ct)
    for read in (jk.index_select, lambda x, i: jk.index_select(x, jk.group_by(i, 4))):
        batched = jax.vmap(jax.vmap(read, (None, 0)), (None, 0))
        assert_same_bits(jax.vjp(lambda x, f=batched: f(x, ids), x)[1](ct)[0], expected)


def test_gradients_of_broadcast_and_shared_operands_are_one_sum():
    rng = np.random.default_rng(5)
    ids, ct = rng.integers(0, 6, (70, 9)), random_values(rng, (70, 6, 2), np.float32)
    batched = jax.vmap(jk.index_add, (None, 0, None))
    _, pull_back = jax.vjp(lambda x, u: batched(x, ids, u), jnp.zeros((6, 2)), jnp.float32(0))
    dx, du = pull_back(ct)
    assert_same_bits(dx, oracles.ordered_sum(ct))
    assert_same_bits(du, oracles.ordered_sum(np.take_along_axis(ct, ids[..., None], 1).ravel()))


def test_gradient_of_fill_is_the_ordered_sum():
    ct = random_values(np.random.default_rng(6), (70, 101), np.float32)
    (gradient,) = jax.vjp(partial(jk.fill, ct.shape), jnp.float32(0))[1](ct)
    assert_same_bits(gradient, oracles.ordered_sum(ct.ravel()))


def test_repeats_give_one_result():
    rng = np.random.default_rng(7)
    data = jnp.asarray(random_values(rng, (20_000, 8), np.float32))
    ids = jnp.asarray(random_ids(rng, 20_000, 5, "half"))
    assert len({np.asarray(jk.segment_sum(data, ids, 5)).tobytes() for _ in range(1000)}) == 1


def test_gradients_of_an_operand_that_broadcasts_into_a_maximum_or_logsumexp():
    ct = random_values(np.random.default_rng(8), 10_000, np.float32)
    ids, one = np.arange(len(ct)), jnp.float32(1)
    shared = jax.vmap(lambda x, i: jk.segment_logsumexp(x[None], i[None], 1)[0], (None, 0))
    for function in partial(jk.index_max, 0 * ct, ids), lambda x: shared(x, 0 * ids):
        assert_same_bits(jax.vjp(function, one)[1](ct)[0], oracles.ordered_sum(ct))


@pytest.mark.parametrize("dtype", oracles.BYTE_FLOATS, ids=str)
def test_gradient_of_a_read_of_byte_floats_is_summed_wide(dtype):
    reads = partial(jk.index_select, indices=np.zeros(96, int)), lambda x: jk.fill(96, x[0])
    for read in reads:
        (gradient,) = jax.vjp(read, np.ones(1, dtype))[1](np.ones(96, dtype))
        assert_same_bits(gradient, np.full(1, 96, dtype))
