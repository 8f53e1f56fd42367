"""The bits depend on neither the instruction set, nor the thread count, nor concurrent callers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import oracles
import pytest
from operations import OPERATIONS, assert_matches
from oracles import BF16, ids_of_lengths, random_ids, random_values

import jaxkern as jk
from jaxkern import _native

# Each is several tasks' worth of work, in rows that no vector width divides.
WIDE = {"n": 301, "e": 9001, "f": 37, "g": 2}
NARROW = {"n": 3001, "e": 120_001, "f": 1, "g": 3}
DENSE = {"n": 701, "e": 1301, "f": 3, "g": 1027}
THREADS = [1, 2, 3, 7, 64]


@pytest.fixture(autouse=True)
def restored():
    active = _native.cpu.instruction_set()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    _native.cpu.use_instruction_set(active)
    _native.cpu.use_threads(0)


def on_host(function, *arguments):
    """Waits, since a call that is still running would see the next setting."""
    return jax.tree.map(np.array, function(*arguments))


def assert_always(expected, function, *arguments):
    """Every thread count and every instruction set, the latter also on several threads."""
    names = _native.cpu.instruction_sets()
    for name, threads in [*((names[-1], n) for n in THREADS), *((n, 5) for n in names[:-1])]:
        assert _native.cpu.use_instruction_set(name)
        _native.cpu.use_threads(threads)
        assert_matches(on_host(function, *arguments), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_and_gradient(name):
    operation, rng = OPERATIONS[name], np.random.default_rng(0)
    cases = [(WIDE, BF16, "half"), (NARROW, np.float32, "zipf")]
    if not {"ids", "mask"} & set(operation.axes) or "nonzero" in name:
        cases = [({**DENSE, "n": 100_003} if name == "fill" else DENSE, BF16, "uniform")]
    for sizes, dtype, skew in cases:
        arguments = operation.draw(rng, sizes, dtype, skew)
        inputs = jax.device_put((arguments, operation.cotangent(rng, sizes["n"], arguments)))
        function = jax.jit(partial(operation.with_gradients, sizes["n"]))
        _native.cpu.use_instruction_set("baseline")
        _native.cpu.use_threads(1)
        assert_always(on_host(function, *inputs), function, *inputs)


@pytest.mark.parametrize("dtype", [*oracles.FLOATS, np.int8, np.uint64], ids=np.dtype)
@pytest.mark.parametrize("op", ["add", "min", "max"])
def test_reductions_of_special_values_against_the_oracle(op, dtype, x64):
    rng = np.random.default_rng(0)
    data, ids = random_values(rng, (9001, 35), dtype), random_ids(rng, 9001, 40, "half")
    if dtype in oracles.FLOATS:
        data[:, 0] = rng.choice([0.0, -0.0], len(data))
        data[:, 1] = np.arange(len(data)) % 3 * jax.numpy.finfo(dtype).smallest_subnormal
        data[::1000, 2:5] = np.nan, np.inf, -np.inf
    function = {"add": jk.segment_sum, "min": jk.segment_min, "max": jk.segment_max}[op]
    assert_always(oracles.segment_reduce(op, data, ids, 40), function, data, ids, 40)


@pytest.mark.parametrize("dtype", [bool, *oracles.FLOATS, np.int16, np.complex64], ids=np.dtype)
def test_nonzero_against_the_oracle(dtype, x64):
    rng = np.random.default_rng(0)
    density = np.repeat([0, 0.01, 0.5, 1], 100_003)
    x = random_values(rng, density.shape, dtype) * (rng.random(density.shape) < density)
    x = x.astype(dtype).reshape(4, -1)
    for size in 1001, x.size:
        indices, count = oracles.nonzero(x, size)
        assert_always((indices, np.int64(count)), lambda x, n=size: tuple(jk.nonzero(x, size=n)), x)


@pytest.mark.parametrize("dtype", [BF16, np.float32, np.float64], ids=np.dtype)
@pytest.mark.parametrize("row", [1, 2, 3, 4])
def test_narrow_sums_around_every_level_of_runs(row, dtype, x64):
    rng = np.random.default_rng(0)
    lengths = [0, 1, 63, 64, 65, 128, 4032, 4033, 4095, 4096, 4097, 4160, 0, 262_144, 262_145]
    ids = ids_of_lengths(rng, lengths)
    x, updates = (random_values(rng, (2, n, row), dtype) for n in (len(lengths), len(ids)))
    expected = oracles.index_update("add", x, ids, updates, axis=1)
    assert_always(expected, partial(jk.index_add, axis=1), x, ids, updates)


@pytest.mark.parametrize("row", [1, 3])
def test_narrow_sums_where_every_segment_has_a_full_run_and_a_rest(row):
    rng = np.random.default_rng(0)
    ids = ids_of_lengths(rng, [65] * 500)
    data = random_values(rng, (len(ids), row), np.float32)
    assert_always(oracles.segment_reduce("add", data, ids, 500), jk.segment_sum, data, ids, 500)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("row", [1, 3, 40])
def test_sums_keep_the_bits_of_rows_without_updates(row, deterministic):
    signalling_nans = np.full((50, row), 0x7F800001, np.uint32)
    ids, updates = np.zeros(1000, np.int32), np.ones((1000, row), np.float32)
    result = jk.index_add(
        signalling_nans.view(np.float32), ids, updates, deterministic=deterministic
    )
    np.testing.assert_array_equal(np.asarray(result).view(np.uint32)[1:], signalling_nans[1:])


@pytest.mark.parametrize("first", [-1, 0])
@pytest.mark.parametrize("length", [100, 20_000])
@pytest.mark.parametrize("row", [1, 2, 3, 4])
def test_narrow_sums_in_any_order_add_one_update_at_a_time(row, length, first):
    rng = np.random.default_rng(0)
    ids = random_ids(rng, 30_001, length)
    ids[0] = first
    x, updates = (random_values(rng, (3, n, row), np.float32) for n in (length, len(ids)))
    expected, valid = x.copy(), (ids >= 0) & (ids < length)
    np.add.at(expected, (slice(None), ids[valid]), updates[:, valid])
    assert_always(expected, partial(jk.index_add, axis=1, deterministic=False), x, ids, updates)


@pytest.mark.parametrize("dtype", [np.int8, BF16, np.float32], ids=np.dtype)
@pytest.mark.parametrize("op", ["add", "min", "set"])
@pytest.mark.parametrize("row", [3, 16, 127, 2 * 2048 + 1])
def test_updates_of_rows_across_tiles_slabs_and_windows(row, op, dtype):
    rng = np.random.default_rng(0)
    ids = random_ids(rng, 1301, 90, "half")
    x, updates = (random_values(rng, (2, n, row), dtype) for n in (90, len(ids)))
    expected = oracles.index_update(op, x, ids, updates, axis=1)
    assert_always(expected, partial(getattr(jk, f"index_{op}"), axis=1), x, ids, updates)


def test_weighted_heads_across_windows():
    rng = np.random.default_rng(0)
    x, weights = (random_values(rng, shape, np.float32) for shape in ((300, 3, 21), (9001, 3)))
    sources, targets = random_ids(rng, 9001, 300), random_ids(rng, 9001, 200, "zipf")
    expected = oracles.gather_sum(x, sources, targets, 200, weights)
    assert_always(expected, partial(jk.gather_sum, weights=weights), x, sources, targets, 200)


@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("skew", ["uniform", "half", "padding"])
def test_groups_are_a_stable_sort(skew, index, x64):
    ids = random_ids(np.random.default_rng(0), 150_001, 3001, skew).astype(index)
    order = np.argsort(np.where((ids >= 0) & (ids < 3001), ids, 3001), kind="stable")
    assert_always(order.astype(np.int32), lambda ids: jk.group_by(ids, 3001).order, ids)


@pytest.mark.parametrize("row", [1, 3, 16, 1025])
def test_index_select_against_the_oracle(row):
    rng = np.random.default_rng(0)
    x, ids = random_values(rng, (100, row), np.float32), random_ids(rng, 3001, 100)
    assert_always(
        oracles.index_select(x, ids, 0, 7), partial(jk.index_select, fill_value=7), x, ids
    )


@pytest.mark.parametrize("row", [3, 5, 7, 9, 15, 17, 31, 33])
def test_short_rows_of_odd_sizes_are_copied_whole(row):
    rng = np.random.default_rng(0)
    x, updates = (random_values(rng, (n, row), np.int8) for n in (100, 301))
    ids = random_ids(rng, 301, 100)
    assert_always(oracles.index_select(x, ids, 0, 0), jk.index_select, x, ids)
    assert_always(oracles.index_update("set", x, ids, updates), jk.index_set, x, ids, updates)


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128], ids=np.dtype)
@pytest.mark.parametrize("cols", [4, 128, 1027])
def test_dense_writes_across_stretches(cols, dtype, x64):
    x = random_values(np.random.default_rng(0), (2, 301, cols), dtype)
    for k in -150, 0, 700:
        for function, upper in (jk.tril, False), (jk.triu, True):
            expected = oracles.triangle(x, k, upper, 7)
            assert_always(expected, partial(function, fill_value=7), x, k)
    values = x[0, :3, 0]
    expected = np.repeat(values[:, None], 301 * cols, axis=1)
    assert_always(expected, jax.vmap(partial(jk.fill, 301 * cols)), values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=np.dtype)
@pytest.mark.parametrize("row", [3, 8, 131])
def test_a_softmax_column_has_the_same_bits_in_rows_of_any_width(row, dtype, x64):
    rng = np.random.default_rng(0)
    data, ids = random_values(rng, (5001, row), dtype), random_ids(rng, 5001, 300, "half")
    columns = [on_host(jk.segment_softmax, column, ids, 300) for column in data.T]
    terms = np.exp(data.astype(float))
    totals = oracles.index_select(oracles.segment_reduce("add", terms, ids, 300), ids, 0, np.inf)
    np.testing.assert_allclose(np.stack(columns, 1), terms / totals, rtol=1e-5)
    assert_always(np.stack(columns, 1), jk.segment_softmax, data, ids, 300)


def test_an_unknown_instruction_set_is_refused():
    active = _native.cpu.instruction_set()
    assert not _native.cpu.use_instruction_set("mmx")
    assert _native.cpu.instruction_set() == active


def test_sixteen_threads_at_once():
    device, rng, jobs = jax.devices("cpu")[0], np.random.default_rng(0), []
    for name in "index_add", "gather_sum weighted", "segment_max", "compress":
        operation = OPERATIONS[name]
        function = jax.jit(partial(operation.with_gradients, WIDE["n"]))
        for _ in range(4):
            arguments = operation.draw(rng, WIDE, skew="half")
            cotangent = operation.cotangent(rng, WIDE["n"], arguments)
            inputs = jax.device_put((arguments, cotangent), device)
            jobs.append((function, inputs, on_host(function, *inputs)))
    _native.cpu.use_threads(16)
    start = threading.Barrier(len(jobs))

    def work(function, inputs, expected):
        start.wait()
        for _ in range(5):
            assert_matches(on_host(function, *inputs), expected)

    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(work, *job) for job in jobs]:
            future.result()
