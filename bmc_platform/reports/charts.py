"""Where a chart's marks go. The page's templates draw them as SVG and HTML."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

WIDTH, HEIGHT = 360, 230
LEFT, RIGHT, TOP, BOTTOM = 48, 346, 10, 180
MOST_POINTS = 150
# A line with so few points shows each of them.
MOST_DOTS = 12


class Point(NamedTuple):
    x: float
    y: float
    interval: Sequence[float] | None = None


@dataclass(frozen=True)
class Axis:
    ticks: list[tuple[float, str]]  # (position, label)
    place: Callable[[float], float]


def axis(values: Iterable[float], start: float, end: float, *, least_step: float = 0) -> Axis:
    """A linear scale from `start` to `end` that covers the values and ends on round numbers."""
    values = list(values)
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    rough = max((high - low) / 5, least_step)
    power = math.floor(math.log10(rough))
    step = next(factor * 10.0**power for factor in (1, 2, 5, 10) if factor * 10.0**power >= rough)
    first, last = math.floor(low / step), math.ceil(high / step)

    def place(value: float) -> float:
        return round(start + (end - start) * (value / step - first) / (last - first), 1)

    return Axis([(place(n * step), f"{n * step:.7g}") for n in range(first, last + 1)], place)


def _category_axis(labels: Sequence[str]) -> Axis:
    def place(index: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (index + 0.5) / len(labels), 1)

    return Axis([(place(index), label) for index, label in enumerate(labels)], place)


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Sequence[Point]],
    *,
    categories: Sequence[str] = (),
    joined: bool = True,
) -> dict[str, Any] | None:
    """With `categories`, a point's x is an index into them. None if there is nothing to draw."""
    finite = {name: _thinned([p for p in points if math.isfinite(p.y)]) for name, points in series.items()}
    drawn = {name: points for name, points in finite.items() if points}
    if not drawn:
        return None
    every = [point for points in drawn.values() for point in points]
    x = (
        _category_axis(categories)
        if categories
        else axis([0, *(p.x for p in every)], LEFT, RIGHT, least_step=1)
    )
    y = axis((value for p in every for value in (p.y, *(p.interval or ()))), BOTTOM, TOP)
    lines = []
    for number, (name, points) in enumerate(drawn.items()):
        # Intervals in one category stand side by side, or they would hide each other.
        shift = (number - (len(drawn) - 1) / 2) * min(6, 30 / len(drawn)) if categories else 0
        marks = [
            {
                "x": round(x.place(p.x) + shift, 1),
                "y": y.place(p.y),
                "value": p.y,
                "whisker": [y.place(end) for end in p.interval or ()],
            }
            for p in points
        ]
        dots = marks if categories or len(marks) <= MOST_DOTS else []
        lines.append({"name": name, "path": marks if joined else [], "dots": dots})
    return {"title": title, "x_label": x_label, "x": x.ticks, "y": y.ticks, "lines": lines}


def _thinned(points: list[Point]) -> list[Point]:
    """Means of neighbours, so that a long run neither blurs its chart nor swells the page."""
    size = math.ceil(len(points) / MOST_POINTS)
    if size <= 1:
        return points
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [Point(statistics.fmean(p.x for p in run), statistics.fmean(p.y for p in run)) for run in runs]


def difference_plot(title: str, differences: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Each difference and its interval on one scale around zero, in percent of the plot's width."""
    ends = (value for d in differences.values() for value in (d["points"], *(d["interval"] or ())))
    x = axis([0, *ends], 0, 100)
    rows = [
        {
            "name": name,
            "difference": difference,
            "at": x.place(difference["points"]),
            "whisker": [x.place(end) for end in difference["interval"] or ()],
        }
        for name, difference in differences.items()
    ]
    return {"title": title, "zero": x.place(0), "ticks": x.ticks, "rows": rows}
