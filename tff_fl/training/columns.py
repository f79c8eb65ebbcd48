"""From the metrics that processes return to named columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_fl.csv_files import Row

COSTS = ("bytes_down", "bytes_up", "clients_dropped", "seconds")
_ACCURACIES = ("sparse_categorical_accuracy", "categorical_accuracy", "binary_accuracy")


def first_columns(has_accuracy: bool) -> list[str]:
    accuracy = ["test_accuracy"] if has_accuracy else []
    return ["round", "train_loss", "test_loss", *accuracy, *COSTS]


def model_columns(metrics: Mapping[str, Any], pattern: str = "{}") -> Row:
    """A model's scalar metrics, its loss first and its accuracy under that name."""
    values = _scalars({"loss": metrics["loss"], **metrics})
    accuracy = next((name for name in ("accuracy", *_ACCURACIES) if name in values), None)
    return {
        pattern.format("accuracy" if name == accuracy else name): value
        for name, value in values.items()
        if name not in ("num_examples", "num_batches")
    }


def round_columns(metrics: Mapping[str, Any], tier_names: Sequence[str]) -> Row:
    row = _scalars(metrics)
    if row.get("largest_update_client") == -1:  # Every client was dropped.
        del row["largest_update_client"], row["largest_update_norm"]
    if "train" in metrics:
        train = metrics["train"]
        row |= _defined(model_columns(train, "train_{}"))
        row["train_examples"] = int(train["num_examples"])
    for name, tier in zip(tier_names, metrics.get("tiers", ()), strict=False):
        for cost in "bytes_down", "bytes_up":
            column = f"{cost}_keep_{name}"  # Tiers of one size share a column.
            row[column] = row.get(column, 0) + int(tier[cost])
    return row


def _scalars(values: Mapping[str, Any]) -> Row:
    # By way of text, float32's 0.1 stays 0.1 and does not become 0.10000000149.
    return {
        name: float(str(value)) if isinstance(value, np.floating) else value.item()
        for name, value in values.items()
        if isinstance(value, np.number)
    }


def _defined(row: Row) -> Row:
    """A round in which every client was dropped has no training metrics."""
    return {name: value for name, value in row.items() if not math.isnan(value)}
