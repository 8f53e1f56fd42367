"""Checks one case, then times every contender on the same inputs."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.cases import Work

PEERS = ("stock", "stock_deterministic", "torch", "torch_deterministic", "cupy")

# The largest relative error, in the 2-norm, against the same computation in float64.
_TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-3}


def median_ms(call: Callable[[], Any], wait: Callable[[Any], Any], seconds: float) -> float:
    """The median over batches of back-to-back calls, of the wall time per call."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    batch(1)
    once = batch(1)
    if once > seconds:
        return 1e3 * once
    # Long batches, so that the one wait at the end of each counts for little.
    calls = max(1, min(100, int(seconds / 4 / once)))
    rounds = max(2, min(25, int(seconds / once / calls)))
    return 1e3 * statistics.median([once] * (calls == 1) + [batch(calls) for _ in range(rounds)])


def _in_a_loop(fun: Callable[..., Array], steps: int) -> Callable[..., Array]:
    def body(_: Array, carry: Any) -> Any:
        # The barrier stops XLA from moving the call out of the loop.
        args = lax.optimization_barrier(carry[0])
        return args, fun(*args)

    return fun if steps == 1 else lambda *args: lax.fori_loop(1, steps, body, (args, fun(*args)))[1]


def _relative_error(work: Work, result: Array) -> float:
    def error(result: Array, *args: Array) -> Array:
        exact = work.stock(
            *(a.astype(float) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in args)
        )
        difference = jnp.where(result == exact, 0, result.astype(float) - exact)
        scale = jnp.where(jnp.isfinite(exact), exact, 0).astype(float)
        return jnp.sqrt(jnp.sum(difference**2) / jnp.sum(scale**2))

    with jax.enable_x64(True):
        return float(jax.jit(error)(result, *work.args))


@cache
def copy_bytes_per_ms() -> float:
    """Bytes read and written by a large elementwise pass into an existing array."""
    x = jnp.ones(2**28 if jax.default_backend() == "gpu" else 2**25)
    state = [x]
    step = jax.jit(jnp.negative, donate_argnums=0)

    def call() -> Array:
        state[0] = step(state[0])
        return state[0]

    return 2 * 4 * x.size / median_ms(call, jax.block_until_ready, 0.3)


def _time_torch(work: Work, deterministic: bool, seconds: float) -> float | None:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    gpu = jax.default_backend() == "gpu"
    if work.torch is None or (gpu and not torch.cuda.is_available()):
        return None
    in_torch, args = work.torch, [torch.from_dlpack(a) for a in work.args]
    args = [a.long() if a.dtype == torch.int32 else a for a in args]
    torch.use_deterministic_algorithms(deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False
    wait = torch.cuda.synchronize if gpu else lambda: None
    milliseconds = median_ms(lambda: in_torch(torch, *args), lambda _: wait(), seconds)
    torch.cuda.empty_cache()
    return milliseconds


def _time_cupy(work: Work, seconds: float) -> float | None:
    if work.cupy is None or jax.default_backend() != "gpu" or not importlib.util.find_spec("cupy"):
        return None
    cupy = importlib.import_module("cupy")
    call = partial(work.cupy, cupy, *map(cupy.from_dlpack, work.args))
    milliseconds = median_ms(call, lambda _: cupy.cuda.runtime.deviceSynchronize(), seconds)
    cupy.get_default_memory_pool().free_all_blocks()
    return milliseconds


def _kernel_times(fun: Callable[..., Array], args: Any) -> list[tuple[str, float]]:
    from jax.experimental.mosaic.gpu.profiler import Cupti

    kernels: Any = Cupti(finalize=False).measure(fun, aggregate=False)(*args)[1]
    return [(name, milliseconds) for name, milliseconds in kernels or []]


def measure(
    work: Work, peers: Collection[str], seconds: float, kernels: bool, turns: int = 1
) -> dict[str, Any]:
    """Milliseconds by contender, with our error and scratch. Raises if our result is wrong."""
    args = list(work.our_args or work.args)
    result = jax.jit(work.ours)(*args)
    error = _relative_error(work, result)
    if not error <= _TOLERANCE.get(result.dtype.name, 0):
        raise AssertionError(f"the result is wrong: its relative error is {error:.3g}")
    traffic = work.traffic or result.nbytes + sum(a.nbytes for a in work.args)
    row: dict[str, Any] = {"error": error, "limit": traffic / copy_bytes_per_ms()}
    if kernels:
        row["kernels"] = _kernel_times(work.ours, args)

    def time_jax(call: Callable[[], Any]) -> float:
        return median_ms(call, jax.block_until_ready, seconds) / work.steps

    donated = (0,) if work.in_place else ()
    ours = jax.jit(_in_a_loop(work.ours, work.steps), donate_argnums=donated).lower(*args).compile()
    row["scratch_bytes"] = getattr(ours.memory_analysis(), "temp_size_in_bytes", None)
    if work.in_place:
        args[0] = jnp.copy(args[0])

    def call_ours() -> Array:
        result: Array = ours(*args)
        if work.in_place:
            args[0] = result
        return result

    timers: dict[str, Callable[[], Any]] = {"ours": partial(time_jax, call_ours)}
    for peer in peers:
        deterministic = peer.endswith("_deterministic")
        if deterministic and not work.sums:
            continue
        if peer == "cupy":
            timers[peer] = partial(_time_cupy, work, seconds)
        elif peer.startswith("torch"):
            timers[peer] = partial(_time_torch, work, deterministic, seconds)
        elif not deterministic or (jax.default_backend() == "gpu" and work.steps == 1):
            options: Any = {"xla_gpu_deterministic_ops": True} if deterministic else None
            stock = jax.jit(_in_a_loop(work.stock, work.steps), compiler_options=options)
            timers[peer] = partial(time_jax, partial(stock.lower(*work.args).compile(), *work.args))
    # The contenders take turns, so that a slow spell of the machine does not fall on one alone.
    times = [{name: timer() for name, timer in timers.items()} for _ in range(turns)]
    for name, first in times[0].items():
        row[name] = first and statistics.median(turn[name] for turn in times)
    return row
