"""Writes docs/performance.md and its chart from the runs in docs/performance/.

python -m benchmarks.page
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.report import TITLES, figure, verdict

DOCS = Path(__file__).parent.parent / "docs"
RUNS = DOCS / "performance"

Run = dict[str, Any]

# Each program's title, and its target speed-ups on an H200.
PROGRAMS: dict[str, tuple[str, dict[str, float]]] = {
    "language": ("language model", {"bf16": 1.5, "f32": 1}),
    "graph": ("graph network", {"bf16": 16, "f32": 1.1}),
    "padded": ("graph network, padded", {"bf16": 125, "f32": 4}),
}


def _load(name: str) -> Any:
    return json.loads((RUNS / f"{name}.json").read_text())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def _machine(run: Run) -> str:
    versions = ", ".join(" ".join(pair) for pair in run["versions"].items())
    return f"{run['device']}, where a copy moves {run['copy_gb_per_s']:.0f} GB/s; {versions}."


def _speedup(row: Run) -> float:
    return float(row["stock"] / row["ours"])


def _cases(run: Run, odd: Run) -> str:
    columns = [name for name in TITLES if any(row.get(name) for row in run["rows"])]
    at_odd = {row["name"]: _speedup(row) for row in odd["rows"]}
    rows = [
        [
            row["name"],
            *(figure(row.get(name)) for name in columns),
            f"**{figure(_speedup(row))}**" + verdict(_speedup(row), row["target"]),
            figure(at_odd[row["name"]]) + verdict(at_odd[row["name"]], row["target"]),
            figure(row["target"]),
        ]
        for row in run["rows"]
    ]
    titles = [TITLES[name] for name in columns]
    return _table(["case", *titles, "speed-up", "at odd sizes", "target"], rows)


def _sweep(run: Run) -> str:
    tables: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for row in run["rows"]:
        table, line, column = row["name"].split(" | ")
        tables[table][line][column] = f"{figure(row['ours'])} ({_speedup(row):.1f}x)"
    return "\n\n".join(
        _table([name, *next(iter(lines.values()))], [[k, *v.values()] for k, v in lines.items()])
        for name, lines in tables.items()
    )


def _programs(run: Run) -> str:
    rows = []
    for row in run["rows"]:
        name, targets = PROGRAMS[row["program"]]
        speedup, target = row["stock"]["ms"] / row["accelerate"]["ms"], targets[row["dtype"]]
        times = [figure(row[v]["ms"]) for v in ("accelerate", "stock", "xla_deterministic")]
        marked = f"**{figure(speedup)}**" + verdict(speedup, target)
        rows.append([f"{name}, {row['dtype']}", *times, marked, figure(target)])
    return _table(["one gradient step", "accelerate", "JAX", "JAX det", "speed-up", "target"], rows)


def page() -> str:
    gpu, cpu = _load("gpu"), _load("cpu")
    return (
        (Path(__file__).parent / "page.md")
        .read_text()
        .format(
            gpu_machine=_machine(gpu),
            gpu=_cases(gpu, _load("gpu_odd")),
            sweep=_sweep(_load("gpu_sweep")),
            programs=_programs(_load("programs")),
            cpu_machine=_machine(cpu),
            cpu_sweep=_sweep(_load("cpu_sweep")),
            cpu=_cases(cpu, _load("cpu_odd")),
        )
    )


def chart(run: Run, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = [row for row in run["rows"] if not row["name"].startswith("in a loop")]
    figure_, axes = pyplot.subplots(figsize=(9.5, 0.235 * len(rows) + 1.3), layout="constrained")
    places, speedups = range(len(rows)), [_speedup(row) for row in rows]
    colours = ["#2b7bba" if speedup >= 1 else "#d9822b" for speedup in speedups]
    axes.barh(
        places, [s - 1 for s in speedups], left=1, color=colours, height=0.62, label="jaxkern"
    )
    peers = {
        "torch": ("PyTorch", "o", "#c0392b"),
        "limit": ("a plain copy of the bytes", "|", "black"),
    }
    for name, (label, marker, colour) in peers.items():
        points = [(row["stock"] / row[name], i) for i, row in enumerate(rows) if row.get(name)]
        xs, ys = zip(*points, strict=True)
        axes.scatter(
            xs,
            ys,
            marker=marker,
            color=colour,
            s=60 if marker == "|" else 14,
            label=label,
            zorder=3,
        )
    axes.set(xscale="log", ylim=(len(rows) - 0.4, -0.6), xlabel="times as fast as stock JAX")
    axes.set_yticks(places, [row["name"] for row in rows], fontsize=8.5)
    axes.secondary_yaxis("right").set_yticks(
        places, [f"{figure(s)}x" for s in speedups], fontsize=8.5
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.set_title(f"{run['device']}, JAX {run['versions']['jax']}", fontsize=10)
    axes.legend(loc="lower right", fontsize=8.5)
    figure_.savefig(path, dpi=110)


if __name__ == "__main__":
    (DOCS / "performance.md").write_text(page())
    chart(_load("gpu"), RUNS / "chart.png")
