"""`load_series`: from a series' source and options to clients."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_fl._internal.checks import listed, refuse_given, whole_number
from tff_fl._internal.choices import TARGETS
from tff_fl.data.clients.federated_data import with_source
from tff_fl.data.clients.names import POOLED
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.data.options import Options
from tff_fl.data.schemas.schema import Schema
from tff_fl.data.series.readings import gather_readings
from tff_fl.data.series.series_data import SeriesData, cut_into_windows
from tff_fl.data.series.series_files import SeriesFile, read_files
from tff_fl.data.tables.table import Table, stand_in_name

_GATEWAYS, _SENSORS, _HOURS = 8, 7, 1000


def load_series(
    source: str | os.PathLike[str] | pd.DataFrame | None = None,
    *,
    schema: Schema | str | os.PathLike[str] | None = None,
    private: bool = False,
    client_column: str | None = None,
    time_columns: Sequence[str] | None = None,
    feature_columns: Sequence[str] | None = None,
    target_columns: Sequence[str] | None = None,
    split_column: str | None = None,
    test_value: object = None,
    window: int | None = None,
    horizon: int | None = None,
    target: str | None = None,
    validation_fraction: float = 0.0,
    decimal: str | None = None,
    date_format: str | None = None,
    infinite_as_missing: bool = False,
    encoding: str | None = None,
    keep_repeats: bool = False,
    seed: int = 0,
) -> SeriesData:
    """Reads time series for forecasting. See docs/series.md.

    Unless the source has a split, the last fifth of each client's rows is for testing.

    Args:
      source: A folder with a CSV or Parquet file per client, one such file, a frame, or None for
        a generated series.
      schema: How to read it: a `Schema`, its file, or a run's folder. By default the data decides.
      private: Reads so that no client's data changes how another's is read, or else refuses.
      client_column: By default "client" or "client_id", or else each file is a client.
      time_columns: One column, or several that form a timestamp. By default found by name.
        A first column without a name is "" or "Unnamed: 0".
      feature_columns: By default the columns of numbers, less running numbers.
      target_columns: By default the features.
      split_column: The column that marks the test rows, or "" for none. By default one that only
        says train or test, or is named like `is_test`.
      test_value: The cell of a test row in that column, where it does not say train or test.
      window: How many steps the model sees. By default the schema's, or 24.
      horizon: For the target "horizon", how many steps past the window it lies. By default 6.
      target: "horizon" (the default), "next" (one step ahead) or "sequence" (the window shifted
        by one step).
      validation_fraction: The share of the training clients to hold out.
      decimal: The decimal mark, "." or ",", where the numbers leave that open.
      date_format: A `strptime` format, where the dates leave it open.
      infinite_as_missing: Reads infinite values as missing, instead of refusing them.
      encoding: That of the files, such as "cp1252". By default UTF-8.
      keep_repeats: Reads files that repeat each other's readings.
      seed: Decides the validation clients.
    """
    options = Options.of(locals(), "source", "window", "horizon", "target")
    schema = options.schema
    if schema.classes or (schema.input_shape and len(schema.input_shape) != 2):
        raise ValueError("The schema is not one of a series; give that of a forecasting run.")
    shape = _shape_of_examples(window, horizon, target, schema)
    if options.time_columns and not (source is None or isinstance(source, pd.DataFrame)):
        time = [stand_in_name(0) if name == "" else name for name in options.time_columns]
        options = dataclasses.replace(options, time_columns=time)
    readings = gather_readings(*_read(source, options), options)
    readings.is_public = source is None  # Measuring the generated series reveals nothing.
    readings.settings |= shape | {"validation_fraction": validation_fraction, "seed": seed}
    readings.settings |= options.given("encoding")
    own_split = [] if readings.sides is None else [readings.sides]
    return with_source(
        cut_into_windows(readings, shape, options),
        readings.client_names,
        [readings.owners, readings.fingerprinted_times, readings.values, *own_split],
    )


def _shape_of_examples(
    window: int | None, horizon: int | None, target: str | None, schema: Schema
) -> dict[str, Any]:
    """Settles the window, the target and the horizon: by the options, the schema or defaults."""
    target = (schema.target or "horizon") if target is None else target
    if target not in TARGETS:
        raise ValueError(f"target must be one of {listed(TARGETS)}, not {target!r}.")
    window = (schema.window or 24) if window is None else window
    shape = {"window": whole_number("window", window, minimum=1), "target": target}
    if target != "horizon":
        refuse_given(f"target={target}, which looks one step ahead", horizon=horizon)
        return shape
    horizon = (schema.horizon or 6) if horizon is None else horizon
    return shape | {"horizon": whole_number("horizon", horizon, minimum=1)}


def _read(
    source: str | os.PathLike[str] | pd.DataFrame | None,
    options: Options,
) -> tuple[str, list[SeriesFile]]:
    """Reads the source's rows, and returns them after the name that messages give it."""
    if source is None:
        refuse_given(
            "the generated series",
            decimal=options.decimal,
            date_format=options.date_format,
            encoding=options.encoding,
            infinite_as_missing=options.infinite_as_missing,
        )
        table = Table.of_frame(_generate_series(), "The generated series")
    elif isinstance(source, pd.DataFrame):
        refuse_given("a frame", encoding=options.encoding)
        if isinstance(source.index, pd.DatetimeIndex) and source.index.name not in source.columns:
            source = source.reset_index(names=source.index.name or "timestamp")
        table = Table.of_frame(source)
    else:
        used = options.feature_columns or options.target_columns or options.named_features
        named = [options.client_column, *(options.time_columns or ()), *used]
        path, expected = Path(source).expanduser(), [name for name in named if name]
        return str(source), read_files(path, expected, options)
    return table.origin, [SeriesFile(POOLED, table)]


def _generate_series() -> pd.DataFrame:
    """Generates hourly readings of eight gateways: a daily and a weekly wave, plus noise."""
    generator = stream(0, Draw.GENERATED_SERIES)
    hours = np.arange(_HOURS)[:, None]
    sensor_phases = generator.uniform(0, 2 * np.pi, (2, _SENSORS))
    frames = []
    for gateway in range(_GATEWAYS):
        daily, weekly = sensor_phases + generator.uniform(0, 2 * np.pi, (2, 1))
        values = (
            generator.normal(20, 1, _SENSORS)
            + 5 * np.sin(2 * np.pi * hours / 24 + daily)
            + 2 * np.sin(2 * np.pi * hours / 168 + weekly)
            + generator.normal(0, 0.5, (_HOURS, _SENSORS))
        )
        frame = pd.DataFrame(values, columns=[f"sensor_{i + 1}" for i in range(_SENSORS)])
        times = np.datetime64("2024-01-01T00", "ns") + hours[:, 0].astype("timedelta64[h]")
        frames.append(frame.assign(client=f"gateway_{gateway + 1}", time=times))
    return pd.concat(frames, ignore_index=True)
