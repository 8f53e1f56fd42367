"""Offsets past 2^31 and 2^32. Each test needs up to 14 GB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("platform")]

ROWS, COLS = 2**16 + 2, 2**16


def marked(shape, ids, values, dtype=np.uint8):
    return jax.jit(lambda: jk.index_set(jk.fill(shape, 0, dtype), ids, values))()


def test_flatnonzero(x64):
    found = jk.flatnonzero(marked(2**31 + 8, 2**31 + 7, True, bool), size=2)
    assert (found.indices.tolist(), int(found.count)) == ([2147483655, 2**31 + 8], 1)


@pytest.mark.parametrize("gap", [1, 2, 3, 5])
def test_flatnonzero_with_a_large_result(gap):
    count = 2**28 + 2**24
    mask = jax.jit(lambda: jnp.arange(count) % gap == 0)()
    found = jk.flatnonzero(mask, size=count // gap).indices
    assert jax.jit(lambda found: (found == gap * jnp.arange(len(found))).all())(found)


def test_nonzero_coordinates(x64):
    found = jk.nonzero(marked((ROWS, COLS), ROWS - 1, 1), size=COLS)
    assert found.indices[-1].tolist() == [ROWS - 1, COLS - 1] and found.count == COLS


def test_fill():
    x = jk.fill((ROWS, COLS), 7, np.uint8)
    assert x.min() == x.max() == 7


def test_index_select_rows():
    x = marked((ROWS, COLS), ROWS - 1, 9)
    assert jk.index_select(x, np.array([ROWS - 1, 1]))[:, -1].tolist() == [9, 0]
    assert jk.index_select(x, np.arange(ROWS)[::-1]).max(1)[np.array([0, 1, -2, -1])].tolist() == [
        9,
        0,
        0,
        0,
    ]


def test_one_axis_longer_than_32_bits(x64):
    ids = np.array([1, 2**32 - 2, 2**32 + 1, 2**32 + 1])
    add = jax.jit(jk.index_add, donate_argnums=0)
    x = add(marked(2**32 + 8, ids, np.uint8([1, 2, 3, 4])), ids, np.uint8([10, 20, 30, 40]))
    assert jk.index_select(x, ids).tolist() == [11, 22, 74, 74]
    assert jk.flatnonzero(x, size=3).count == 3


def test_copy2d():
    src = marked((ROWS, COLS), ROWS - 1, 9)
    window = {"rows": ROWS, "cols": COLS - 1, "dst_stride": COLS, "src_stride": COLS}
    result = jk.copy2d(jnp.zeros_like(src), src, **window, dst_offset=1)
    assert result[-1, :2].tolist() == [0, 9] and result[:-1].max() == 0
    tail = jk.copy2d(
        jnp.zeros(2, np.uint8),
        src,
        rows=1,
        cols=2,
        dst_stride=2,
        src_stride=2,
        src_offset=src.size - 2,
    )
    assert tail.tolist() == [9, 9]


def test_tril():
    result = jk.tril(jk.fill((ROWS, COLS), 1, np.uint8), -3)
    assert result[-1, -2:].tolist() == [1, 0] and result[:3].max() == 0


def test_complex_sum_of_wide_odd_rows():
    result = jk.segment_sum(jk.fill((4097, 20_001), 1 + 2j), np.zeros(4097, int), 2)
    assert (result[0] == 4097 + 8194j).all() and not result[1].any()
