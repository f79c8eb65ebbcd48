"""Cuts a series' readings into windows, and makes clients of them."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from tff_fl.data.clients import digests
from tff_fl.data.clients.examples import Windows
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.groups import Groups
from tff_fl.data.clients.partitions import ClientRows, hold_out_last_fifth
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.scaling import Scaling, measure_scaling, with_measured
from tff_fl.data.decisions import tie_without_privacy
from tff_fl.data.options import Options
from tff_fl.data.schemas.columns import Column, columns_of, names_of, scaling_of
from tff_fl.data.schemas.schema import Schema
from tff_fl.data.series.readings import Readings
from tff_fl.data.series.series_files import LEFT_OUT, TEST, TRAIN

# Months of 28 to 31 days, and clocks that jitter, still make even steps.
_STEP_TOLERANCE = 0.25

Step = Any  # A timedelta64, or a number where the times are.


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesData(FederatedData):
    """Windows `[window, features]` with labels `[targets]` or `[window, targets]`, both scaled.

    Attributes:
      target_names: The name of each entry along the last axis of `y`.
      target_scaling: `y * std + mean` is in the data's own units.
    """

    target_names: tuple[str, ...] = dataclasses.field()
    target_scaling: Scaling = dataclasses.field()

    def persistence(self, population: Population, id: int) -> np.ndarray:
        """Forecasts each target's last observed value, in the shape of `arrays(id)[1]`."""
        return self._windows_of(population).persistence(population._rows_of(id))

    def forecast_times(self, population: Population, id: int) -> np.ndarray:
        """Returns each label's time in `arrays(id)[1]`: datetime64, or float64 without dates."""
        windows = self._windows_of(population)
        return windows.times[windows.label_rows(population._rows_of(id))]

    def _windows_of(self, population: Population) -> Windows:
        windows = population._examples
        if windows is not self.train._examples or not isinstance(windows, Windows):
            raise ValueError("The population must be this data's train, test or validation.")
        return windows


def cut_into_windows(readings: Readings, shape: dict[str, Any], options: Options) -> SeriesData:
    """Cuts the readings into windows. `shape` has the window, the target and any horizon."""
    schema, notes = options.schema, readings.notes
    owners, names = readings.owners, readings.client_names
    window, ahead = shape["window"], shape.get("horizon", 1)
    sides = readings.sides
    if sides is None:
        sides = np.where(hold_out_last_fifth(owners), TEST, TRAIN)
    step = _find_step(readings, schema.step)
    readings.decided_by_all += ["the step"] * (readings.has_times and schema.step is None)
    stretches = _find_stretches(readings, sides, step, notes)
    filled = _carry_forward(readings.values, stretches, limit=window)
    offsets = (
        np.arange(1, window + 1) if shape["target"] == "sequence" else np.array(window + ahead - 1)
    )
    starts = _usable_starts(readings, sides, stretches, filled, window, offsets, notes)
    both = starts[sides[starts] == TRAIN], starts[sides[starts] == TEST]
    held = ClientRows.of_owners(names, owners, both, notes, options.private)
    held = held.with_validation(options.validation_fraction, options.seed)
    rows = np.flatnonzero(sides == TRAIN)
    training_rows = Groups.by_owner(rows, owners[rows], len(names))
    measured_on = [training_rows[owners[own[0]]] for own in held.train.values()]
    scaling, target_scaling = _measure_scalings(readings, measured_on, schema)

    def scaled(values: np.ndarray, by: Scaling | None) -> np.ndarray:
        return (values if by is None else (values - by.mean) / by.std).astype(np.float32, order="C")

    inputs = filled[:, readings.places_of(readings.features)]
    examples = Windows(
        scaled(inputs, scaling),
        scaled(filled[:, readings.places_of(readings.targets)], target_scaling),
        readings.times,
        window,
        offsets,
        ahead,
        readings.fingerprinted_times,
        digests.row_digests(inputs, readings.features),
    )
    readings.schema_fields |= shape | {
        "input_shape": (window, len(readings.features)),
        "features": columns_of(names_of(schema.features) or readings.features, scaling),
        "targets": columns_of(names_of(schema.targets) or readings.targets, target_scaling),
        "scale_features": scaling is not None,
        "scale_targets": target_scaling is not None,
        "step": _stated_step(step) if readings.has_times else None,
    }
    by_file = "All rows of a file decided how its numbers and dates are read."
    tie = tie_without_privacy(options, by_file if readings.has_shared_files else None)
    if readings.is_public:
        readings.decided_by_all, tie = [], None
    unscaled = Scaling(np.zeros(len(readings.targets)), np.ones(len(readings.targets)))
    return SeriesData(
        *held.populations(examples),
        input_shape=(window, len(readings.features)),
        class_names=None,
        feature_names=tuple(readings.features),
        scaling=scaling,
        target_names=tuple(readings.targets),
        target_scaling=target_scaling or unscaled,
        **readings.conclude(options, tie),
    )


def _usable_starts(
    readings: Readings,
    sides: np.ndarray,
    stretches: np.ndarray,
    filled: np.ndarray,
    window: int,
    offsets: np.ndarray,
    notes: list[str],
) -> np.ndarray:
    """The first rows of the windows that lie in one stretch with their labels, and lack nothing."""
    features, targets = map(readings.places_of, (readings.features, readings.targets))
    span, is_test = int(offsets.max()), sides == TEST
    ahead = span - window + 1
    last_rows = np.arange(min(span, len(stretches)), len(stretches))
    possible = (last_rows - span)[stretches[last_rows] <= last_rows - span]
    possible = possible[sides[possible] != LEFT_OUT]
    split = " (the last fifth is for testing)" * (readings.sides is None)
    _check_both_sides(
        is_test[possible],
        f"{readings.origin} has no {window + ahead} consecutive {{}} rows of one client, which a "
        f"window and its target need{split}; lower window or horizon, or check time_columns.",
    )
    starts = possible[
        _is_complete(filled[:, features], possible, np.arange(window))
        & _is_complete(readings.values[:, targets], possible, offsets)
        & _is_complete(filled[:, targets], possible, offsets - ahead)
    ]
    if (missing := np.isnan(readings.values).sum(axis=0)).any():
        counts = ", ".join(
            f"{n} in {c!r}" for c, n in zip(readings.columns, missing, strict=True) if n
        )
        summary = f"Missing values: {missing.sum()} ({counts})"
        _check_both_sides(
            is_test[starts],
            f"{readings.origin}: every {{}} window lacks an input or a target. {summary}; "
            "leave the emptiest out of feature_columns and target_columns.",
        )
        notes.append(
            f"{summary}. An input repeats the last value for up to {window} steps. Windows dropped "
            f"for a longer gap or a missing target: {len(possible) - len(starts)} "
            f"of {len(possible)}."
        )
    return starts


def _check_both_sides(is_test: np.ndarray, message: str) -> None:
    if is_test.all() or not is_test.any():
        raise ValueError(message.replace("{}", "training" if is_test.all() else "test"))


def _measure_scalings(
    readings: Readings, rows: list[np.ndarray], schema: Schema
) -> tuple[Scaling | None, Scaling | None]:
    """Scales the features and the targets: as the schema says, or else by the training `rows`.

    `rows` has an entry for each client. Targets that the schema does not list are scaled as its
    features of the same name.
    """
    measured = functools.cache(
        lambda: measure_scaling([readings.values[own] for own in rows], readings.columns)
    )

    def complete(names: list[str], columns: list[Column], scale: bool | None) -> Scaling | None:
        if scale is False:
            return None
        given = scaling_of(columns)
        if not np.isnan(given.mean).any():
            return given
        readings.decided_by_all.append("the scaling")
        places = readings.places_of(names)
        return with_measured(given, Scaling(*(part[places] for part in measured())))

    features = list(schema.features or map(Column, readings.features))
    by_name = dict(zip(readings.features, features, strict=True))
    targets = list(schema.targets or (by_name.get(n, Column(n)) for n in readings.targets))
    return (
        complete(readings.features, features, schema.scale_features),
        complete(readings.targets, targets, schema.scale_targets),
    )


def _find_step(readings: Readings, of_schema: str | float | None) -> Step | None:
    """Finds the step: the schema's, or else the median gap between a client's rows, if any."""
    gaps = np.diff(readings.times)[np.diff(readings.owners) == 0]
    if not len(gaps):
        return None
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    if of_schema is None or not readings.has_times:
        return usual
    has_dates, step = gaps.dtype.kind == "m", None
    if has_dates == isinstance(of_schema, str):
        with contextlib.suppress(ValueError):
            step = pd.Timedelta(of_schema).to_timedelta64() if has_dates else of_schema
    if not step or _is_hole(gaps, step).all():
        raise ValueError(
            f"The schema's step is {of_schema!r}, and that of {readings.origin} is "
            f"{_stated_step(usual)!r}; resample the series, or change the schema."
        )
    return step


def _stated_step(step: Step) -> str | float:
    """Spells a step as a schema gives it."""
    return str(pd.Timedelta(step)) if isinstance(step, np.timedelta64) else float(step)


def _is_hole(gaps: np.ndarray, step: Step) -> np.ndarray:
    return ~(np.abs(gaps / step - 1) <= _STEP_TOLERANCE)


def _find_stretches(
    readings: Readings, sides: np.ndarray, step: Step | None, notes: list[str]
) -> np.ndarray:
    """For each row, the first row of its stretch: one client, one side of the split, no hole."""
    is_same_client = np.diff(readings.owners) == 0
    is_hole = np.zeros(len(is_same_client), bool)
    if step is not None:
        is_hole = is_same_client & _is_hole(np.diff(readings.times), step)
        shown = _stated_step(step) if isinstance(step, np.timedelta64) else f"{step:g}"
        notes.append(f"One step is {shown}. Holes or uneven steps in time: {is_hole.sum()}.")
    is_first = np.concatenate([[True], ~is_same_client | is_hole | (np.diff(sides) != 0)])
    return np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), 0))


def _carry_forward(values: np.ndarray, stretches: np.ndarray, limit: int) -> np.ndarray:
    """Fills a gap with the last value of its stretch, if that is at most `limit` rows back."""
    rows = np.arange(len(values))[:, None]
    last_seen = np.maximum.accumulate(np.where(np.isnan(values), -1, rows), axis=0)
    is_near = last_seen >= np.maximum(stretches[:, None], rows - limit)
    return np.where(is_near, np.take_along_axis(values, last_seen, axis=0), np.nan)


def _is_complete(values: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Whether the rows at these consecutive offsets from each start hold no NaN."""
    gaps_before = np.concatenate([[0], np.cumsum(np.isnan(values).any(axis=1))])
    return gaps_before[starts + offsets.max() + 1] == gaps_before[starts + offsets.min()]
