"""Runs the cases, prints a table and writes JSON: python -m benchmarks --help."""

import argparse
import ctypes
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks.cases import CASES, Case
from benchmarks.inputs import Inputs
from benchmarks.measure import PEERS, measure
from benchmarks.report import environment, header, line
from benchmarks.sweep import SWEEP


def _target(case: Case, device: str) -> float | None:
    if jax.default_backend() != "gpu":
        return case.cpu
    # An H100's memory is slower than an H200's, and stock JAX's slow cases do not depend on it.
    return case.gpu * 0.7 if case.gpu and case.gpu > 2 and "H100" in device else case.gpu


def _reuse_freed_memory() -> None:
    """Otherwise page faults on a fresh result swamp some CPU timings and not others."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        for option, value in (trim_threshold, 2**31 - 1), (mmap_max, 0):
            ctypes.CDLL(None).mallopt(option, value)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="the cases to run")
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="what to time beside jaxkern")
    add("--data", type=Path, help="a folder of real tokens and graphs (see docs/performance.md)")
    add("--sweep", action="store_true", help="vary width, size and skew instead")
    add("--odd", action="store_true", help="use odd sizes near the listed ones")
    add("--shrink", type=int, help="divide row counts by this (default: 1 on a GPU, else 32)")
    add("--seconds", type=float, default=0.3, help="time spent on each measurement")
    add("--turns", type=int, help="repeat each measurement (default: 1 on a GPU, else 7)")
    add("--kernels", action="store_true", help="also time each of jaxkern's GPU kernels")
    add("--json", type=Path, default=Path("results/benchmarks.json"), help="where to write")
    options = parser.parse_args(argv)
    cases = [c for c in (SWEEP if options.sweep else CASES) if re.search(options.only, c.name)]
    if not cases:
        parser.error(f"no case matches {options.only!r}")

    _reuse_freed_memory()
    shrink = options.shrink or (1 if jax.default_backend() == "gpu" else 32)
    turns = max(options.turns or (1 if jax.default_backend() == "gpu" else 7), 1)
    inputs = Inputs(shrink, options.odd, options.data)
    run: dict[str, Any] = {**environment(), "shrink": shrink, "odd": options.odd}
    run |= {"real_data": options.data is not None, "rows": []}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    print(header(run, options.peers))
    wrong = 0
    for case in cases:
        try:
            row = measure(case.make(inputs), options.peers, options.seconds, options.kernels, turns)
        except AssertionError as error:
            print(f"{case.name}: {error}", file=sys.stderr)
            wrong += 1
            continue
        run["rows"].append({"name": case.name, "target": _target(case, run["device"]), **row})
        print(line(run["rows"][-1], options.peers), flush=True)
        options.json.write_text(json.dumps(run, indent=1) + "\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
