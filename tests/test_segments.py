from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import BF16, assert_same_bits, random_ids, random_values

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("platform")

NAMES = ["sum", "mean", "min", "max", "argmin", "argmax", "softmax", "logsumexp"]


def segment(name):
    return getattr(jk, f"segment_{name}")


def reference(name, data, ids, count):
    """In float64, a segment at a time."""
    data = data.astype(np.float64)
    empty = {
        "min": np.inf,
        "max": -np.inf,
        "logsumexp": -np.inf,
        "argmin": len(data),
        "argmax": len(data),
    }
    result = np.full(
        data.shape if name == "softmax" else (count, *data.shape[1:]), empty.get(name, 0.0)
    )
    for key in np.intersect1d(ids, np.arange(count)):
        (rows,) = np.nonzero(ids == key)
        logsumexp = np.logaddexp.reduce(data[rows])
        if name == "softmax":
            result[rows] = np.exp(data[rows] - logsumexp)
        elif name.startswith("arg"):
            result[key] = rows[getattr(np, name)(data[rows], axis=0)]
        else:
            result[key] = (
                logsumexp if name == "logsumexp" else getattr(np, name)(data[rows], axis=0)
            )
    return result


@pytest.mark.parametrize(
    ("count", "segments"),
    [
        (0, 3),
        (5, 0),
        (100, 7),
        (5000, 255),
        (8193, 2047),
        (20_000, 2048),
        (700_001, 2**20),
        (9000, 2**22 + 5),
        (3_000_017, 300),
    ],
)
def test_group_by(count, segments):
    rng = np.random.default_rng(0)
    for skew in ("uniform", "half"):
        ids = random_ids(rng, count, segments, skew)
        groups = jk.group_by(ids, segments)
        keys = np.where((ids >= 0) & (ids < segments), ids, segments)
        sizes = np.bincount(keys, minlength=segments + 1)[:-1]
        assert groups.num_segments == segments
        np.testing.assert_array_equal(groups.ids, ids)
        np.testing.assert_array_equal(groups.order, np.argsort(keys, kind="stable"))
        np.testing.assert_array_equal(groups.counts, sizes)
        np.testing.assert_array_equal(groups.offsets, np.append(0, np.cumsum(sizes)))


def test_groups_pass_through_jit_vmap_and_scan():
    rng = np.random.default_rng(1)
    ids, data = random_ids(rng, (5, 900), 40, "half"), random_values(rng, (5, 900, 6), np.float32)
    expected = np.stack(
        [oracles.segment_reduce("add", *pair, 40) for pair in zip(data, ids, strict=True)]
    )
    groups = jax.jit(jax.vmap(partial(jk.group_by, num_segments=40)))(ids)
    assert groups.counts.shape == (5, 40)
    assert_same_bits(jax.vmap(jk.segment_sum)(data, groups), expected)
    assert_same_bits(jax.lax.map(lambda pair: jk.segment_sum(*pair), (data, groups)), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (BF16, 2**-8)], ids=str)
def test_reductions_by_every_route(name, dtype, tolerance):
    rng = np.random.default_rng(2)
    ids, data = random_ids(rng, 1500, 400, "zipf"), np.abs(random_values(rng, (1500, 2, 4), dtype))
    ids = np.sort(np.append(ids[1:], -1))
    result = segment(name)(data, ids, 400)
    assert result.dtype == (np.int32 if name.startswith("arg") else dtype)
    np.testing.assert_allclose(
        np.asarray(result, float), reference(name, data, ids, 400), tolerance, 1e-7
    )
    assert_same_bits(segment(name)(data, jk.group_by(ids, 400)), result)
    assert_same_bits(segment(name)(data, ids, 400, indices_are_sorted=True), result)
    clipped = segment(name)(data, np.clip(ids, 0, 399), 400)
    assert_same_bits(segment(name)(data, jk.group_by(ids, 400), mode="clip"), clipped)


@pytest.mark.parametrize("name", NAMES)
def test_empty_inputs(name):
    for rows, count in ((0, 2), (3, 0), (0, 0)):
        data, ids = np.ones((rows, 2), np.float32), np.zeros(rows, int)
        np.testing.assert_array_equal(
            segment(name)(data, ids, count), reference(name, data, ids, count)
        )


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.float32, BF16], ids=str)
def test_large_extremes(op, dtype):
    rng = np.random.default_rng(3)
    for row in (2, 40):
        ids, data = random_ids(rng, 70_000, 900, "zipf"), random_values(rng, (70_000, row), dtype)
        assert_same_bits(segment(op)(data, ids, 1000), oracles.segment_reduce(op, data, ids, 1000))


@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.float16, BF16], ids=str)
def test_extremes_of_every_16_bit_value(op, dtype):
    rng = np.random.default_rng(4)
    x, first, second = (
        rng.permutation(2**16).astype(np.uint16).view(dtype).reshape(-1, 64) for _ in range(3)
    )
    ids, updates = np.tile(np.arange(len(x)), 2), np.concatenate([first, second])
    result = getattr(jk, f"index_{op}")(x, ids, updates)
    assert_same_bits(result, oracles.index_update(op, x, ids, updates))


def test_sorted_ids_may_have_any_padding_at_either_end():
    ids, data = (
        np.array([9, -1, 9, 0, 0, 2, -1, 9, -1]),
        np.float32(2.0) ** np.arange(9, dtype=np.float32),
    )
    assert jk.segment_sum(data, ids, 4, indices_are_sorted=True).tolist() == [24, 0, 32, 0]
    clipped = jk.segment_sum(data, ids, 4, indices_are_sorted=True, mode="clip")
    assert clipped.tolist() == [346, 0, 32, 133]


def test_arg_extremes_pick_the_first_tie_or_nan():
    data = np.float32([3, 3, 1, np.nan, -np.nan, -0.0, 0.0, -np.inf, 0, 1e-40])
    ids = np.array([0, 0, 1, 1, 1, 2, 2, 3, 4, 4])
    assert jk.segment_argmax(data, ids, 6).tolist() == [0, 3, 6, 7, 9, 10]
    assert jk.segment_argmin(data, ids, 6).tolist() == [0, 3, 5, 7, 8, 10]


def test_identity_is_not_a_tie():
    gradient = jax.grad(lambda x: jk.segment_max(x, np.zeros(2, int), 2)[0])(jnp.full(2, -np.inf))
    assert gradient.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["mean", "max", "softmax", "logsumexp"])
def test_no_nan_from_empty_segments_or_padding(name):
    data, ids = jnp.array([1.0, 2.0, np.nan, np.inf]), np.array([0, 0, -1, 3])
    result, pull_back = jax.vjp(partial(segment(name), segment_ids=ids, num_segments=3), data)
    (gradient,) = pull_back(jnp.arange(1.0, len(result) + 1))
    assert not np.isnan(result).any() and np.isfinite(gradient).all()
    assert gradient[2:].tolist() == [0, 0]


def test_segment_of_only_minus_infinity():
    data, ids = jnp.full(2, -np.inf), np.zeros(2, int)
    assert jk.segment_softmax(data, ids, 1).tolist() == [0, 0]
    assert jk.segment_logsumexp(data, ids, 1).tolist() == [-np.inf]
    for function in (jk.segment_softmax, jk.segment_logsumexp):
        assert not jax.jacrev(function)(data, ids, 1).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=str)
def test_softmax_over_the_whole_range_of_exp(dtype, x64):
    limits = np.finfo(dtype)
    gaps = np.linspace(0, 2 - np.log(limits.smallest_subnormal), 100_001).astype(dtype)
    data = np.stack([np.zeros_like(gaps), -gaps])
    exact = np.exp(-gaps.astype(np.longdouble))
    result = jk.segment_softmax(data, np.zeros(2, int), 1)[1]
    np.testing.assert_allclose(
        result, exact / (1 + exact), 3 * limits.eps, limits.smallest_subnormal
    )


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_softmax_of_long_segments_does_not_depend_on_vmap(name):
    rng = np.random.default_rng(4)
    ids, data = (
        random_ids(rng, (2, 20_001), 300, "zipf"),
        1000 + random_values(rng, (2, 20_001, 3), np.float32),
    )
    result = jax.vmap(partial(segment(name), num_segments=400))(data, ids)
    for entry, *arrays in zip(result, data, ids, strict=True):
        np.testing.assert_allclose(entry, reference(name, *arrays, 400), 1e-6)
        assert_same_bits(entry, segment(name)(*arrays, 400))


def test_one_sort_serves_forward_and_backward():
    def loss(x, ids):
        groups = jk.group_by(ids, 50)
        weights = jk.segment_softmax(jk.index_select(x, groups), groups)
        return (jk.segment_mean(weights, groups) ** 2).sum()

    text = jax.jit(jax.grad(loss)).lower(jnp.ones((50, 4)), jnp.zeros(999, int)).compile().as_text()
    scatters = [line for line in text.splitlines() if 'target="jaxkern_scatter_v1"' in line]
    assert text.count('target="jaxkern_group_v1"') == 1
    assert scatters and all("s32[1,1050]" in line for line in scatters)
