"""Softmax and logsumexp by segment, for f32 or f64 data [*batch, rows, *features].

They are kernels rather than compositions because XLA's exp gives different bits in different
fusions, which would make a result depend on vmap or on the code around it.
"""

from types import ModuleType
from typing import Any

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxkern._arrays import Dim, broadcast_shape, constant, in_range, with_size
from jaxkern._primitives.axes import MeshAxes, Result, Signature, label
from jaxkern._primitives.base import bind, conform, define
from jaxkern._primitives.fold import Fold, merge
from jaxkern._primitives.gather_scatter import gather, scatter
from jaxkern._primitives.group import make_plan
from jaxkern._primitives.index import Index, is_plan, no_plan
from jaxkern._primitives.masked import masked


def softmax(x: Array, index: Index, length: Dim, *, logarithm: bool, deterministic: bool) -> Array:
    """The softmax of `x` by the segments of 1-D `index`, or with `logarithm` their logsumexp."""
    index = index.expand(0, x.ndim - 1)
    params = {"length": length, "is_sorted": index.is_sorted, "deterministic": deterministic}
    return bind(softmax_p, x, *index.operands, axis=0, logarithm=logarithm, **params)


def _signature(*avals: ShapedArray, axis: int, length: Dim, logarithm: bool, **_: Any) -> Signature:
    shape = broadcast_shape(avals[0].shape, avals[1].shape)
    shape = with_size(shape, axis, length) if logarithm else shape
    result = Result(shape, avals[0].dtype, label(shape, whole=[axis]))
    return Signature([label(a.shape, whole=[axis]) for a in avals], [result], writes=not logarithm)


def _local(
    backend: ModuleType,
    _split: MeshAxes,
    x: Array,
    ids: Array,
    plan: Array,
    *,
    axis: int,
    length: Dim,
    is_sorted: bool,
    logarithm: bool,
    **_: Any,
) -> Array:
    shape = broadcast_shape(x.shape, ids.shape)
    fold = Fold.of(shape, ids.shape, axis)
    result: Array = backend.softmax(
        merge(x, shape, [fold.batch, fold.outer, fold.count, fold.row]),
        fold.indices(ids)[..., 0],
        fold.plan(plan) if is_plan(plan, axis) else no_plan(2),
        length=length,
        is_sorted=is_sorted,
        logarithm=logarithm,
    )
    return result.reshape(with_size(shape, axis, length) if logarithm else shape)


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    """With y the softmax and s = sum(y dx) per segment: d logsumexp = s, and dy = y dx - y s."""
    x, ids, plan = primals
    axis, length, deterministic = params["axis"], params["length"], params["deterministic"]
    if not is_plan(plan, axis) and not params["is_sorted"]:
        features = range(axis + 1, x.ndim)
        plan = lax.expand_dims(make_plan(lax.squeeze(ids, features), length), features)
    index, valid = Index(ids, plan, params["is_sorted"]), in_range(ids, length)
    y = bind(softmax_p, x, ids, plan, **{**params, "logarithm": False})
    terms = y * conform(masked(tangents[0], valid), jax.typeof(y))
    zero = constant(0, x.dtype, x.ndim)
    sums = scatter("add", zero, index, terms, axis, length=length, deterministic=deterministic)
    if params["logarithm"]:
        result = bind(softmax_p, x, ids, plan, **params)
        return result, conform(sums, jax.typeof(result))
    spread = gather(sums, index, axis, deterministic=deterministic, fusable=True)
    return y, terms - y * conform(spread, jax.typeof(y))


softmax_p = define("softmax", _signature, _local)
ad.primitive_jvps[softmax_p] = _jvp
