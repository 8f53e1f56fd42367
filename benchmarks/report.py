"""The table that a run prints, and the description of where it ran."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.measure import copy_bytes_per_ms

TITLES = {
    "ours": "jaxkern",
    "stock": "JAX",
    "stock_deterministic": "JAX det",
    "torch": "PyTorch",
    "torch_deterministic": "PyTorch det",
    "cupy": "CuPy",
    "limit": "copy",
}


def _device() -> str:
    if jax.default_backend() != "cpu":
        return str(jax.devices()[0].device_kind)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"


def environment() -> dict[str, Any]:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    names = "jaxkern-ffi", "jax", "torch", "cupy-cuda13x"
    versions = {name: installed[name] for name in names if name in installed}
    return {"device": _device(), "versions": versions, "copy_gb_per_s": copy_bytes_per_ms() / 1e6}


def figure(value: float | None) -> str:
    """Three significant digits, never in exponent form."""
    return "" if value is None else f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def verdict(speedup: float, target: float | None) -> str:
    """Marks a speed-up that is more than 5% short of its target."""
    return " (missed)" if target and speedup < 0.95 * target else ""


def header(run: dict[str, Any], peers: Sequence[str]) -> str:
    versions = ", ".join(" ".join(pair) for pair in run["versions"].items())
    titles = "".join(f"{TITLES[name]:>12}" for name in ("ours", *peers, "limit"))
    return (
        f"{run['device']} (copy: {run['copy_gb_per_s']:.0f} GB/s); {versions}; "
        f"1/{run['shrink']} of the rows\n{'milliseconds':<46}{titles}  speed-up  target"
    )


def line(row: dict[str, Any], peers: Sequence[str]) -> str:
    text = f"{row['name']:<46}" + "".join(
        f"{figure(row.get(n)):>12}" for n in ("ours", *peers, "limit")
    )
    if row.get("stock"):
        text += f"{figure(row['stock'] / row['ours']):>10}{figure(row['target']):>8}"
        text += verdict(row["stock"] / row["ours"], row["target"])
    kernels = [f"{_kernel_name(name)} {1e3 * ms:.0f}" for name, ms in row.get("kernels", [])]
    return text + (f"\n    us: {', '.join(kernels)}" if kernels else "")


def _kernel_name(symbol: str) -> str:
    """The last part of a mangled C++ name, each part of which follows its length."""
    name, rest = symbol, symbol.removeprefix("_ZN")
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:]
    return name
