"""Measures a finished run's saved models on other data, for each tier and each client.

The data is read through the run's schema: features and classes are matched by name, and scaled as
in training. Examples that the model trained on are left out. Loading a model and importing what
run.flags names can run code, so use only folders that you trust.

Examples:
  tff-fl-evaluate runs/visits --data=other_hospital.csv
  tff-fl-evaluate runs/tiers --output_dir=runs/tiers_by_client
"""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_fl._internal.csv_files import write_table

from . import emnist, recommend, text, timeseries
from .flags.command import run_command, start_tensorflow
from .flags.options import Flag, Options, among
from .reports.tables import Verbatim, markdown_table
from .tasks.models import TEST_IS_UNSEEN

_OF_ROWS = "encoding", "client_column", "split_column", "test_value", "keep_repeats"
_OF_DATA = (*_OF_ROWS, "decimal", "infinite_as_missing")
_OF_COLUMNS = "label_column", "label_columns", "feature_columns"
_OF_TABLES = (*_OF_DATA, *_OF_COLUMNS, "image_size", "class_level")
_OF_SERIES = (*_OF_DATA, "time_columns", "date_format")
_OF_ITEMS = tuple(flag.name for flag in recommend.SOURCE_FLAGS)
_OF_TEXT = (*_OF_ROWS, "label_column", "text_column", "tag_separator")
_READER = {
    flag.name: flag._replace(brief=False, needs="a run of the kind that has it")
    for binary, names in (
        (recommend, _OF_ITEMS),
        (text, _OF_TEXT),
        (timeseries, _OF_SERIES),
        (emnist, _OF_TABLES),
    )
    for flag in among(binary.READER_FLAGS, *names)
}
GROUPS = {
    "Evaluation": [
        Flag("data", str, None, "As in training. By default the run's own."),
        Flag(
            "split",
            ("test", "all"),
            None,
            "By default the test examples, or all of other data that has no split.",
            "a run on images, a table or text",
        ),
        TEST_IS_UNSEEN._replace(needs=""),
        Flag("output_dir", str, None, "For the CSV files. Without it, only prints."),
        Flag("safe_mode", bool, True, "--nosafe_mode loads Lambda layers.", brief=False),
        *_READER.values(),
    ]
}


def evaluate(options: Options) -> None:
    if len(options.positional) != 1:
        raise ValueError("Name one run's folder, as in: tff-fl-evaluate runs/a --data=other.csv")
    start_tensorflow()
    import tff_fl

    from .tasks.evaluation import Evaluation
    from .tasks.saved_run import SavedRun

    run = SavedRun(options.positional[0])
    run.require_finished()
    if run.schema.output_classes or run.schema.input_shape is None:
        raise ValueError(
            f"The model in {run.folder} has several inputs or outputs, which no file here holds. "
            "Load model.keras, and call Keras's evaluate on your arrays."
        )
    source, output_dir = options.take("data"), options.take("output_dir")
    names: Sequence[str] = _OF_SERIES if run.is_series else _OF_TEXT if run.is_text else _OF_TABLES
    names = _OF_ITEMS if run.is_recommender else names
    given = options.take_given(map(_READER.__getitem__, names))
    split = None if run.is_series or run.is_recommender else options.take("split")
    evaluation = Evaluation(run, source, given, *map(options.take, ("test_is_unseen", "safe_mode")))
    options.refuse_unused()
    folder = Path(output_dir).expanduser() if output_dir else None
    if folder and (folder / "run.json").exists():
        raise ValueError(f"{folder} holds a run. Choose another --output_dir.")

    with tff_fl.runtime.local():
        measured = evaluation.of_series() if run.is_series else evaluation.of_examples(split)
    pooled, by_client, notes = measured
    print(*notes, sep="\n", file=sys.stderr)
    print(
        markdown_table([{Verbatim(name): _shown(name, v) for name, v in r.items()} for r in pooled])
    )
    if folder is None:
        print("\nFor each client's figures, add --output_dir.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "evaluation.csv", pooled)
    write_table(folder / "evaluation_by_client.csv", by_client)
    print(f"\nThese figures, and each client's, are in {folder}.")


def _shown(name: str, value: Any) -> str:
    if isinstance(value, str):
        return Verbatim(value)
    if math.isnan(value) and "loss" not in name:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(evaluate, __doc__, GROUPS, arguments, takes_paths=True)


if __name__ == "__main__":
    main()
