"""A replayed CUDA graph skips the handlers' host code, so no result may depend on that code.

On the CPU the same programs run without graphs.
"""

from functools import partial

import jax
import numpy as np
import pytest
from operations import OPERATIONS
from oracles import assert_same_bits, random_ids, random_values, segment_reduce

import jaxkern as jk

# Small inputs take kernels of their own.
SMALL = {"n": 5, "e": 70, "f": 3, "g": 4}
LARGE = {"n": 20, "e": 20_000, "f": 2, "g": 2}
SKEWS = ["uniform", "equal", "padding", "zipf", "half", "uniform"]


def captured(function, platform):
    options = {"xla_gpu_graph_min_graph_size": 1} if platform == "gpu" else None
    return jax.jit(function, compiler_options=options)


@pytest.mark.parametrize("name", OPERATIONS)
def test_changing_inputs_in_a_loop(name, platform):
    for sizes in [SMALL, LARGE] if platform == "gpu" else [SMALL]:
        replay(OPERATIONS[name], sizes, platform)


def replay(operation, sizes, platform):
    n, rng = sizes["n"], np.random.default_rng(0)
    loop = captured(partial(jax.lax.map, lambda e: operation.with_gradients(n, *e)), platform)
    cotangent = operation.cotangent(rng, n, operation.draw(rng, sizes))
    # The first call may only warm up, and the second record.
    for skews in zip(SKEWS[::2], SKEWS[1::2], strict=True):
        entries = [(operation.draw(rng, sizes, skew=skew), cotangent) for skew in skews]
        results = loop(jax.tree.map(lambda *each: np.stack(each), *entries))
        for i, entry in enumerate(entries):
            operation.verify(jax.tree.map(lambda x, i=i: np.asarray(x)[i], results), n, *entry)


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_carried_table_and_moving_indices(deterministic, platform):
    def steps(table, ids):
        def step(i, table):
            return jk.index_add(table, ids + i, 1.0, deterministic=deterministic)

        return jax.lax.fori_loop(0, 9, step, table)

    loop, rng = captured(steps, platform), np.random.default_rng(0)
    table, expected = np.zeros(50, np.float32), np.zeros(50)
    for _ in range(4):
        ids = rng.integers(0, 50, 3000, np.int32)
        table = loop(table, ids)
        expected += np.bincount((ids[:, None] + np.arange(9)).ravel(), minlength=50)[:50]
        np.testing.assert_array_equal(table, expected)


def test_a_narrow_sum_chooses_its_way_anew_on_every_call(platform):
    """The GPU sums even ids in buckets, and finds out on the device whether they are."""
    rng, count, segments = np.random.default_rng(0), 2**19, 30_000
    total = captured(partial(jk.segment_sum, num_segments=segments), platform)
    data = random_values(rng, count, np.float32)
    for skew in ["uniform", "half", "uniform", "zipf", "uniform"]:
        ids = random_ids(rng, count, segments, skew)
        assert_same_bits(total(data, ids), segment_reduce("add", data, ids, segments))


def test_mode_raise_is_checked_on_every_call(platform):
    read, x = captured(partial(jk.index_select, mode="raise"), platform), np.arange(4.0)
    for index in range(4):
        assert read(x, np.array([index])).tolist() == [index]
    with pytest.raises(jax.errors.JaxRuntimeError, match="index 4 at position 0"):
        read(x, np.array([4])).block_until_ready()
    assert read(x, np.array([1])).tolist() == [1]
