"""Time series -> clients whose examples are windows."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tff_fl.choices import TARGETS
from tff_fl.data.checks import listed, refuse_given, whole_number
from tff_fl.data.clients.dealing import Holdings
from tff_fl.data.clients.federated_data import FederatedData, with_source
from tff_fl.data.clients.groups import Groups
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.scaling import Scaling, federated_adder, measure_scaling
from tff_fl.data.files import UTF_8
from tff_fl.data.series import windows
from tff_fl.data.series.generated import generate_series
from tff_fl.data.series.readings import Readings, gather_readings, read_tables
from tff_fl.data.tables.column_roles import as_names
from tff_fl.data.tables.table import Table, stand_in_name


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesData(FederatedData):
    """Windows `[window, features]` with labels `[targets]` or `[window, targets]`, both scaled.

    Attributes:
      target_names: The name of each entry along the last axis of `y`.
      target_scaling: `y * std + mean` is in the data's own units.
    """

    target_names: tuple[str, ...] = dataclasses.field()
    target_scaling: Scaling = dataclasses.field()
    _windows: windows.Windows = dataclasses.field(repr=False)

    def persistence(self, population: Population, id: int) -> np.ndarray:
        """The forecast that repeats each target's last observed value, like `arrays(id)[1]`."""
        return self._windows.persistence(self._starts(population, id))

    def forecast_times(self, population: Population, id: int) -> np.ndarray:
        """The time of each label in `arrays(id)[1]`: datetime64, or float64 without dates."""
        return self._windows.times[self._windows.label_rows(self._starts(population, id))]

    def _starts(self, population: Population, id: int) -> np.ndarray:
        if population._examples is not self._windows:
            raise ValueError("The population must be this data's train, test or validation.")
        return population._rows_of(id)


def load_series(
    source: str | os.PathLike[str] | pd.DataFrame | None = None,
    *,
    client_column: str | None = None,
    time_columns: Sequence[str] | None = None,
    feature_columns: Sequence[str] | None = None,
    target_columns: Sequence[str] | None = None,
    window: int = 24,
    horizon: int | None = None,
    target: str = "horizon",
    validation_fraction: float = 0.0,
    decimal: str | None = None,
    date_format: str | None = None,
    infinite_as_missing: bool = False,
    encoding: str | None = None,
    seed: int = 0,
) -> SeriesData:
    """Reads time series for forecasting. The last fifth of each client's rows is for testing.

    The scaling comes from a `tff.federated_sum`, which runs in the current TFF context.

    Args:
      source: A folder with a CSV per client, one CSV or frame, or None for a generated series.
      client_column: By default "client" or "client_id", or else each file is a client.
      time_columns: One column, or several that form a timestamp. By default found by name.
        A first column without a name is "" or "Unnamed: 0".
      feature_columns: By default the columns of numbers, less running numbers.
      target_columns: By default the features.
      window: How many steps the model sees.
      horizon: For the target "horizon", how many steps past the window it lies. By default 6.
      target: "horizon", "next" (one step ahead) or "sequence" (the window shifted by one step).
      validation_fraction: The share of the training clients to hold out.
      decimal: The decimal mark, "." or ",", where the numbers leave that open.
      date_format: A `strptime` format, where the dates leave it open.
      infinite_as_missing: Reads infinite values as missing, instead of refusing them.
      encoding: That of the files, such as "cp1252". By default UTF-8.
      seed: Decides the validation clients.
    """
    if target not in TARGETS:
        raise ValueError(f"target must be one of {listed(TARGETS)}, not {target!r}.")
    window = whole_number("window", window, minimum=1)
    settings = {
        "window": window,
        "target": target,
        "validation_fraction": validation_fraction,
        "seed": seed,
    }
    if target == "horizon":
        ahead = whole_number("horizon", 6 if horizon is None else horizon, minimum=1)
        settings["horizon"] = ahead
    else:
        refuse_given(f"target={target}, which looks one step ahead", horizon=horizon)
        ahead = 1

    time, features, targets = map(as_names, (time_columns, feature_columns, target_columns))
    if source is None:
        origin = "The generated series"
        refuse_given(
            "the generated series",
            decimal=decimal,
            date_format=date_format,
            encoding=encoding,
            infinite_as_missing=infinite_as_missing or None,
        )
        tables = [("all", Table.of_frame(generate_series(), origin))]
    elif isinstance(source, pd.DataFrame):
        origin = "The frame"
        refuse_given("a frame", encoding=encoding)
        if isinstance(source.index, pd.DatetimeIndex) and source.index.name not in source.columns:
            source = source.reset_index(names=source.index.name or "timestamp")
        tables = [("all", Table.of_frame(source, origin))]
    else:
        origin = str(source)
        time = time and [stand_in_name(0) if name == "" else name for name in time]
        expected = [*(as_names(client_column) or ()), *(time or ()), *(features or targets or ())]
        tables = read_tables(Path(source).expanduser(), expected, encoding or UTF_8)
        settings |= {"encoding": encoding} if encoding else {}
    readings = gather_readings(
        origin,
        tables,
        client_column=client_column,
        time_columns=time,
        feature_columns=features,
        target_columns=targets,
        decimal=decimal,
        date_format=date_format,
        infinite_as_missing=bool(infinite_as_missing),
    )
    del tables  # Their cells take far more memory than the numbers.
    data = _cut(readings, window, ahead, target == "sequence", validation_fraction, seed)
    return with_source(
        dataclasses.replace(data, settings=readings.settings | settings),
        readings.client_names,
        [readings.owners, readings.fingerprinted_times, readings.values],
    )


def _cut(
    readings: Readings, window: int, ahead: int, is_sequence: bool, fraction: float, seed: int
) -> SeriesData:
    notes = list(readings.notes)
    features, targets = (
        [readings.columns.index(name) for name in names]
        for names in (readings.features, readings.targets)
    )
    is_test = windows.mark_last_fifth(readings.owners)
    stretches = windows.find_stretches(readings, is_test, notes)
    filled = windows.carry_forward(readings.values, stretches, limit=window)

    span = window + ahead - 1
    last_rows = np.arange(min(span, len(stretches)), len(stretches))
    possible = (last_rows - span)[stretches[last_rows] <= last_rows - span]
    _check_both_sides(
        is_test[possible],
        f"{readings.origin} has no {window + ahead} consecutive {{}} rows of one client, which a "
        "window and its target need (the last fifth is for testing); lower window or horizon, "
        "or check time_columns.",
    )
    offsets = np.arange(1, window + 1) if is_sequence else np.array(span)
    starts = possible[
        windows.is_complete(filled[:, features], possible, np.arange(window))
        & windows.is_complete(readings.values[:, targets], possible, offsets)
        & windows.is_complete(filled[:, targets], possible, offsets - ahead)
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

    def by_client(rows: np.ndarray) -> Groups:
        return Groups.by_owner(rows, readings.owners[rows], len(readings.client_names))

    holdings = Holdings.of_clients(
        readings.client_names,
        by_client(starts[~is_test[starts]]),
        by_client(starts[is_test[starts]]),
        notes,
    )
    train, validation = holdings.hold_out(fraction, seed)
    training_rows = by_client(np.flatnonzero(~is_test))
    mean, std = measure_scaling(
        [readings.values[training_rows[readings.owners[own[0]]]] for own in train.values()],
        readings.columns,
        federated_adder((3, len(readings.columns))),
    )
    scaled = ((filled - mean) / std).astype(np.float32)
    examples = windows.Windows(
        scaled.take(features, axis=1),
        scaled.take(targets, axis=1),
        readings.times,
        window,
        offsets,
        ahead,
        readings.fingerprinted_times,
    )
    return SeriesData(
        train=Population(examples, holdings.names, train),
        test=Population(examples, holdings.names, holdings.test),
        validation=Population(examples, holdings.names, validation) if validation else None,
        input_shape=(window, len(features)),
        class_names=None,
        feature_names=tuple(readings.features),
        scaling=Scaling(mean[features], std[features]),
        notes=tuple(notes),
        settings={},
        target_names=tuple(readings.targets),
        target_scaling=Scaling(mean[targets], std[targets]),
        _windows=examples,
    )


def _check_both_sides(is_test: np.ndarray, message: str) -> None:
    if is_test.all() or not is_test.any():
        raise ValueError(message.replace("{}", "training" if is_test.all() else "test"))
