"""What a run tells the person who watches it."""

import sys
from collections.abc import Sequence

import tqdm

from tff_fl.console import Forgiving
from tff_fl.csv_files import Row

_SHOWN = {
    "train_loss": "loss {:.4g}",
    "test_loss": "test loss {:.4g}",
    "test_accuracy": "test accuracy {:.1%}",
}


class Messages:
    """Warnings always show, and are kept for the summary."""

    def __init__(self) -> None:
        self.warnings: tuple[str, ...] = ()

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings += (message,)
            say(f"Warning: {message}")


def say(message: str) -> None:
    tqdm.tqdm.write(message, file=Forgiving(sys.stderr))


class ProgressBar(tqdm.tqdm):
    def __init__(self, total: int, rows: Sequence[Row], shown: bool) -> None:
        self._latest: Row = {}
        self._dropped = 0.0
        stream = Forgiving(sys.stderr)
        super().__init__(
            file=stream,
            total=total,
            initial=len(rows),
            unit="round",
            disable=not shown,
            dynamic_ncols=True,
            smoothing=0.02,  # Over enough rounds to take in the evaluations.
            miniters=1,
            mininterval=0.2 if stream.isatty() else 10,  # A log file keeps every update.
        )
        for row in rows:
            self.show(row)

    def show(self, row: Row) -> None:
        self._latest |= row
        self._dropped += row.get("clients_dropped", 0)
        parts = [form.format(self._latest[n]) for n, form in _SHOWN.items() if n in self._latest]
        if self._dropped:
            parts.append(f"{self._dropped:.0f} dropped")
        self.set_postfix_str(", ".join(parts), refresh=False)
