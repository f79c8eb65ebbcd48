"""Trains a model of text on federated clients: it classifies, tags, or guesses the next word.

The server's default is Adagrad, under which rare words learn. Clients hold the whole model unless
--keys or --keep is given. A file of speeches with neither of those, and no --task, gives a
comparison instead: FedAvg and a run for each of --max_keys, with SGD on the server.

Examples:
  tff-fl-text --keys=embedding=200 --output_dir=runs/synthetic
  tff-fl-text --data=posts.csv --text_column=body --client_column=author --keys=embedding=500
  tff-fl-text --data=posts.csv --text_column=body --label_column=tags --tag_separator='|'
  tff-fl-text --data=plays.txt --keys=embedding=300 --keys=logits=300
  tff-fl-text --data=plays.txt --max_keys=30,300 --total_rounds=500
"""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tff_fl
from tff_fl._internal.choices import TEXT_TASKS, VOCABULARY_CHOICES

from .flags import data_flags
from .flags.builders import ALGORITHMS
from .flags.command import run_command, start_tensorflow
from .flags.options import Flag, Options, among, with_defaults
from .tasks import key_comparison, model_files, models, trainer
from .tasks.model_fns import predictor_fn

if TYPE_CHECKING:
    from tff_fl.data import Schema, TextData

MODELS = {name: name for name in ("bag_of_words", "next_word")}
_OF_TABLES = """
client_column label_column schema partition num_clients validation_fraction split_column test_value
labels_are_classes keep_repeats test_only_classes dirichlet_alpha test_clients test_by_client
""".split()  # noqa: SIM905
READER_FLAGS = [
    Flag("text_column", str, None, "A table's column of text. By default the one named text."),
    Flag("task", TEXT_TASKS, None, "By default the first, and for speeches the last."),
    Flag("tag_separator", str, None, "Tags the rows. What stands between two tags: | or space."),
    *among(data_flags.READER_FLAGS, *_OF_TABLES),
    Flag("vocabulary_size", int, None, "Keeps only so many words.", minimum=1),
    Flag("vocabulary_by", VOCABULARY_CHOICES, "frequency", "Which words it keeps.", brief=False),
    Flag("max_words", int, None, "A row's distinct words. By default 128.", brief=False, minimum=1),
    Flag("max_tags", int, 1000, "How many of the commonest it can give.", brief=False, minimum=1),
    *key_comparison.READER_FLAGS,
]
# They choose the words and the outputs, where no schema lists them.
CHOOSING_FLAGS = "min_count", "vocabulary_size", "vocabulary_by", "max_tags", "output_words"
_OF_THE_SERVER = {
    "server_optimizer": "By default adagrad, and sgd in the comparison.",
    "server_learning_rate": "For adagrad, 1 with bag_of_words and else 0.03. For sgd 1, else 0.01.",
    "server_epsilon": "For adagrad 1e-5, or 1e-9 with tags. For adam 1e-7, and for yogi 1e-3.",
    "server_initial_accumulator": "0 by default, and 1e-6 for yogi.",
}
_HELP = _OF_THE_SERVER | {
    "algorithm": f"{', '.join(ALGORITHMS)}, module:builder. By default fed_avg, or "
    "submodel with --keys or --keep.",
    "average": "By default cohort under adagrad, and else holders.",
    "client_learning_rate": f"By default {key_comparison.SGD_RATE} for sgd, else 0.001.",
}
_COMPARING = "speeches, no --task, --keys or --keep, and a builder that takes max_keys"
GROUPS = with_defaults(
    {
        "Data and model": [
            Flag(
                "data", str, None, "A table, a folder of them, or speeches. Else synthetic posts."
            ),
            Flag("model", str, None, f"{', '.join(MODELS)}, module:factory or a .keras file."),
            *models.FLAGS,
            *READER_FLAGS,
            data_flags.DRAFT,
        ],
        **{
            title: [flag._replace(help=_HELP.get(flag.name, flag.help)) for flag in group]
            for title, group in trainer.GROUPS.items()
        },
        "Comparison": [key_comparison.MAX_KEYS._replace(needs=_COMPARING)],
    },
    algorithm=None,
    client_weighting="examples",
    average=None,
    client_batch_size=32,
)


def set_defaults(options: Options) -> None:
    """Sets the defaults of a single run, which depend on its task and its model."""
    from tff_fl.data.text.loading import default_task

    def value(name: str) -> Any:
        return options.take(name) if options.given(name) else None

    source, text, separator = map(value, ("data", "text_column", "tag_separator"))
    task = value("task") or default_task(source, text, separator, _schema_in_use(options))
    options.set_default("model", "next_word" if task == "next_word" else "bag_of_words")
    has_keys = value("keys") not in (None, ["none"])
    has_tiers = value("exit_after") or len(value("adapter_rank") or ()) > 1
    is_cut = has_keys or has_tiers or options.given("keep")
    defaults = {
        "algorithm": "submodel" if is_cut else "fed_avg",
        # Adagrad makes up for the cohort's large divisor, and then learns more than with "holders".
        "average": "cohort" if value("server_optimizer") in (None, "adagrad") else "holders",
        "client_learning_rate": key_comparison.SGD_RATE,
        "server_optimizer": "adagrad",
        "server_learning_rate": 1.0 if options.take("model") == "bag_of_words" else 0.03,
        "server_initial_accumulator": 0.0,
        # The loss is a mean over the tags, so each one's gradient is small.
        "server_epsilon": 1e-9 if task == "multi_label" else 1e-5,
    }
    for name, default in defaults.items():
        options.set_default(name, default)


def _schema_in_use(options: Options) -> "Schema":
    """Returns the given schema, or else that of the run whose model this one starts from."""
    if options.given("schema"):
        return tff_fl.data.Schema.read(options.take("schema"))
    options.take_given(map(options.flags.__getitem__, ("model", "initial_weights")))
    weights = model_files.starting_file(options)
    return tff_fl.data.Schema.of(weights and model_files.run_of(weights))


def train(options: Options) -> None:
    set_defaults(options)
    the_trainer = trainer.Trainer(options, "text", MODELS)
    the_trainer.check_flags(READER_FLAGS)
    if options.given("write_schema"):
        the_trainer.write_draft(tff_fl.data.load_text)
        return

    def factory_for(data: "TextData") -> models.Factory:
        return the_trainer.model.factory(
            options.take("model"),
            input_shape=data.input_shape,
            num_classes=len(data.class_names or data.target_names or ()),
            vocabulary_size=len(data.vocabulary),
        )

    start_tensorflow()
    with the_trainer.runtime:
        data, build = the_trainer.read(tff_fl.data.load_text, factory_for)
        vocabulary = json.dumps(data.vocabulary, indent=0, ensure_ascii=False)
        _, folder = the_trainer.train(
            data,
            predictor_fn(build, data, the_trainer.measures),
            extra_files={"vocabulary.json": vocabulary},
        )
    print(f"The results are in {folder}.")


def _train_or_compare(options: Options) -> None:
    if key_comparison.is_asked(options):
        key_comparison.compare(options)
    else:
        train(options)


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(_train_or_compare, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
