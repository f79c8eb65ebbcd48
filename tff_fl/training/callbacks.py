"""Lets a user's code watch a run, add to its rows, stop it, and choose its best round."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias

from tff_fl._internal import durable
from tff_fl._internal.checks import whole_number
from tff_fl._internal.choices import mode_of
from tff_fl._internal.csv_files import Row
from tff_fl._internal.subclasses import overrides
from tff_fl.data import FederatedData
from tff_fl.training import columns
from tff_fl.training.output import folder

Rows: TypeAlias = Sequence[Mapping[str, float]]


@dataclasses.dataclass(frozen=True)
class RoundEnd:
    """What a callback is given after a round.

    Attributes:
      round: Counts from 1.
      row: The round's row of `metrics.csv`, with the columns of the callbacks before this one.
      earlier_rows: The rows of all earlier rounds, also from before the run was resumed.
      state: The process's state after the round.
      repeated: Whether callbacks had this round before, in a run that then fell back to an earlier
        checkpoint. A tracker should skip it.
    """

    round: int
    row: Mapping[str, float]
    earlier_rows: Rows = dataclasses.field(repr=False)
    state: Any = dataclasses.field(repr=False)
    repeated: bool


class Callback:
    """Watches a run, adds columns, stops it or chooses its best round, from `run`'s `callbacks`.

    Override what you need. A plain function serves as `after_round`.

        @dataclasses.dataclass(frozen=True)
        class Budget(tff_fl.training.Callback):
            megabytes: float

            def reason_to_stop(self, rows):
                if sum(row["bytes_up"] for row in rows) > 1e6 * self.megabytes:
                    return "the budget is spent"

    Keep nothing in `self`, and put what you must remember into a column. The rows are saved with
    the checkpoints, so a resumed run then decides exactly as one that was left alone.
    """

    def check(self, data: FederatedData) -> None:
        """Raises if it cannot serve this data. Runs before the output folder is touched."""

    def before_training(self) -> None:
        """Runs once, when a run begins to change its folder. A finished run never calls it."""

    def after_round(self, end: RoundEnd) -> Mapping[str, SupportsFloat] | None:
        """Runs after each round, and may return further columns for its row."""
        return None

    def reason_to_stop(self, rows: Rows) -> str | None:
        """Returns a text to finish the run after these rows. It goes into `summary.json`."""
        return None

    def best_round(self, rows: Rows) -> int | None:
        """The round for `model_best.keras`: the last of `rows`, or the same as without that row."""
        return None

    def _still_needed(self, rows: Rows) -> Rows | None:
        """Fewer rows that would lead to the same decisions in all later rounds, if it knows any."""
        return None

    def _after_opening(self, rows: Sequence[Row]) -> None:
        """Sees the rows that the folder holds, once the run is known to be that folder's."""

    def _after_measuring(self, row: Row, withheld: Row, state: Any) -> None:
        """Sees a row before any user's code does, and the figures that privacy keeps out of it."""

    def _after_recording(self, rows: Sequence[Row]) -> None:
        """Sees the rows once the last is in the folder, so that raising loses no round."""


AfterRound: TypeAlias = Callable[[RoundEnd], Mapping[str, SupportsFloat] | None]
ExtraMetrics: TypeAlias = Callable[[Mapping[str, float]], Mapping[str, float]]


class Callbacks:
    """Calls all of a run's callbacks, in order."""

    def __init__(
        self,
        given: Sequence[Callback | AfterRound],
        output_dir: Path,
        extra_metrics: ExtraMetrics | None = None,
    ) -> None:
        if not isinstance(given, list | tuple):
            raise TypeError(f"callbacks is a {type(given).__name__}; pass a list.")
        for each in given:
            if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
                raise TypeError(
                    f"{each!r} is no callback. Pass a function, or an instance of a "
                    "tff_fl.training.Callback such as EarlyStopping()."
                )
        self._objects = [each for each in given if isinstance(each, Callback)]
        self._watchers = [
            each.after_round if isinstance(each, Callback) else each
            for each in given
            if not isinstance(each, Callback) or overrides(each, Callback, "after_round")
        ]
        self._choosers = [each for each in self._objects if overrides(each, Callback, "best_round")]
        if len(self._choosers) > 1:
            raise ValueError("Two callbacks choose a best round, and a run has one. Leave one out.")
        self._reached = output_dir / folder.CHECKPOINTS / folder.REACHED
        self._needed: dict[int, Rows] = {}  # By place among the deciding callbacks.
        self._extra_metrics = extra_metrics or (lambda row: {})
        self._extra_names: set[str] = set()

    @property
    def deciding(self) -> list[Callback]:
        """The callbacks on which the result depends. Others may come and go when it resumes."""
        return [c for c in self._objects if overrides(c, Callback, "reason_to_stop", "best_round")]

    @property
    def watch_rounds(self) -> bool:
        return bool(self._watchers)

    def add(self, own: Callback) -> None:
        """Puts one of the run's own callbacks before the user's."""
        self._objects.insert(0, own)

    def check(self, data: FederatedData) -> None:
        for callback in self._objects:
            callback.check(data)

    def after_opening(self, rows: Sequence[Row]) -> None:
        for callback in self._objects:
            callback._after_opening(rows)

    def before_training(self) -> None:
        for callback in self._objects:
            callback.before_training()

    def after_measuring(self, row: Row, withheld: Row, state: Any) -> None:
        for callback in self._objects:
            callback._after_measuring(row, withheld, state)

    def after_recording(self, rows: Sequence[Row]) -> None:
        for callback in self._objects:
            callback._after_recording(rows)

    def with_extra_metrics(self, row: Row, warn: Callable[[str], None]) -> Row:
        extras = {name: float(value) for name, value in self._extra_metrics(row).items()}
        self._extra_names |= extras.keys() - row.keys()
        for name in columns.changed(row, extras):
            if name not in self._extra_names:
                warn(f"extra_metrics replaces the run's own column {name!r}.")
        return row | extras

    def added_columns(self, row: Row, earlier_rows: Rows, state: Any) -> Row:
        """Calls every `after_round`, and returns the new columns that they give."""
        number = int(row["round"])
        added: Row = {}
        earlier_rows = tuple(earlier_rows)  # A watcher may keep them.
        repeated = self._reached.exists() and number <= int(self._reached.read_text())
        if not repeated:  # Beforehand, so that no crash can have a round logged twice.
            durable.write_text(self._reached, str(number))
        for watch in self._watchers:
            returned = watch(RoundEnd(number, row | added, earlier_rows, state, repeated))
            # A logger in a lambda returns whatever its tracker does.
            new = columns.scalars(returned) if isinstance(returned, Mapping) else {}
            if taken := columns.changed(row | added, new):
                raise ValueError(
                    f"A callback returned {taken[0]!r}, which is a column already. Give it "
                    "another name."
                )
            added |= {name: value for name, value in new.items() if name not in row}
        return added

    def decide(self, earlier_rows: Rows, row: Row) -> tuple[int | None, str | None]:
        """The best round and any reason to stop. Call it for each new row in turn."""
        best, reason = None, None
        for at, callback in enumerate(self.deciding):
            rows = (*self._needed.get(at, earlier_rows), row)
            if overrides(callback, Callback, "best_round"):
                best = _checked_round(callback.best_round(rows), len(earlier_rows) + 1)
            reason = reason or callback.reason_to_stop(rows)
            if (needed := callback._still_needed(rows)) is not None:
                self._needed[at] = needed
        return best, str(reason) if reason else None

    def reason_to_stop(self, rows: Rows) -> str | None:
        reasons = (callback.reason_to_stop(tuple(rows)) for callback in self._objects if rows)
        return next((str(reason) for reason in reasons if reason), None)

    def best_round(self, rows: Rows) -> int | None:
        best = self._choosers[0].best_round(tuple(rows)) if self._choosers and rows else None
        return _checked_round(best, len(rows))


def _checked_round(best: int | None, done: int) -> int | None:
    if best is not None and best not in range(1, done + 1):
        raise ValueError(f"best_round gave {best!r}; give one of rounds 1 to {done}.")
    return None if best is None else int(best)


@dataclasses.dataclass(frozen=True)
class _ByValidation(Callback):
    metric: str = "validation_loss"
    _: dataclasses.KW_ONLY
    mode: str = "auto"

    def __post_init__(self) -> None:
        if not str(self.metric).startswith("validation_"):
            raise ValueError(
                f"{type(self).__name__}'s metric is {self.metric!r}; give a column of the "
                "validation clients, such as validation_loss. Choosing by the test set would "
                "flatter the test figures, and training figures say nothing of new data."
            )
        if self.mode not in ("auto", "min", "max"):
            raise ValueError(f"mode is {self.mode!r}; use 'min', 'max' or 'auto'.")
        self._sign()

    def check(self, data: FederatedData) -> None:
        if data.validation is None:
            raise ValueError(
                f"{type(self).__name__} chooses on validation clients, and the data has none. Hold "
                "some out with --validation_fraction=0.1 (in Python, validation_fraction=0.1)."
            )

    def _sign(self) -> int:
        """1 if higher is better."""
        if not (mode := mode_of(self.metric) if self.mode == "auto" else self.mode):
            raise ValueError(
                f"{self.metric} is no loss, accuracy or known score. Check its spelling, or say "
                "which way is better with mode='min' or mode='max'."
            )
        return 1 if mode == "max" else -1

    def _best(self, rows: Rows, margin: float = 0) -> tuple[int | None, int]:
        """The last round that improved by more than `margin`, and the evaluations since."""
        evaluated = [row for row in rows if "validation_loss" in row]
        if evaluated and self.metric not in evaluated[0]:
            known = ", ".join(name for name in evaluated[0] if name.startswith("validation_"))
            raise ValueError(f"The run has no column {self.metric}. Choose one of {known}.")
        best, score, since, sign = None, -math.inf, 0, self._sign()
        for row in evaluated:
            since += 1
            if (value := sign * row.get(self.metric, math.nan)) > score + margin:
                best, score, since = int(row["round"]), value, 0
        return best, since


@dataclasses.dataclass(frozen=True, kw_only=True)
class EarlyStopping(_ByValidation):
    """Finishes the run once the validation clients' figure has stopped improving.

    `model.keras` is still the last model. Add `BestModel` to keep the best.

    Attributes:
      metric: A `validation_*` column.
      mode: Whether "min" or "max" is best. "auto" knows it for losses, accuracies and scores.
      patience: How many evaluations in a row, not rounds, may fail to improve.
      min_delta: A gain of this much or less is no improvement.
    """

    patience: int = 5
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("patience", self.patience, minimum=1)
        if not 0 <= self.min_delta < math.inf:
            raise ValueError(f"min_delta is {self.min_delta}; give a number from 0 up.")

    def reason_to_stop(self, rows: Rows) -> str | None:
        if "validation_loss" not in rows[-1]:
            return None
        best, since = self._best(rows, self.min_delta)
        if since < self.patience:
            return None
        return f"{self.metric} has not improved since round {best or 0}"

    def _still_needed(self, rows: Rows) -> Rows | None:
        if type(self) is not EarlyStopping:  # A subclass may read any row.
            return None
        best = self._best(rows, self.min_delta)[0] or 0
        return [row for row in rows if "validation_loss" in row and row["round"] >= best]


@dataclasses.dataclass(frozen=True)
class BestModel(_ByValidation):
    """Saves `model_best.keras`, of the evaluated round that did best on the validation clients.

    Of equal rounds the first is taken. Its row, with its test figures, is the summary's
    `best_round`.

    Attributes:
      metric: A `validation_*` column.
      mode: Whether "min" or "max" is best. "auto" knows it for losses, accuracies and scores.
    """

    def best_round(self, rows: Rows) -> int | None:
        return self._best(rows)[0]

    def _still_needed(self, rows: Rows) -> Rows | None:
        if type(self) is not BestModel:
            return None
        best = self.best_round(rows)
        evaluated = (row for row in rows if "validation_loss" in row)
        return [row for row in evaluated if best in (None, row["round"])][:1]
