"""Looks for cliffs between the listed cases, over row width, size and skew."""

from typing import Any

from benchmarks.cases import BF16, F32, Case, K, M, case, index_select, segments

_WIDTHS = 1, 2, 3, 4, 7, 16, 33, 128, 1001, 4096
_SIZES = K, 16 * K, 256 * K, 4 * M, 40 * M, 256 * M


def _sum(name: str, count: int, length: int, *row: int, **options: Any) -> Case:
    return case(name, segments, "sum", count, length, *row, gpu=None, cpu=None, **options)


def _cases() -> list[Case]:
    cases = []
    for width in _WIDTHS:
        rows = min(128 * M // width, 16 * M)
        for dtype in (F32, BF16):
            cases.append(
                _sum(f"width | sum, {dtype} | {width}", rows, rows // 16, width, dtype=dtype)
            )
        name = f"width | index_select, {BF16} | {width}"
        cases.append(case(name, index_select, rows, rows, width, dtype=BF16, gpu=None, cpu=None))
    for size in _SIZES:
        label = f"{size // M}M" if size >= M else f"{size // K}k"
        cases.append(_sum(f"elements | sum of scalars | {label}", size, size // 16))
        cases.append(_sum(f"elements | sum of rows of 64 | {label}", size // 64, size // 1024, 64))
    shapes = {"400k x 64": (400 * K, 64), "4M x 64": (4 * M, 64), "16M scalars": (16 * M,)}
    for label, (rows, *row) in shapes.items():
        for skew in ("uniform", "zipf", "half", "equal", "padding"):
            cases.append(_sum(f"ids | sum, {label} | {skew}", rows, rows // 16, *row, skew=skew))
        cases.append(_sum(f"ids | sum, {label} | sparse", rows // 16, rows, *row))
    return cases


# Each name gives a table, its row and its column.
SWEEP = _cases()
