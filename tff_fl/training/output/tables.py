"""Shows a run's rows in `metrics.csv`, in TensorBoard, and as curves."""

import concurrent.futures
import contextlib
import importlib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from tff_fl._internal.choices import RECALL
from tff_fl._internal.csv_files import MetricsFile, Row, holds_rows
from tff_fl.training.columns import first_columns
from tff_fl.training.output.folder import METRICS

_v1 = tf.compat.v1


@contextlib.contextmanager
def opened(
    folder: Path, rows: Sequence[Row], has_accuracy: bool
) -> Iterator[Callable[[Row], None]]:
    """Writes `metrics.csv` and TensorBoard's file, and yields a function that adds a row to both.

    They start again from `rows`, so that the rounds after a checkpoint never appear twice.
    """
    with _event_file(folder, rows) as write_event:
        table = MetricsFile(folder / METRICS, first_columns(has_accuracy), rows)

        def append(row: Row) -> None:
            table.append(row)
            write_event(row)

        yield append


def restore_lost(folder: Path, rows: Sequence[Row], has_accuracy: bool) -> None:
    """Writes `metrics.csv` if it lacks rows, and TensorBoard's file if that is gone."""
    if not holds_rows(folder / METRICS, len(rows)):
        MetricsFile(folder / METRICS, first_columns(has_accuracy), rows)
    if not event_files(folder):
        with _event_file(folder, rows):
            pass


def event_files(folder: Path) -> list[Path]:
    return list(folder.glob("events.out.tfevents.*.tff_fl"))


@contextlib.contextmanager
def _event_file(folder: Path, rows: Iterable[Row]) -> Iterator[Callable[[Row], None]]:
    for earlier in event_files(folder):
        earlier.unlink()
    path = folder / f"events.out.tfevents.{int(time.time())}.tff_fl"
    # Not `tf.summary`, whose ops would add a twentieth to a small model's round.
    with tf.io.TFRecordWriter(str(path)) as file:

        def write(row: Row) -> None:
            values = [
                _v1.Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if name != "round"
            ]
            summary = _v1.Summary(value=values)
            # A run that withholds its rounds' durations must not give them away here.
            now = time.time() if "seconds" in row else 0
            event = _v1.Event(wall_time=now, step=int(row["round"]), summary=summary)
            file.write(event.SerializeToString())
            file.flush()

        for row in rows:
            write(row)
        yield write


@contextlib.contextmanager
def importing_matplotlib() -> Iterator[None]:
    """Imports matplotlib on another core, while TensorFlow prepares a first round on one."""
    if "matplotlib.figure" in sys.modules:
        yield
        return
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        loading = thread.submit(importlib.import_module, "matplotlib.figure")
        yield
        loading.result()


def draw_curves(path: Path, rows: Sequence[Row]) -> None:
    """Draws a run's losses and accuracies against its rounds."""
    from tff_fl._internal import figures

    columns = list({name: None for row in rows for name in row})
    panels = {
        quantity: names
        for quantity in ("loss", "accuracy", RECALL)
        if (
            names := [
                n for n in columns if re.fullmatch(rf"[a-z]+_{quantity}(_keep_.*|_personal)?", n)
            ]
        )
    }
    labels = list(
        {_label(name, quantity): None for quantity in panels for name in panels[quantity]}
    )
    with figures.drawing([path], len(panels)) as figure:
        lines = {}
        for axes, (quantity, names) in zip(figure.axes, panels.items(), strict=True):
            for name in names:
                label, points = _label(name, quantity), [r for r in rows if name in r]
                style = figures.curve_style(labels.index(label), len(labels), len(points))
                if name.startswith("train") and len(points) > 1:  # It is noisy, and stays behind.
                    style |= {"color": "0.65", "linewidth": 0.6, "marker": "", "zorder": 1}
                rounds, values = ([row[column] for row in points] for column in ("round", name))
                (lines[label],) = axes.plot(rounds, values, **style)
            figures.count_rounds(axes)
            figures.name_y(axes, quantity)
        figures.add_legend(figure, list(lines.values()), list(lines))


def _label(column: str, quantity: str) -> str:
    return column.replace(f"_{quantity}", "", 1).replace("_", " ", 2)
