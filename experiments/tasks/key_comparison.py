"""The comparison that `tff-fl-text` makes on speeches: FedAvg, and a run for each of --max_keys."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tff_fl
from tff_fl._internal import durable
from tff_fl._internal.choices import is_speeches
from tff_fl._internal.csv_files import write_table

from ..flags import algorithm_flags, optimizer_flags, run_flags
from ..flags.builders import ALGORITHMS, built_in_builder, read_builder
from ..flags.command import start_tensorflow
from ..flags.options import Flag, Options
from . import measures, outputs, trainer
from .model_fns import next_word_fn

if TYPE_CHECKING:
    from tff_fl.data import SpeechData
    from tff_fl.training import Result

_FED_AVG = "fed_avg"
_TABLE, _PLOT = "comparison.csv", "comparison.png"
SGD_RATE = 1.0  # A word's row gets a small share of a batch's gradient.
READER_FLAGS = [
    Flag("context", int, 3, "How many earlier words the model sees.", minimum=1),
    Flag("output_words", int, 1000, "How many of the commonest words it can guess.", minimum=1),
    Flag("min_count", int, 2, "A rarer word has no embedding.", brief=False, minimum=1),
    Flag("encoding", str, None, "Such as cp1252. By default UTF-8.", brief=False),
]
MAX_KEYS = Flag("max_keys", list, "30,100,300", "Embedding rows per client; a run for each.")
_FLAGS = {"data", "algorithm", "max_keys", "rule", "aggregator", "client_weighting"} | {
    flag.name
    for group in (
        READER_FLAGS,
        measures.FLAGS,
        optimizer_flags.FLAGS,
        run_flags.ROUNDS,
        run_flags.WHERE,
    )
    for flag in group
}


def is_asked(options: Options) -> bool:
    """Whether the command names a file of speeches, and nothing that says to make one run of it."""
    options = options.unread()
    of_one_run = "task", "keys", "keep", "schema", "write_schema", "initial_weights"
    if any(map(options.given, of_one_run)) or options.take("algorithm") in ALGORITHMS:
        return False
    return is_speeches(options.take("data"), options.take("text_column"))


def compare(options: Options) -> None:
    """Trains the runs, each in a folder of its own, and writes their table and their figure."""
    for name in (name for name in options.flags if options.given(name) and name not in _FLAGS):
        raise ValueError(
            f"--{name} does not apply to the comparison over --max_keys. For a single run, add "
            "--task=next_word, or for a table --text_column."
        )
    # Without the other flags, whose names a user's builder may have as fields.
    options = options.unread(_FLAGS)
    source, reader_options = options.take("data"), options.take_given(READER_FLAGS)
    builder = built_in_builder("keyed")
    if options.given("algorithm"):
        builder = read_builder(options, [], supplied=["layer", "max_keys"])
    algorithm = algorithm_flags.Algorithm(options, builder, SGD_RATE)
    if builder.names("max_keys"):
        variants = {f"max_keys_{size}": {"max_keys": size} for size in _read_max_keys(options)}
    else:
        variants = {f"own_{builder.name}": {}}
    rounds, runtime = run_flags.read_rounds(options), run_flags.read_runtime(options)
    callbacks, the_measures = run_flags.read_callbacks(options), measures.Measures(options)
    options.refuse_unused()
    # From a copy, or run.flags would give FedAvg's defaults to a builder that has its own.
    fed_avg = algorithm_flags.Algorithm(options.unread(), built_in_builder(_FED_AVG), SGD_RATE)

    data = tff_fl.data.load_speeches(source, seed=options.take("seed"), **reader_options)
    trainer.settle_data(options, data)
    outputs.show_data(data)
    cohort = rounds["clients_per_round"] = run_flags.cohort_size(options, len(data.train))
    folder = run_flags.output_dir(options, "text")
    _require_own(folder)
    settings = run_flags.result_settings(options)
    settings.pop("--max_keys", None)  # Each run has its own, so that more can be added later.
    files = {
        "run.flags": options.as_flag_file(),
        "vocabulary.json": json.dumps(data.vocabulary, indent=0, ensure_ascii=False),
    }
    derived = outputs.DerivedFiles(folder, [_TABLE, _PLOT])

    start_tensorflow()
    shapes = data.input_shape, len(data.class_names or ()), len(data.vocabulary)
    model_fn = next_word_fn(lambda: tff_fl.models.next_word(*shapes), data, the_measures)

    def run(name: str, algorithm: algorithm_flags.Algorithm, **known: Any) -> "Result":
        print(f"Training {name}.")
        return trainer.run(
            algorithm.build(model_fn, data.train.ids, cohort, layer="embedding", **known),
            data,
            model_fn,
            callbacks,
            derived,
            output_dir=folder / name,
            settings=settings,
            extra_files=files,
            **rounds,
        )

    with runtime:
        results = {_FED_AVG: run(_FED_AVG, fed_avg)}
        results |= {name: run(name, algorithm, **known) for name, known in variants.items()}
    if derived.outdated or not (folder / "run.flags").exists():
        durable.write_text(folder / "run.flags", files["run.flags"])
    _report(folder, results, data, cohort)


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
            f"{way}_per_client": round(total[way] / (last["round"] * cohort)) if way in last else ""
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
        name, accuracy, *sent = row.values()  # A user's process may count no bytes.
        print(
            f"{name:16} {accuracy:8.4f}",
            *(f"{each:12,}" if each != "" else " " * 12 for each in sent),
        )
    print(
        f"Of the test words, {np.mean(labels == 0):.1%} are not among the "
        f"{len(data.class_names or ()) - 1:,} that the model can guess, and count as missed."
    )
    print(f"The results are in {folder}.")


def _draw(path: Path, results: Mapping[str, "Result"], baseline: float) -> None:
    from tff_fl._internal import figures

    with figures.drawing([path]) as figure:
        (axes,), lines = figure.axes, []
        # Curves are comparable only along what every run has counted.
        ways = [
            way
            for way in ("down", "up")
            if all(f"bytes_{way}" in result.metrics[-1] for result in results.values())
        ]
        for number, result in enumerate(results.values()):
            rows = result.metrics
            sent = np.cumsum(
                [sum(row[f"bytes_{way}"] for way in ways) if ways else 1 for row in rows]
            )
            evaluated = [at for at, row in enumerate(rows) if "test_accuracy" in row]
            style = figures.curve_style(number, len(results), len(evaluated))
            accuracies = [rows[at]["test_accuracy"] for at in evaluated]
            lines += axes.plot(sent[evaluated], accuracies, **style)
        if ways:
            figures.measure_along_x(axes, f"Bytes {' and '.join(ways)}, over all clients", "B")
        else:
            axes.set_xlabel("Round")
        lines.append(axes.axhline(baseline, color="grey", linewidth=0.8))
        figures.name_y(axes, "test_accuracy")
        figures.add_legend(figure, lines, [*results, "commonest_word"])
