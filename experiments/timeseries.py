"""Trains a forecaster on clients' time series, and compares it with repeating the last value.

Examples:
  tff-fl-timeseries --output_dir=runs/generated
  tff-fl-timeseries --data=stations/ --time_columns=year,month,day,hour --target_columns=PM2.5
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tff_fl
from tff_fl._internal.choices import TARGETS
from tff_fl._internal.csv_files import write_table

from .flags import data_flags
from .flags.command import run_command, start_tensorflow
from .flags.options import Flag, Options, among, with_defaults
from .tasks import models, trainer
from .tasks.measures import Outputs
from .tasks.model_fns import forecaster_fn, label_shape

if TYPE_CHECKING:
    from tff_fl.data import SeriesData

MODELS = {"gru": "gru", "lstm": "lstm"}
_ERRORS, _PLOT = "forecast_errors.csv", "forecast.png"
READER_FLAGS = [
    Flag("client_column", str, None, "For one CSV with several clients."),
    Flag("time_columns", list, None, "One column, or several such as year,month,day,hour."),
    Flag("feature_columns", list, None, "By default the columns of numbers."),
    Flag("target_columns", list, None, "By default the features."),
    data_flags.SCHEMA,
    Flag("window", int, 24, "How many steps the model sees."),
    Flag("target", TARGETS, "horizon", "What it predicts."),
    Flag("horizon", int, 6, "How many steps ahead the target horizon lies."),
    Flag("validation_fraction", float, 0.0, "The share of clients to hold out.", brief=False),
    *among(data_flags.SOURCE_FLAGS, "decimal", "infinite_as_missing"),
    Flag("encoding", str, None, "Such as cp1252. By default UTF-8.", brief=False),
    Flag("date_format", str, None, "For strptime, where the dates leave it open.", brief=False),
    *among(data_flags.SOURCE_FLAGS, "split_column", "test_value", "keep_repeats"),
]
GROUPS = {
    "Data and model": [
        Flag("data", str, None, "CSV or Parquet: one file, or one per client. Else generated."),
        Flag("model", str, "gru", "gru, lstm, module:factory or a .keras file."),
        *models.FLAGS,
        *READER_FLAGS,
        data_flags.DRAFT,
    ],
    # A client has a window for every row, so an epoch is far too long a round.
    **with_defaults(
        trainer.GROUPS, client_steps_per_round=10, client_batch_size=32, rounds_per_eval=25
    ),
}


def train(options: Options) -> None:
    the_trainer = trainer.Trainer(options, "timeseries", MODELS)
    the_trainer.check_flags(READER_FLAGS)
    if options.given("write_schema"):
        the_trainer.write_draft(tff_fl.data.load_series)
        return

    def factory_for(data: "SeriesData") -> models.Factory:
        shapes = {"input_shape": data.input_shape, "output_shape": label_shape(data)}
        return the_trainer.model.factory(options.take("model"), **shapes)

    start_tensorflow()
    from .tasks.forecasts import Forecasts, persistence_loss

    measures = the_trainer.measures
    with the_trainer.runtime:
        data, build = the_trainer.read(tff_fl.data.load_series, factory_for)
        baseline = {"persistence_loss": persistence_loss(data, measures.loss(Outputs()))}
        result, folder = the_trainer.train(
            data,
            forecaster_fn(build, data, measures),
            lambda row: baseline if "test_loss" in row else {},
            derived_files=[_ERRORS, _PLOT],
        )
    forecasts = Forecasts(result.model, data)
    shows_clients = options.applied.get("figures_without_noise", True)
    errors = forecasts.errors(by_client=shows_clients)
    if not (folder / _ERRORS).exists():
        write_table(folder / _ERRORS, errors)
    if shows_clients and not (folder / _PLOT).exists():
        forecasts.draw(folder / _PLOT)
    print(f"\n{'':16} {'MAE':>10} {'RMSE':>10}   Persistence's MAE and RMSE")
    for row in errors[: len(data.target_names)]:
        figures = [row[name] for name in ("mae", "rmse", "persistence_mae", "persistence_rmse")]
        print(f"{row['target']:16}", *(f"{figure:10.4g}" for figure in figures))
    print(f"The results are in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(train, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
