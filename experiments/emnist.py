"""Trains a classifier of images or table rows on federated clients.

Examples:
  tff-fl-emnist --output_dir=runs/digits
  tff-fl-emnist --data=femnist.npz --model=cnn --keep=dense=410 --output_dir=runs/femnist
  tff-fl-emnist --data=visits.csv --client_column=clinic --label_column=outcome
"""

from collections.abc import Sequence

import tff_fl
from tff_fl.choices import PARTITIONS

from .cli import algorithm_flags, user_code
from .cli.command import run_command, start_tensorflow
from .cli.options import Flag, Options
from .tasks import pretrained, shrinking, trainer
from .tasks.classifier import classifier_fn

_CNNS = "cnn", "cnn_batch_norm", "cnn_dropout", "cnn_wide"
MODELS = {name: name for name in (*_CNNS, "mlp", "resnet18", "resnet34")}
MODELS["2nn"] = "two_nn"
_CHOICES = f"{', '.join(MODELS)}, module:factory, a .keras file"
TABLE_FLAGS = [
    Flag("client_column", str, None, "A table's column of client names."),
    Flag("label_column", str, None, "A table's column of classes."),
    Flag("feature_columns", list, None, "By default all other columns.", brief=False),
    Flag("decimal", (".", ","), None, "Where a table leaves its decimal mark open.", brief=False),
    Flag("infinite_as_missing", bool, False, "Reads a table's inf as a gap.", brief=False),
]
_READER = [
    Flag("partition", PARTITIONS, None, "Natural if there is one."),
    Flag("num_clients", int, None, "Unless natural. By default 20, or 100 for large data."),
    Flag("validation_fraction", float, 0.0, "The share of training clients to hold out."),
    *TABLE_FLAGS[:3],
    Flag("scale_features", bool, True, "--noscale_features leaves them as they are.", brief=False),
    *TABLE_FLAGS[3:],
    Flag("only_digits", bool, False, "Keeps classes 0 to 9.", brief=False),
    Flag("background", int, 0, "The value of blank pixels: 0 or 1.", brief=False),
    Flag("scale_channels", bool, False, "Standardises each colour of images.", brief=False),
    Flag("dirichlet_alpha", float, 0.5, "The lower, the more skewed.", brief=False),
    Flag("test_clients", int, None, "Tests on only so many clients, for speed.", brief=False),
    Flag("test_by_client", bool, False, "Deals the test set too, unless natural.", brief=False),
]
GROUPS = {
    "Data and model": [
        Flag("data", str, "digits", "digits, emnist, an .npz, a CSV, an .npy, IDX or LEAF folder."),
        Flag("model", str, None, f"{_CHOICES}. Else cnn or mlp."),
        shrinking.FLAG,
        *pretrained.FLAGS,
        *_READER,
        *algorithm_flags.IMAGE_FLAGS,
    ],
    **trainer.GROUPS,
}


def train(options: Options) -> None:
    options = pretrained.with_ranks_as_keep(options)
    source, reader_options = options.take("data"), options.take_given(_READER)
    if model := options.take("model"):
        user_code.require_known_model(model, MODELS)
    shrink = shrinking.read_shrinking(options)
    the_trainer = trainer.Trainer(options, "emnist")
    start = pretrained.Pretrained(options)
    options.refuse_unused()

    start_tensorflow()
    data = tff_fl.data.load(source, seed=options.take("seed"), **reader_options)
    start.require_scaled(data)
    model = options.take("model", "cnn" if len(data.input_shape) == 3 else "mlp")
    build = user_code.model_factory(
        model, MODELS, input_shape=data.input_shape, num_classes=data.num_classes
    )
    with the_trainer.runtime:
        model_fn = classifier_fn(start.applied_to(shrink(build)), data, the_trainer.measures)
        _, folder = the_trainer.train(data, model_fn)
    print(f"The results are in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(train, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
