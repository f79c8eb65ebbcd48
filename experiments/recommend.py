"""Trains a recommender with a client for each user, and compares it with the most popular items.

Examples:
  tff-fl-recommend --output_dir=runs/synthetic
  tff-fl-recommend --data=plays.csv --client_column=listener --item_column=song --total_rounds=2000
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tff_fl

from . import timeseries
from .flags import data_flags
from .flags.command import run_command, start_tensorflow
from .flags.options import Flag, Options, among, with_defaults
from .tasks import models, trainer
from .tasks.model_fns import recommender_fn

if TYPE_CHECKING:
    from tff_fl.data import InteractionData

MODELS = {"cosine": "recommender"}
_SHARED = "split_column", "test_value", "date_format", "decimal", "encoding"
SOURCE_FLAGS = [
    Flag("client_column", str, None, "The column of users. By default user or user_id."),
    Flag("item_column", str, None, "The column of items. By default item or item_id."),
    Flag("time_columns", list, None, "Without a split, a user's latest items are the test."),
    *among(timeseries.READER_FLAGS, *_SHARED),
]
READER_FLAGS = [
    *SOURCE_FLAGS,
    data_flags.SCHEMA,
    Flag("history", int, 32, "How many of a user's items the model sees.", minimum=1),
    Flag("max_items", int, None, "Keeps only so many of the commonest items.", minimum=2),
    *among(data_flags.READER_FLAGS, "validation_fraction"),
]
GROUPS = {
    "Data and model": [
        Flag("data", str, None, "CSV or Parquet with a row for a user's item. Else synthetic."),
        Flag("model", str, "cosine", "cosine, module:factory or a .keras file."),
        *models.OF_BUILT_IN["recommender"].values(),
        *models.FLAGS,
        *READER_FLAGS,
        data_flags.DRAFT,
    ],
    # A client takes one step. Under server SGD the row of a rare item would hardly move.
    **with_defaults(
        trainer.GROUPS,
        keys=["items=256"],
        client_batch_size=1000,
        server_optimizer="adam",
        server_learning_rate=0.01,
        server_beta_2=0.99,
        rounds_per_eval=50,
    ),
}


def train(options: Options) -> None:
    the_trainer = trainer.Trainer(options, "recommend", MODELS)
    the_trainer.check_flags(READER_FLAGS)
    if options.given("write_schema"):
        the_trainer.write_draft(tff_fl.data.load_interactions)
        return

    def factory_for(data: "InteractionData") -> models.Factory:
        shapes = {"input_shape": data.input_shape, "num_classes": data.num_classes}
        return the_trainer.model.factory(options.take("model"), **shapes)

    start_tensorflow()
    from tff_fl.evaluation.ranking import most_popular

    with the_trainer.runtime:
        data, build = the_trainer.read(tff_fl.data.load_interactions, factory_for)
        popular = {}
        if options.applied.get("figures_without_noise", True):  # The counts have no noise.
            popular = {f"popular_{name}": value for name, value in most_popular(data).items()}
        _, folder = the_trainer.train(
            data,
            recommender_fn(build, data, the_trainer.measures),
            lambda row: popular if "test_loss" in row else {},
        )
    print(f"The results are in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(train, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
