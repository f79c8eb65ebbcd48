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
from tff_fl.rounds.info import Process, ProcessInfo, Trained, Variant, whole_model
from tff_fl.training.columns import model_columns

_BATCH = 200
# How many datasets are in memory at once.
_CHUNKS_PER_CALL, _CLIENTS_PER_CALL = 8, 32


class Evaluator:
    """Its `remark` says what it cannot measure, if anything."""

    def __init__(self, process: Process, info: ProcessInfo, data: FederatedData) -> None:
        self._process, self._info, self._train = process, info, data.train
        splits = {"test": data.test, "validation": data.validation}
        self._splits = {name: split for name, split in splits.items() if split is not None}
        self._personal_splits = list(self._splits) if info.personal else []
        self.remark = None
        if info.personal and len(data.test) == 1 and data.test.ids[0] not in data.train.ids:
            self._personal_splits.remove("test")
            self.remark = (
                "The test set belongs to no client, so personal models are not tested on it. For "
                "test_loss_personal, use data whose clients have test examples of their own."
            )
        self._processes: dict[str, Any] = {}
        # Of the latest round that was asked for, since both can take long.
        self._variants: dict[int, list[Variant]] = {}
        self._figures: dict[int, Row] = {}

    def variants(self, state: Any, done: int) -> list[Variant]:
        """The models of the state after `done` rounds, the server's first."""
        if done not in self._variants:
            weights, info = self._process.get_model_weights(state), self._info
            if info.variants is None:
                self._variants = {done: [whole_model(info.model_fn, weights)]}
            else:
                trained = Trained(state=state, weights=weights, rounds=done, clients=self._train)
                self._variants = {done: list(info.variants(trained))}
        return self._variants[done]

    def figures(self, state: Any, done: int) -> Row:
        """All columns of an evaluation."""
        if done not in self._figures:
            row = self.pooled(self.variants(state, done))
            for split in self._personal_splits:
                row |= model_columns(self._personal(state, split)[0], split + "_{}_personal")
            self._figures = {done: row}
        return self._figures[done]

    def pooled(self, variants: Sequence[Variant]) -> Row:
        """Columns such as `test_accuracy` and `validation_loss_keep_0.5`, over all examples."""
        row: Row = {}
        for variant in variants:
            for split, population in self._splits.items():
                metrics = self._over_all(variant, population)
                row |= {f"{split}_{name}{variant.suffix}": value for name, value in metrics.items()}
        return row

    def by_client(self, state: Any, variant: Variant) -> list[dict[str, Any]]:
        rows = []
        for split, population in self._splits.items():
            personal = self._personal(state, split)[1] if split in self._personal_splits else {}
            rows += [
                {"split": split, "id": id, "client": population.name(id)}
                | {"examples": population.size(id), **metrics}
                | model_columns(personal.get(id, {}), "{}_personal")
                for id, metrics in self._each_client(variant, population)
            ]
        return rows

    def _personal(self, state: Any, split: str) -> Any:
        assert self._info.personal is not None
        return self._info.personal(state, _in_groups(self._splits[split], by_client=True))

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
        for clients in _in_groups(population, by_client):
            state, metrics = process.next(state, clients)
            yield metrics


def _in_groups(population: Population, by_client: bool) -> Iterator[list[Client]]:
    datasets = population.evaluation_datasets(_BATCH, by_client=by_client)
    most = _CLIENTS_PER_CALL if by_client else _CHUNKS_PER_CALL
    while clients := [Client(*pair) for pair in itertools.islice(datasets, most)]:
        yield clients


def spread(client_rows: Sequence[dict[str, Any]]) -> dict[str, Row]:
    """Per split: the mean over clients, and over the worst tenth of them."""
    summary: dict[str, Row] = {}
    for split, group in itertools.groupby(client_rows, lambda row: row["split"]):
        rows = list(group)
        name = "accuracy" if "accuracy" in rows[0] else "loss"
        for suffix in "", "_personal":
            if name + suffix in rows[0]:
                values = np.sort([row[name + suffix] for row in rows])
                worst = (values if name == "accuracy" else values[::-1])[
                    : math.ceil(len(rows) / 10)
                ]
                summary[split + suffix] = {
                    "clients": len(rows),
                    f"mean_{name}": float(values.mean()),
                    f"worst_tenth_{name}": float(worst.mean()),
                }
    return summary
