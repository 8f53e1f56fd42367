"""What is measured: each case gives the same computation in jaxkern, stock JAX and PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxkern as jk
from benchmarks.inputs import VOCABULARY, Inputs

K, M = 2**10, 2**20
F32, BF16 = np.dtype(np.float32), np.dtype(jnp.bfloat16)


@dataclass(frozen=True)
class Work:
    args: tuple[Any, ...]
    ours: Callable[..., Array]
    stock: Callable[..., Array]
    # Takes the torch module and the same arguments.
    torch: Callable[..., Any] | None = None
    # The same for CuPy.
    cupy: Callable[..., Any] | None = None
    # The fewest bytes that must move, if that is not every argument and the result once each.
    traffic: int | None = None
    # Arguments for `ours`, where they differ: ids that are already grouped.
    our_args: tuple[Any, ...] | None = None
    # It sums floats, so the peers have a deterministic mode worth timing.
    sums: bool = False
    # `ours` updates its first argument, which is donated.
    in_place: bool = False
    # Above 1, time is taken per step of a compiled loop, where launches cost more than bytes.
    steps: int = 1


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[Inputs], Work]
    gpu: float | None  # The target speed-up over stock JAX on an H200.
    cpu: float | None = 1  # The same on two cores.


def flatnonzero(inputs: Inputs, count: int, density: float, dtype: Any = bool) -> Work:
    x = inputs.mask(inputs.rows(count), density=density).astype(dtype)
    size = int(jnp.count_nonzero(x))
    return Work(
        (x,),
        lambda x: jk.flatnonzero(x, size=size).indices,
        lambda x: jnp.flatnonzero(x, size=size),
        lambda torch, x: torch.nonzero(x),
        lambda cupy, x: cupy.flatnonzero(x),
    )


def nonzero_2d(inputs: Inputs) -> Work:
    x = inputs.mask(inputs.rows(8 * K), 8 * K + inputs.odd, density=0.1)
    size = int(jnp.count_nonzero(x))
    return Work(
        (x,),
        lambda x: jk.nonzero(x, size=size).indices,
        lambda x: jnp.argwhere(x, size=size),
        lambda torch, x: torch.nonzero(x),
        lambda cupy, x: cupy.argwhere(x),
    )


def batched_flatnonzero(inputs: Inputs) -> Work:
    x = inputs.mask(inputs.rows(256), 256 * K + inputs.odd, density=0.1)
    size = int(jnp.count_nonzero(x, axis=1).max())
    return Work(
        (x,),
        jax.vmap(lambda x: jk.flatnonzero(x, size=size, fill_value=0).indices),
        jax.vmap(lambda x: jnp.flatnonzero(x, size=size)),
    )


def compress(inputs: Inputs) -> Work:
    rows = inputs.rows(4 * M)
    mask = inputs.mask(rows, density=0.5)
    size = int(jnp.count_nonzero(mask))
    return Work(
        (mask, inputs.values(rows, 16)),
        lambda mask, x: jk.compress(mask, x, size=size).values,
        lambda mask, x: jnp.compress(mask, x, axis=0, size=size),
        lambda torch, mask, x: x[mask],
        traffic=rows + 2 * size * 64,
    )


def index_select(inputs: Inputs, count: int, length: int, *row: int, dtype: Any = F32) -> Work:
    x = inputs.values(inputs.rows(length), *row, dtype=dtype)
    return Work(
        (x, inputs.ids(inputs.rows(count), len(x))),
        jk.index_select,
        partial(jnp.take, axis=0),
        lambda torch, x, ids: torch.index_select(x, 0, ids),
    )


def per_element(inputs: Inputs, op: str, skew: str = "uniform") -> Work:
    rows, cols = inputs.rows(8 * K), 8 * K - 3 * inputs.odd
    x, ids = inputs.values(rows, cols), inputs.ids(rows * cols, cols, skew).reshape(rows, cols)
    if op == "get":
        ours, stock = partial(jk.gather, axis=1), partial(jnp.take_along_axis, axis=1)
        return Work((x, ids), ours, stock, lambda torch, x, ids: torch.gather(x, 1, ids))
    # Stock JAX may keep any of several overwrites of a cell, so they are made equal.
    updates = ids.astype(F32) if op == "set" else x[::-1]

    def in_torch(torch: Any, x: Any, ids: Any, updates: Any) -> Any:
        if op in ("add", "set"):
            return (x.scatter_add if op == "add" else x.scatter)(1, ids, updates)
        return x.scatter_reduce(1, ids, updates, f"a{op}")

    return Work(
        (x, ids, updates),
        partial(getattr(jk, f"scatter_{op}"), axis=1),
        jax.vmap(lambda x, ids, updates: getattr(x.at[ids], op)(updates)),
        in_torch,
        sums=op == "add",
    )


def index_update(inputs: Inputs, op: str, count: int = M, length: int = M, row: int = 64) -> Work:
    x = inputs.values(inputs.rows(length), row)
    ids = inputs.ids(inputs.rows(count), len(x))
    updates = x[ids] + 1 if op == "set" else inputs.values(len(ids), row)[::-1]
    return Work(
        (x, ids, updates),
        getattr(jk, f"index_{op}"),
        lambda x, ids, updates: getattr(x.at[ids], op)(updates),
        sums=op == "add",
    )


def embedding_gradient(inputs: Inputs, dtype: Any, stock_dtype: Any) -> Work:
    tokens = inputs.tokens(inputs.rows(256 * K))

    def gradient(take: Callable[[Array, Array], Array], ct: Array, tokens: Array) -> Array:
        table = jax.ShapeDtypeStruct((VOCABULARY, 768), ct.dtype)
        return jax.linear_transpose(lambda table: take(table, tokens), table)(ct)[0]

    def stock(ct: Array, tokens: Array) -> Array:
        wide = ct.astype(jnp.promote_types(ct.dtype, stock_dtype))
        return gradient(partial(jnp.take, axis=0), wide, tokens).astype(ct.dtype)

    return Work(
        (inputs.values(len(tokens), 768, dtype=dtype), tokens),
        partial(gradient, jk.index_select),
        stock,
        lambda torch, ct, tokens: torch.ops.aten.embedding_dense_backward(
            ct, tokens, VOCABULARY, -1, False
        ),
        sums=True,
    )


def _stock_softmax(data: Array, ids: Array, count: int) -> Array:
    terms = jnp.exp(data - jax.ops.segment_max(data, ids, count)[ids])
    return terms / jax.ops.segment_sum(terms, ids, count)[ids]


def segments(
    inputs: Inputs,
    op: str,
    count: int,
    length: int,
    *row: int,
    dtype: Any = F32,
    skew: str = "uniform",
    grouped: bool = False,
    deterministic: bool = True,
) -> Work:
    length = inputs.rows(length) if length > K else length
    data = inputs.values(inputs.rows(count), *row, dtype=dtype)
    ids, flag = inputs.ids(len(data), length, skew), skew == "sorted"

    def stock(data: Array, ids: Array) -> Array:
        if op == "softmax":
            return _stock_softmax(data, ids, length)
        return getattr(jax.ops, f"segment_{op}")(data, ids, length, indices_are_sorted=flag)

    def in_torch(torch: Any, data: Any, ids: Any) -> Any:
        if op == "sum":
            return data.new_zeros(length, *row).index_add_(0, ids, data)
        start = data.new_full((length, *row), -np.inf)
        return start.scatter_reduce_(0, ids[:, None].expand_as(data), data, "amax")

    options = {"num_segments": length, "indices_are_sorted": flag, "deterministic": deterministic}
    return Work(
        (data, ids),
        partial(getattr(jk, f"segment_{op}"), **options),
        stock,
        None if op == "softmax" else in_torch,
        our_args=(data, jk.group_by(ids, length)) if grouped else None,
        sums=op != "max" and deterministic,
    )


def gather_sum(inputs: Inputs, graph: str | None, row: int, dtype: Any, grouped: bool) -> Work:
    if graph is None:
        nodes, edges = inputs.rows(256 * K), inputs.rows(4 * M)
        sources, targets = inputs.ids(edges, nodes, seed=2), inputs.ids(edges, nodes)
    else:
        sources, targets, nodes = inputs.graph(graph)
    x = inputs.values(nodes, row, dtype=dtype)
    return Work(
        (x, sources, targets),
        partial(jk.gather_sum, num_segments=nodes),
        lambda x, sources, targets: jax.ops.segment_sum(x[sources], targets, nodes),
        lambda torch, x, sources, targets: torch.zeros_like(x).index_add_(0, targets, x[sources]),
        our_args=(x, sources, jk.group_by(targets, nodes)) if grouped else None,
        sums=True,
    )


def triangle(inputs: Inputs, name: str, dtype: Any, count: int = 64, side: int = 2 * K) -> Work:
    x = inputs.values(inputs.rows(count), side - inputs.odd, side - inputs.odd, dtype=dtype)
    return Work(
        (x,),
        getattr(jk, name),
        getattr(jnp, name),
        lambda torch, x: getattr(torch, name)(x),
        traffic=x.nbytes * 3 // 2,
    )


def fill(inputs: Inputs) -> Work:
    count = inputs.rows(256 * M)
    return Work(
        (jnp.float32(1.5),),
        partial(jk.fill, count),
        partial(jnp.full, count),
        lambda torch, value: torch.full((count,), 1.5, device=value.device),
    )


def join(inputs: Inputs, rows: int = 64 * K, cols: int = 1001) -> Work:
    left = inputs.values(inputs.rows(rows), cols, dtype=BF16)
    copy = partial(jk.copy2d, rows=len(left), cols=cols, dst_stride=2 * cols, src_stride=cols)
    return Work(
        (jnp.zeros((len(left), 2 * cols), BF16), left, -left),
        lambda dst, left, right: copy(copy(dst, left), right, dst_offset=cols),
        lambda dst, left, right: jnp.concatenate([left, right], axis=1),
        lambda torch, dst, left, right: torch.cat([left, right], 1),
        traffic=4 * left.nbytes,
        in_place=True,
    )


def case(
    name: str, make: Any, *args: Any, gpu: float | None, cpu: float | None = 1, **options: Any
) -> Case:
    return Case(name, lambda inputs: make(inputs, *args, **options), gpu, cpu)


def _small(name: str, make: Any, *args: Any, gpu: float = 0.5, **options: Any) -> Case:
    def looped(inputs: Inputs) -> Work:
        work = make(replace(inputs, shrink=1), *args, **options)
        return replace(
            work, steps=max(1000 // inputs.shrink, 2), torch=None, cupy=None, in_place=False
        )

    return Case(f"in a loop: {name}", looped, gpu, None)


_WIDE = ("sum", 4 * M, 256 * K, 64)
_SCALARS = ("sum", 16 * M, M)
_TRIPLES = ("sum", 16 * M, 256 * K, 3)

CASES = [
    case("flatnonzero, 2^28 bool, 1%", flatnonzero, 256 * M, 0.01, gpu=75, cpu=50),
    case("flatnonzero, 2^28 bool, 50%", flatnonzero, 256 * M, 0.5, gpu=12, cpu=20),
    case("flatnonzero, 2^26 f32, 10%", flatnonzero, 64 * M, 0.1, F32, gpu=9),
    case("nonzero, 8192 x 8192, 10%", nonzero_2d, gpu=8, cpu=15),
    case("vmap flatnonzero, 256 x 2^18, 10%", batched_flatnonzero, gpu=10, cpu=20),
    case("compress, 4M x 16 f32, 50%", compress, gpu=10, cpu=8),
    case("index_select, 2M of 1M x 128 f32", index_select, 2 * M, M, 128, gpu=1),
    case(
        "index_select, 256k of 50257 x 768 bf16",
        index_select,
        256 * K,
        VOCABULARY,
        768,
        dtype=BF16,
        gpu=1.5,
    ),
    case("index_select, 16M scalars", index_select, 16 * M, 16 * M, gpu=1),
    case("index_select, 16M of 256k x 3", index_select, 16 * M, 256 * K, 3, gpu=1.2),
    case("gather, 8192 x 8192 f32", per_element, "get", gpu=1.5),
    case("scatter_add, 8192 x 8192 f32", per_element, "add", gpu=1.5),
    *(
        case(f"scatter_{op}, 8192 x 8192 f32", per_element, op, gpu=None)
        for op in ("min", "max", "set")
    ),
    *(
        case(f"index_{op}, 1M x 64 f32 into 1M", index_update, op, gpu=None)
        for op in ("add", "min", "max", "set")
    ),
    case("embedding gradient, 256k x 768 bf16", embedding_gradient, BF16, BF16, gpu=1000),
    case("embedding gradient, bf16, stock cast to f32", embedding_gradient, BF16, F32, gpu=3),
    case("embedding gradient, f32", embedding_gradient, F32, F32, gpu=2.2),
    case("sum, 4M x 64 f32", segments, *_WIDE, gpu=1.7),
    case("sum, 4M x 64 f32, grouped", segments, *_WIDE, grouped=True, gpu=2.6),
    case("sum, 4M x 64 f32, sorted", segments, *_WIDE, skew="sorted", gpu=1.2),
    case("sum, 4M x 64 f32, Zipf", segments, *_WIDE, skew="zipf", gpu=4),
    case("sum, 4M x 64 f32, half on one node", segments, *_WIDE, skew="half", gpu=20),
    case("sum, 4M x 128 bf16", segments, "sum", 4 * M, 256 * K, 128, dtype=BF16, gpu=8.5, cpu=2),
    case("sum, 1M x 128 f32 into 128, sorted", segments, "sum", M, 128, 128, skew="sorted", gpu=6),
    case("sum, 16M scalars into 256", segments, "sum", 16 * M, 256, gpu=15, cpu=0.5),
    case("sum, 16M scalars into 1M", segments, *_SCALARS, gpu=0.5, cpu=0.5),
    case("sum, 16M x 3 f32 into 256k", segments, *_TRIPLES, gpu=0.5),
    case("sum, 16M scalars into 1M, any order", segments, *_SCALARS, deterministic=False, gpu=1),
    case("sum, 16M x 3 f32 into 256k, any order", segments, *_TRIPLES, deterministic=False, gpu=1),
    case("max, 4M x 64 f32", segments, "max", 4 * M, 256 * K, 64, gpu=2.5),
    case("max, 4M x 128 bf16", segments, "max", 4 * M, 256 * K, 128, dtype=BF16, gpu=8, cpu=2),
    case("softmax, 4M x 8 f32", segments, "softmax", 4 * M, 256 * K, 8, gpu=1),
    case("softmax, 4M x 8 f32, Zipf", segments, "softmax", 4 * M, 256 * K, 8, skew="zipf", gpu=2),
    case("gather_sum, 4M edges x 64 f32", gather_sum, None, 64, F32, False, gpu=1.7, cpu=6),
    case("gather_sum, 4M edges x 64 f32, grouped", gather_sum, None, 64, F32, True, gpu=3.5, cpu=6),
    case("gather_sum, WordNet x 128 f32, grouped", gather_sum, "wordnet", 128, F32, True, gpu=1.4),
    case("gather_sum, WordNet x 128 bf16, grouped", gather_sum, "wordnet", 128, BF16, True, gpu=35),
    case("tril, 64 x 2048 x 2048 f32", triangle, "tril", F32, gpu=1.25),
    case("tril, 64 x 2048 x 2048 bf16", triangle, "tril", BF16, gpu=1.5),
    case("triu, 64 x 2048 x 2048 f32", triangle, "triu", F32, gpu=None),
    case("fill, 1 GiB", fill, gpu=1.3),
    case("copy2d, joining two 65536 x 1001 bf16", join, gpu=2),
    _small("flatnonzero, 2^16", flatnonzero, 64 * K, 0.1, gpu=1),
    _small("index_select, 1k of 4k x 64", index_select, K, 4 * K, 64),
    _small("index_add, 64 rows into 4k x 64", index_update, "add", 64, 4 * K),
    _small("sum, 1k x 3 into 256", segments, "sum", K, 256, 3),
    _small("sum, 8k x 64 into 2k", segments, "sum", 8 * K, 2 * K, 64),
    _small("max, 8k x 64 into 2k", segments, "max", 8 * K, 2 * K, 64),
    _small("gather_sum, Cora x 64", gather_sum, "cora", 64, F32, False),
    _small("gather_sum, Cora x 64, grouped", gather_sum, "cora", 64, F32, True),
    _small("tril, 256 x 256", triangle, "tril", F32, 1, 256),
]
