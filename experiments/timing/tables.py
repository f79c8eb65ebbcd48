"""From figures to a table's cells."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .race import Figures

Table = list[dict[str, str]]


def number(values: np.ndarray) -> str:
    """The median, with three digits or all that it has before the point."""
    median = float(np.median(values))
    return f"{median:,.0f}" if abs(median) >= 99.95 else f"{median:#.3g}"


def ratio(above: np.ndarray, below: np.ndarray) -> str:
    """The median of the ratios turn by turn, and their quartiles."""
    low, median, high = np.quantile(above / below, [0.25, 0.5, 0.75])
    return f"{median:.2f}" + (f" ({low:.2f} to {high:.2f})" if len(above) > 1 else "")


def side_by_side(
    releases: Sequence[Figures], rows: Mapping[str, Callable[[Figures], np.ndarray]]
) -> Table:
    """Our figures, and the other release's if it ran. A row named `A / B` holds ratios itself."""
    table = []
    for name, figure in rows.items():
        values = list(map(figure, releases))
        cells = [ratio(v, np.ones(len(v))) if " / " in name else number(v) for v in values]
        row = {"": name, **dict(zip(("Ours", "Other release"), cells, strict=False))}
        if len(values) > 1:
            row["Other / ours"] = ratio(values[1], values[0])
        table.append(row)
    return table
