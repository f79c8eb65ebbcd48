"""Trains a next-word model by speaker, with FedAvg and with clients that fetch only some words.

Examples:
  tff-fl-text --data=plays.txt --output_dir=runs/text
  tff-fl-text --data=plays.txt --max_keys=30,300 --total_rounds=500
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tff_fl
from tff_fl import durable
from tff_fl.csv_files import write_table

from .cli import optimizer_flags, run_flags
from .cli.command import run_command, start_tensorflow
from .cli.options import Flag, Options, with_defaults
from .tasks.derived_files import DerivedFiles
from .tasks.trainer import load_data, settle_data

if TYPE_CHECKING:
    from tff_fl.data import SpeechData
    from tff_fl.training import Result

_FED_AVG = "fed_avg"
_TABLE, _PLOT = "comparison.csv", "comparison.png"
_SGD_RATE = 1.0  # A word's row gets a small share of a batch's gradient.
_READER = [
    Flag("context", int, 3, "How many earlier words the model sees.", minimum=1),
    Flag("output_words", int, 1000, "How many of the commonest words it can guess.", minimum=1),
    Flag("min_count", int, 2, "A rarer word has no embedding.", brief=False, minimum=1),
]
GROUPS = with_defaults(
    {
        "Data and model": [
            Flag(
                "data", str, None, "A text file in which a line such as ROMEO: heads each speech."
            ),
            *_READER,
        ],
        "Algorithm": [
            Flag("max_keys", list, "30,100,300", "Embedding rows per client; a run for each."),
            Flag("client_weighting", ("examples", "uniform"), "examples", "", brief=False),
        ],
        "Optimizers": [
            flag._replace(help=f"By default {_SGD_RATE} for sgd, else 0.001.")
            if flag.name == "client_learning_rate"
            else flag
            for flag in optimizer_flags.FLAGS
        ],
        "Rounds": run_flags.ROUNDS,
        "Where": run_flags.WHERE,
    },
    client_batch_size=32,
)


def compare(options: Options) -> None:
    source, reader_options = options.take("data"), options.take_given(_READER)
    if source is None:
        raise ValueError(
            "Give --data=FILE: a text in which a line such as 'ROMEO:' starts each speech and an "
            "empty line ends it."
        )
    sizes = _read_max_keys(options)
    optimizers = {
        "client": optimizer_flags.read_optimizer(options, "client", _SGD_RATE),
        "server": optimizer_flags.read_optimizer(options, "server"),
    }
    shared = {
        n: options.take(n) for n in ("client_weighting", "client_learning_rate_decay", "seed")
    }
    rounds, runtime = run_flags.read_rounds(options), run_flags.read_runtime(options)
    options.refuse_unused()

    data, provenance = load_data(tff_fl.data.load_speeches, source, shared["seed"], reader_options)
    settle_data(options, data)
    rounds["clients_per_round"] = run_flags.cohort_size(options, len(data.train))
    folder = run_flags.output_dir(options, "text")
    _require_own(folder)
    settings = run_flags.result_settings(options)
    del settings["--max_keys"]  # Each run has its own, so that more can be added later.
    files = {
        "run.flags": options.as_flag_file(),
        "vocabulary.json": json.dumps(data.vocabulary, indent=0, ensure_ascii=False),
    }
    derived = DerivedFiles(folder, [_TABLE, _PLOT])

    start_tensorflow()
    model_fn = next_word_fn(data)
    shared |= {f"{side}_optimizer": build() for side, build in optimizers.items()}

    def run(name: str, process: Any) -> "Result":
        print(f"Training {name}.")
        return tff_fl.training.run(
            process,
            data,
            output_dir=folder / name,
            settings=settings,
            extra_metrics=derived.outdate,
            extra_files=files,
            provenance=provenance,
            **rounds,
        )

    with runtime:
        results = {_FED_AVG: run(_FED_AVG, tff_fl.build_fed_avg(model_fn, **shared))}
        for size in sizes:
            keyed = tff_fl.build_keyed_fed_avg(model_fn, layer="embedding", max_keys=size, **shared)
            results[f"max_keys_{size}"] = run(f"max_keys_{size}", keyed)
    if derived.outdated or not (folder / "run.flags").exists():
        durable.write_text(folder / "run.flags", files["run.flags"])
    _report(folder, results, data, rounds["clients_per_round"])


def next_word_fn(data: "SpeechData") -> Callable[[], Any]:
    import tensorflow as tf
    import tensorflow_federated as tff

    classes = len(data.class_names or ())

    def is_right(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        # Class 0 stands for every other word: it is no guess, and such a word counts as missed.
        guesses = tf.argmax(logits[:, 1:], -1, tf.int32) + 1
        return tf.equal(guesses, tf.cast(tf.reshape(labels, [-1]), tf.int32))

    def model_fn() -> Any:
        return tff.learning.models.from_keras_model(
            tff_fl.models.next_word(data.input_shape, classes, len(data.vocabulary)),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=data.train.element_spec,
            metrics=[lambda: tf.keras.metrics.MeanMetricWrapper(is_right, name="accuracy")],
        )

    return model_fn


def _read_max_keys(options: Options) -> list[int]:
    given = options.take("max_keys")
    if not given or not all(size.isdecimal() and int(size) for size in given):
        raise ValueError(
            f"--max_keys is {','.join(given)!r}; give whole numbers above 0, such as 100,1000."
        )
    return sorted(set(map(int, given)))


def _require_own(folder: Path) -> None:
    if folder.is_file() or (any(folder.glob("*")) and not (folder / _FED_AVG).is_dir()):
        raise FileExistsError(
            f"{folder} holds something other than a run of this command, so it is left alone. "
            "Give a new or empty folder as --output_dir."
        )


def _report(folder: Path, results: Mapping[str, "Result"], data: "SpeechData", cohort: int) -> None:
    labels = np.concatenate([data.test.arrays(id)[1] for id in data.test.ids])
    baseline = float(np.mean(labels == 1))  # Classes go by frequency in the training speeches.
    rows: list[dict[str, Any]] = []
    for name, result in results.items():
        last, total = result.summary["last_round"], result.summary["total"]
        per_client = {
            f"{way}_per_client": round(total[way] / (last["round"] * cohort))
            for way in ("bytes_down", "bytes_up")
        }
        rows.append({"run": name, "test_accuracy": last["test_accuracy"], **per_client})
    rows.append(dict.fromkeys(rows[0], 0) | {"run": "commonest_word", "test_accuracy": baseline})
    if not (folder / _TABLE).exists():
        write_table(folder / _TABLE, rows)
    if not (folder / _PLOT).exists():
        _draw(folder / _PLOT, results, baseline)

    print(f"{'Run':16} {'Accuracy':>8} {'Bytes down':>12} {'Bytes up':>12}  (per client and round)")
    for row in rows:
        print("{:16} {:8.4f} {:12,} {:12,}".format(*row.values()))
    print(
        f"Of the test words, {np.mean(labels == 0):.1%} are not among the "
        f"{len(data.class_names or ()) - 1:,} that the model can guess, and count as missed."
    )
    print(f"The results are in {folder}.")


def _draw(path: Path, results: Mapping[str, "Result"], baseline: float) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="MB sent so far, down and up", ylabel="test accuracy")
    for name, result in results.items():
        sent = np.cumsum([row["bytes_down"] + row["bytes_up"] for row in result.metrics])
        evaluated = [at for at, row in enumerate(result.metrics) if "test_accuracy" in row]
        accuracies = [result.metrics[at]["test_accuracy"] for at in evaluated]
        axes.plot(sent[evaluated] / 1e6, accuracies, marker=".", label=name)
    axes.axhline(baseline, color="grey", linestyle="--", label="commonest_word")
    axes.grid(alpha=0.3)
    axes.legend()
    with durable.replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(compare, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
