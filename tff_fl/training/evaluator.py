"""Measures a run's models on the test and validation clients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tff_fl.csv_files import Row
from tff_fl.data import FederatedData, Population
from tff_fl.evaluation.scorer import BATCH, Scorer
from tff_fl.rounds.client import Client
from tff_fl.rounds.info import Process, ProcessInfo, Trained, Variant, whole_model
from tff_fl.training.columns import model_columns, model_vectors
from tff_fl.training.garbage import free_models_like
from tff_fl.training.progress import clients_bar

_CLIENTS_PER_CALL = 32  # Of personal models, whose clients' states are in memory together.


class Evaluator:
    """Its `remark` says what it cannot measure, if anything."""

    def __init__(
        self, process: Process, info: ProcessInfo, data: FederatedData, progress: bool
    ) -> None:
        self._progress = progress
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
        self._scorers: dict[str, Scorer] = {}
        # Of the latest round that was asked for, since each can take long.
        self._variants: dict[int, list[Variant]] = {}
        self._figures: dict[int, Row] = {}
        self._personals: dict[int, dict[str, Any]] = {}

    def forget(self) -> None:
        """Frees the last evaluation's weights, before a round needs the memory."""
        self._variants, self._figures, self._personals = {}, {}, {}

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
            for split, (metrics, _) in self._personal(state, done).items():
                row |= model_columns(metrics, split + "_{}_personal")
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

    def by_client(self, state: Any, done: int) -> list[dict[str, Any]]:
        """A row for each client that has examples, of the server's model."""
        variant, personal = self.variants(state, done)[0], self._personal(state, done)
        rows = []
        for split, population in self._splits.items():
            own = personal[split][1] if split in personal else {}
            for id, metrics in self._each_client(variant, split):
                row = {"split": split, "id": id, "client": population.name(id)}
                row |= {"examples": population.size(id), **metrics}
                rows.append(row | model_columns(own[id], "{}_personal") if id in own else row)
        return rows

    def _personal(self, state: Any, done: int) -> dict[str, Any]:
        """By split: the pooled metrics, and those of each client."""
        if done not in self._personals and (measure := self._info.personal):
            cohorts = {split: self._cohorts(split) for split in self._personal_splits}
            self._personals = {done: {name: measure(state, c) for name, c in cohorts.items()}}
        return self._personals.get(done, {})

    def _cohorts(self, split: str) -> Iterator[list[Client]]:
        population = self._splits[split]
        datasets = population.evaluation_datasets(BATCH, by_client=True)
        label = f"Personal models of {split} clients"
        with clients_bar(label, len(population), self._progress, lasting=False) as bar:
            while clients := [Client(*c) for c in itertools.islice(datasets, _CLIENTS_PER_CALL)]:
                yield clients
                bar.update(len(clients))

    def _each_client(self, variant: Variant, split: str) -> Iterator[tuple[int, Row]]:
        population = self._splits[split]
        if len(population) == 1:  # A test set that belongs to no client may be of any size.
            yield int(population.ids[0]), self._over_all(variant, population)
            return
        with clients_bar(f"Each {split} client", len(population), self._progress) as bar:
            for ids, metrics in self._scorer(variant).by_client(variant.weights, population):
                columns = model_vectors(metrics)
                for id, *values in zip(ids.tolist(), *columns.values(), strict=True):
                    yield id, dict(zip(columns, values, strict=True))
                bar.update(len(ids))
            bar.update(bar.total - bar.n)  # The clients without examples.

    def _over_all(self, variant: Variant, population: Population) -> Row:
        return model_columns(self._scorer(variant).pooled(variant.weights, population))

    def _scorer(self, variant: Variant) -> Scorer:
        if variant.suffix not in self._scorers:
            self._scorers[variant.suffix] = Scorer(variant.model_fn, self._train.element_spec)
            free_models_like(variant.weights)
        return self._scorers[variant.suffix]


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
