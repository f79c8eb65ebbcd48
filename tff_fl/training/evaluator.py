"""Measures a run's models on the test and validation clients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tff_fl.csv_files import Row
from tff_fl.data import FederatedData, Population
from tff_fl.evaluation.process import build_evaluation
from tff_fl.rounds.client import Client
from tff_fl.rounds.info import Variant
from tff_fl.training.columns import model_columns

_BATCH = 200
# How many datasets are in memory at once.
_CHUNKS_PER_CALL, _CLIENTS_PER_CALL = 8, 32


class Evaluator:
    def __init__(self, data: FederatedData) -> None:
        splits = {"test": data.test, "validation": data.validation}
        self._splits = {name: split for name, split in splits.items() if split is not None}
        self._processes: dict[str, Any] = {}

    def pooled(self, variants: Sequence[Variant]) -> Row:
        """Columns such as `test_accuracy` and `validation_loss_keep_0.5`, over all examples."""
        row: Row = {}
        for variant in variants:
            for split, population in self._splits.items():
                metrics = self._over_all(variant, population)
                row |= {f"{split}_{name}{variant.suffix}": value for name, value in metrics.items()}
        return row

    def by_client(self, variant: Variant) -> list[dict[str, Any]]:
        return [
            {"split": split, "id": id, "client": population.name(id)}
            | {"examples": population.size(id), **metrics}
            for split, population in self._splits.items()
            for id, metrics in self._each_client(variant, population)
        ]

    def _each_client(self, variant: Variant, population: Population) -> Iterator[tuple[int, Row]]:
        if len(population) == 1:  # A test set that belongs to no client may be of any size.
            yield int(population.ids[0]), self._over_all(variant, population)
            return
        for metrics in self._calls(variant, population, by_client=True):
            columns = dict(metrics["per_client"])
            for at, id in enumerate(columns.pop("id")):
                vectors = {name: v for name, v in columns.items() if isinstance(v, np.ndarray)}
                yield int(id), model_columns({name: v[at] for name, v in vectors.items()})

    def _over_all(self, variant: Variant, population: Population) -> Row:
        *_, last = self._calls(variant, population, by_client=False)
        return model_columns(last["cumulative"])

    def _calls(self, variant: Variant, population: Population, by_client: bool) -> Iterator[Any]:
        if variant.suffix not in self._processes:
            process = build_evaluation(variant.model_fn)
            self._processes[variant.suffix] = process, process.initialize()
        process, state = self._processes[variant.suffix]
        state = process.set_model_weights(state, variant.weights)
        datasets = population.evaluation_datasets(_BATCH, by_client=by_client)
        most = _CLIENTS_PER_CALL if by_client else _CHUNKS_PER_CALL
        while clients := [Client(*pair) for pair in itertools.islice(datasets, most)]:
            state, metrics = process.next(state, clients)
            yield metrics


def spread(client_rows: Sequence[dict[str, Any]]) -> dict[str, Row]:
    """Per split: the mean over clients, and over the worst tenth of them."""
    summary = {}
    for split, group in itertools.groupby(client_rows, lambda row: row["split"]):
        rows = list(group)
        name = "accuracy" if "accuracy" in rows[0] else "loss"
        values = np.sort([row[name] for row in rows])
        worst_first = values if name == "accuracy" else values[::-1]
        summary[split] = {
            "clients": len(rows),
            f"mean_{name}": float(values.mean()),
            f"worst_tenth_{name}": float(worst_first[: math.ceil(len(rows) / 10)].mean()),
        }
    return summary
