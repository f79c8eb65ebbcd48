"""The names of choices, columns and files that flags and reports need without TensorFlow."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

AVERAGES = ("holders", "cohort")
SAMPLINGS = ("fixed", "poisson")
CLIENT_WEIGHTINGS = ("examples", "uniform")
KERAS_DATA = ("mnist", "fashion_mnist", "cifar10", "cifar100")
NODE_INITS = ("shared", "independent", "scaled")
PARTITIONS = ("natural", "iid", "dirichlet", "shards")
PRECISIONS = ("float32", "bfloat16")
RESCALE_EXPONENTS = {"sqrt": 0.5, "linear": 1.0, "none": 0.0}
SELECTIONS = ("random", "shared", "static", "rolling", "importance", "blocks", "pool")
TARGETS = ("horizon", "next", "sequence")
TASKS = ("classification", "regression", "multi_label")
TEXT_TASKS = ("classification", "multi_label", "next_word")
TOPOLOGIES = ("complete", "ring", "torus", "star", "erdos_renyi")
VOCABULARY_CHOICES = ("frequency", "chi_square")
TOP = 20  # How many of the items that a recommender ranks first are judged.
RECALL, NDCG = f"recall_at_{TOP}", f"ndcg_at_{TOP}"
WRAPPER = "in_own_units"  # A saved model has this name if its data's scaling is around it.
SAVED_BY_A_RUN = b"Saved by a run of tff_fl."  # The ZIP comment of its .keras files.
# The prefix and the ZIP comment of a model's second file, where one cannot serve Keras 3 too.
FOR_KERAS_3, SAVED_FOR_KERAS_3 = "keras3_", b"Saved by a run of tff_fl, for Keras 3."
_MODES = {
    "max": {
        "auc",
        "precision",
        "recall",
        "f1",
        "fbeta",
        "sensitivity",
        "specificity",
        "r2",
        "ndcg",
    },
    "min": {"loss", "error", "crossentropy", "mae", "mse", "rmse"},
}


def is_built_in_data(source: object) -> bool:
    """Tells whether a source names a built-in set. Keras's names yield to a file or folder."""
    if source in KERAS_DATA:
        return not Path(str(source)).exists()
    return source in ("digits", "emnist")


def is_speeches(source: object, text_column: str | None) -> bool:
    """Tells whether a source of text is a file of speeches, as nothing marks it as a table."""
    if text_column or not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    return not (path.is_dir() or re.search(r"\.(csv|tsv|parquet|pq)(\.gz)?$", path.name.lower()))


def snake_case(name: str) -> str:
    """What a class is called in specs, grids and metrics."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def keep_name(keep: object) -> str:
    """What a tier is called in columns and files."""
    if isinstance(keep, Mapping):
        return re.sub(r"[^\w.]", "_", "_".join(f"{layer}_{size}" for layer, size in keep.items()))
    return str(keep)


def is_percentage(metric: str) -> bool:
    """Whether tables and figures show the column in percent."""
    return any(name in metric for name in ("accuracy", RECALL, NDCG))


def mode_of(metric: str) -> str | None:
    """Whether "min" or "max" is best, if the column's name says so."""
    modes = {mode for mode, words in _MODES.items() if words.intersection(metric.split("_"))}
    modes |= {"max"} if "accuracy" in metric else set()
    return modes.pop() if len(modes) == 1 else None
