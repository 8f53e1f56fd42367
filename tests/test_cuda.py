"""One modest input for each CUDA kernel and strategy, against the CPU's bits.

This is also the workload for compute-sanitizer.
"""

from functools import partial

import jax
import numpy as np
import pytest
from oracles import BF16, assert_same_bits, random_ids, random_values

import jaxkern as jk

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def values(*shape, dtype=np.float32):
    return random_values(np.random.default_rng(0), shape, dtype)


def ids(shape, length, skew="half"):
    return random_ids(np.random.default_rng(1), shape, length, skew)


def assert_gpu_matches_cpu(function, *args):
    gpu, cpu = (jax.jit(function)(*jax.device_put(args, jax.devices(p)[0])) for p in ("gpu", "cpu"))
    jax.tree.map(assert_same_bits, gpu, cpu)


@pytest.mark.parametrize("dtype", [bool, BF16, np.complex64], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 41), (3, 37, 1001)], ids=str)
def test_gpu_nonzero(shape, dtype):
    x = (values(*shape) > np.array([-9, 0, 6])[:, None, None]).astype(dtype)
    assert_gpu_matches_cpu(jax.vmap(lambda x: (jk.nonzero(x, size=20_000), jk.flatnonzero(x))), x)


def test_gpu_nonzero_with_a_large_result():
    """Many rows make long spans, which several warps then share."""
    rng = np.random.default_rng(2)
    density = np.linspace(0, 1.1, 1601, dtype=np.float32)[:, None]
    x = rng.random((1601, 80_003), np.float32) < density
    assert_gpu_matches_cpu(jax.vmap(partial(jk.flatnonzero, size=70_001)), x)


@pytest.mark.parametrize("row", [1, 3, 64, 2101])
def test_gpu_index_select(row):
    assert_gpu_matches_cpu(jk.index_select, values(50, row, dtype=BF16), ids(301, 50, "uniform"))


def test_gpu_gather_from_shared_memory():
    assert_gpu_matches_cpu(
        partial(jk.gather, axis=1), values(200, 99), ids((200, 2049), 99, "uniform")
    )


@pytest.mark.parametrize(
    ("batch", "count", "length"),
    [(1, 100, 70_000), (1, 9001, 300), (1, 60_001, 2**20), (3, 7001, 900), (1, 2_500_003, 200)],
)
def test_gpu_sort(batch, count, length):
    assert_gpu_matches_cpu(
        jax.vmap(partial(jk.group_by, num_segments=length)), ids((batch, count), length)
    )


@pytest.mark.parametrize("op", ["add", "max", "set"])
@pytest.mark.parametrize(
    ("count", "length", "row", "dtype"),
    [
        (700, 900, 3, np.float32),
        (9001, 50, 24, BF16),
        (19_001, 50, 1, np.float32),
        (9001, 9000, 2, np.int32),
        (9001, 50, 2, np.int32),
        (19_001, 50, 24, BF16),
        (19_001, 5000, 40, BF16),
        (17_001, 80_000, 5, BF16),
    ],
    ids=str,
)
def test_gpu_updates(op, count, length, row, dtype):
    arrays = values(length, row, dtype=dtype), ids(count, length), values(count, row, dtype=dtype)
    assert_gpu_matches_cpu(getattr(jk, f"index_{op}"), *arrays)


@pytest.mark.parametrize(("count", "skew"), [(333, "uniform"), (899, "uniform"), (333, "half")])
def test_gpu_scatter_in_shared_memory(count, skew):
    arrays = values(70, 300), ids((70, count), 300, skew), values(70, count)
    assert_gpu_matches_cpu(partial(jk.scatter_add, axis=1), *arrays)


@pytest.mark.parametrize(
    ("shape", "length", "dtype", "skew"),
    [
        ((1, 2**21 + 3, 1), 2039 * 1024, np.float32, "uniform"),
        ((1, 2**19 + 3, 3), 30_001, BF16, "uniform"),
        ((3, 200_003, 4), 100_001, np.float32, "uniform"),
        ((1, 2**19 + 3, 2), 30_001, np.float32, "half"),
    ],
    ids=str,
)
def test_gpu_sum_in_buckets(shape, length, dtype, skew):
    outer, count, row = shape
    arrays = values(outer, length, row, dtype=dtype), ids(count, length, skew)
    assert_gpu_matches_cpu(partial(jk.index_add, axis=1), *arrays, values(*shape, dtype=dtype))


@pytest.mark.parametrize(("row", "dtype"), [(1, BF16), (4, np.float32), (33, np.float32)], ids=str)
@pytest.mark.parametrize("length", [99, 9999])
def test_gpu_sorted_ids(row, dtype, length):
    total = partial(jk.segment_sum, num_segments=length, indices_are_sorted=True)
    assert_gpu_matches_cpu(total, values(20_001, row, dtype=dtype), np.sort(ids(20_001, length)))


@pytest.mark.parametrize("function", [jk.segment_softmax, jk.segment_logsumexp])
def test_gpu_softmax(function):
    arrays = values(20_001, 4), ids(20_001, 999)
    expected = function(*jax.device_put(arrays, jax.devices("cpu")[0]), 999)
    np.testing.assert_allclose(function(*arrays, 999), expected, 2e-6)


def test_gpu_gather_sum_of_many_edges():
    def totals(x, weights, sources, targets):
        ends = targets, jk.group_by(targets, 5000)
        return [
            jk.gather_sum(x, sources, t, 5000, weights=w) for t in ends for w in (None, weights)
        ]

    edges = 2**20 + 3
    assert_gpu_matches_cpu(
        totals, values(60, 4), values(edges), ids(edges, 60, "uniform"), ids(edges, 5000)
    )


@pytest.mark.parametrize("width", [1, 7, 72])
@pytest.mark.parametrize("edges", [3001, 17_001])
def test_gpu_gather_sum_and_gradients(width, edges):
    def forward_and_back(x, weights, sources, targets):
        groups = jk.group_by(targets, 40)
        result, pull_back = jax.vjp(
            lambda x, w: jk.gather_sum(x, sources, groups, weights=w), x, weights
        )
        return result, pull_back(result), jk.gather_sum(x, sources, groups)

    assert_gpu_matches_cpu(
        forward_and_back,
        values(60, 2, width),
        values(edges, 2),
        ids(edges, 60, "uniform"),
        ids(edges, 40),
    )


@pytest.mark.parametrize("cols", [5, 1001])
def test_gpu_dense(cols):
    def dense(x, offset):
        window = {"rows": 7, "cols": cols, "dst_stride": cols, "src_stride": cols}
        return (
            jk.fill(cols, x[0, 0]),
            jk.triu(x, offset),
            jk.copy2d(x, x, **window, src_offset=offset),
        )

    x = values(3, 7, cols, dtype=BF16)
    assert_gpu_matches_cpu(jax.vmap(dense), x, np.int32([-3, 0, 3]))
    assert_gpu_matches_cpu(jk.tril, x)


@pytest.mark.parametrize("row", [1, 8, 16])
def test_gpu_tampered_groups_and_false_claims_stay_inside_the_buffers(row):
    data, segments = values(19_001, row), ids(19_001, 50)
    groups = jax.tree.map(
        lambda leaf: ids(leaf.shape, 25_000, "uniform"), jk.group_by(segments, 50)
    )
    results = [
        jk.segment_sum(data, groups),
        jk.index_set(data[:50], groups, data),
        jk.gather_sum(data, segments, groups),
        jk.segment_sum(data, segments, 50, indices_are_sorted=True),
    ]
    assert [result.block_until_ready().shape for result in results] == [(50, row)] * 4
    assert_gpu_matches_cpu(partial(jk.segment_sum, num_segments=50), data, segments)
