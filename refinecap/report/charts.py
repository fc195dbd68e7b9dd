"""Line chart geometry. `templates/chart.html` renders it as SVG, coloured by the page's CSS."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    color: str
    """A colour class in page.css: `muted`, `system-a` or `system-b`."""
    points: Sequence[Point]
    dashed: bool = False


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: tuple[float, ...]

    @classmethod
    def from_values(cls, label: str, values: Sequence[float], integer_ticks: bool = False) -> Axis:
        """Span `values` with at most seven ticks, in steps of 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        if math.isclose(low, high, abs_tol=1e-6, rel_tol=1e-4):
            high = low + (1 if integer_ticks else max(abs(low), 1) / 10)
        min_step = max((high - low) / 5, 1 if integer_ticks else 0)
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        candidate_steps = (magnitude * factor for factor in (1, 2, 5, 10))
        step = next(candidate for candidate in candidate_steps if candidate >= min_step * 0.999)
        tick_indices = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
        return cls(label, tuple(index * step for index in tick_indices))

    def to_pixel(self, value: float, start_pixel: float, end_pixel: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(start_pixel + fraction * (end_pixel - start_pixel), 1)

    def format_tick(self, tick: float) -> str:
        """Format `tick` with the decimal precision of the tick step."""
        decimals = -math.floor(math.log10(self.ticks[1] - self.ticks[0]) + 1e-6)
        return f"{tick:z.{max(decimals, 0)}f}"


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: Axis
    y_axis: Axis
    lines: Sequence[Line]
    show_diagonal: bool = False
