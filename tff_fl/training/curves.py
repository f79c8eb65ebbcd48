"""Draws a run's losses and accuracies against its rounds."""

import concurrent.futures
import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tff_fl import durable
from tff_fl.csv_files import Row


@contextlib.contextmanager
def loading_meanwhile() -> Iterator[None]:
    """Imports matplotlib on another core, while TensorFlow prepares a first round on one."""
    if "matplotlib.figure" in sys.modules:
        yield
        return
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        loading = thread.submit(importlib.import_module, "matplotlib.figure")
        yield
        loading.result()


def draw_curves(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    columns = list({name: None for row in rows for name in row})
    panels = {
        quantity: names
        for quantity in ("loss", "accuracy")
        if (
            names := [
                n for n in columns if re.fullmatch(rf"[a-z]+_{quantity}(_keep_.*|_personal)?", n)
            ]
        )
    }
    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    for number, (quantity, names) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), number, xlabel="round", ylabel=quantity)
        for name in names:
            rounds, values = zip(*((r["round"], r[name]) for r in rows if name in r), strict=True)
            style: dict[str, Any] = (
                {"linewidth": 0.8, "alpha": 0.6} if name.startswith("train") else {"marker": "."}
            )
            axes.plot(rounds, values, label=name, **style)
        axes.grid(alpha=0.3)
        axes.legend()
    with durable.replacing(path) as draft:
        figure.savefig(draft, dpi=110)
