"""Measures a run's models on the test and validation clients."""

import functools
import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal.choices import RECALL, mode_of
from tff_fl._internal.csv_files import Row
from tff_fl.client.spec import ModelFn, ModelSpec
from tff_fl.data import FederatedData, InteractionData, Population
from tff_fl.data.clients.membership import has_client, has_pooled_test, only_tested
from tff_fl.evaluation.batch_norm import refreshed
from tff_fl.evaluation.ranking import Ranker
from tff_fl.evaluation.scorer import Scorer, batch_size
from tff_fl.rounds.info import Trained, TrainedPart, Variant, whole_model
from tff_fl.rounds.personal import Examination
from tff_fl.training.columns import model_columns, model_vectors
from tff_fl.training.participants import Participants
from tff_fl.training.personal import PersonalData
from tff_fl.training.progress import clients_bar

SERVER = "_server"  # The suffix of a server's model that is partly untrained, and only saved.
_CLIENTS_PER_UPDATE = 32  # Of the bar that counts personal models.
_WORTH_A_COLLECTION = 2**22  # Values in a model. A collection takes about a third of a second.


class Evaluator:
    """Gives the models of a state, and their figures over all examples and by client.

    The *headline* is the model that the plain columns and `model.keras` stand for. It is the
    server's, unless some of that one's units or its local layers are untrained.

    Attributes:
      personal: The data of the clients' personal models, if the process has any.
      remarks: What cannot be measured, and what the figures do not mean.
    """

    def __init__(
        self, participants: Participants, data: FederatedData, of_server: bool, progress: bool
    ) -> None:
        """With `of_server` the headline is the server's model even if part of it is untrained."""
        info = self._info = participants.info
        self._participants, self._data, self._train = participants, data, data.train
        self._of_server, self._progress = of_server, progress
        self._has_local_layers = bool(info.personal and info.personal.has_local_weights)
        # Each client is then measured with its own copy of those layers.
        self._is_personal = self._has_local_layers and not of_server
        splits = {"test": data.test, "validation": data.validation}
        self._splits = {name: split for name, split in splits.items() if split is not None}
        self._personal_splits = list(self._splits) if info.personal else []
        self.personal: PersonalData | None = None
        if info.personal:
            model = ModelSpec(info.model_fn, recheck=False).keras_model
            tested_at_once = batch_size(model, data.train.element_spec[0])
            self.personal = PersonalData(
                info.personal, data, participants.cohorts, self._is_personal, tested_at_once
            )
        self.remarks = []
        if info.personal and has_pooled_test(data):
            self._personal_splits.remove("test")
            self.remarks.append(
                "The test set belongs to no client, so personal models are not tested on it. For "
                "test_loss_personal, pass --test_by_client (in Python, test_by_client=True)."
            )
        elif info.personal and info.personal.epochs and (count := only_tested(data)):
            self.remarks.append(
                f"{count} of the {len(data.test)} test clients have no training examples to fit a "
                "personal model to, and test_loss_personal includes them. To measure new clients, "
                "hold some out with --validation_fraction, and read validation_loss_personal."
            )
        if info.personal and isinstance(data, InteractionData):
            self.remarks.append(
                f"Personal models rank no items, so {RECALL} is that of model.keras for every user."
            )
        self._scorers: dict[ModelFn, Scorer | Ranker] = {}
        # Of the latest round that was asked for, since each can take long.
        self._variants: dict[int, list[Variant]] = {}
        self._figures: dict[int, Row] = {}
        self._personals: dict[int, dict[str, Any]] = {}
        self._client_rows: dict[int, list[dict[str, Any]]] = {}

    def forget(self) -> None:
        """Frees the last evaluation's weights, before a round needs the memory."""
        self._variants, self._figures, self._personals = {}, {}, {}

    def variants(self, state: Any, done: int) -> list[Variant]:
        """The models of the state after `done` rounds, the headline's first."""
        if done not in self._variants:
            info = self._info
            weights = self._participants.process.get_model_weights(state)
            if info.personal and self._is_personal:  # Local layers get the clients' mean.
                weights = info.personal.filled(state, weights)
            if info.variants is None:
                if info.stale_statistics:
                    weights = refreshed(info.model_fn, weights, self._train, info.seed)
                self._variants = {done: [whole_model(info.model_fn, weights)]}
            else:
                trained = Trained(state=state, weights=weights, rounds=done, clients=self._train)
                self._variants = {done: self._headline_first(info.variants(trained), done)}
        return self._variants[done]

    def figures(self, state: Any, done: int) -> Row:
        """All columns of an evaluation."""
        if done not in self._figures:
            row = self.pooled(self.variants(state, done))
            for split, (metrics, _) in self._personal(state, done).items():
                row |= model_columns(metrics, split + "_{}_personal")
                if self._is_personal:
                    row |= model_columns(metrics, split + "_{}")
            self._figures = {done: row}
        return self._figures[done]

    def pooled(self, variants: Sequence[Variant]) -> Row:
        """Columns such as `test_accuracy` and `validation_loss_keep_0.5`, over all examples."""
        row: Row = {}
        measured: dict[tuple[int, str], Row] = {}  # The headline may be a tier's model too.
        for variant in (each for each in variants if each.suffix != SERVER):
            for split, population in self._splits.items():
                if (key := (id(variant.as_keras), split)) not in measured:
                    scorer = self._scorer(variant)
                    measured[key] = model_columns(scorer.pooled(variant.weights, population))
                metrics = measured[key]
                row |= {f"{split}_{name}{variant.suffix}": value for name, value in metrics.items()}
        return row

    def by_client(self, state: Any, done: int) -> list[dict[str, Any]]:
        """A row for each client that has examples, of the headline's model."""
        if done not in self._client_rows:
            self._client_rows = {done: self._by_client(state, done)}
        return self._client_rows[done]

    def trained_suffix(self, done: int) -> str | None:
        """The suffix of the columns to read, if the server's model is partly untrained by then."""
        return "_personal" if self._has_local_layers else self._trained_tier(done)

    def _headline_first(self, variants: Sequence[Variant], done: int) -> list[Variant]:
        server, *others = variants
        trained = [each for each in others if each.suffix == self._trained_tier(done)]
        if self._of_server or not trained:
            return list(variants)
        return [trained[0]._replace(suffix=""), *others, server._replace(suffix=SERVER)]

    def _trained_tier(self, done: int) -> str | None:
        part = self._trained_part
        return part.suffix if part and done <= part.last_round else None

    @functools.cached_property
    def _trained_part(self) -> TrainedPart | None:
        part_for = self._info.trained_part
        return part_for(self._participants.training_tiers()) if part_for else None

    def _by_client(self, state: Any, done: int) -> list[dict[str, Any]]:
        variant, personal = self.variants(state, done)[0], self._personal(state, done)
        states, rows = self._info.client_states, []
        sampled = states.sampled(state) if personal and states else None
        for split, population in self._splits.items():
            own = personal[split][1] if split in personal else {}
            for id, metrics in self._each_client(variant, split):
                row = {"split": split, "id": id, "client": population.name(id)}
                row |= {"examples": population.size(id), **metrics}
                if id in own:
                    seen = has_client(self._train, id) if sampled is None else id in sampled
                    row |= model_columns(own[id], "{}_personal") | {"seen": int(seen)}
                    if self._is_personal:
                        row |= model_columns(own[id])
                rows.append(row)
        return rows

    def _personal(self, state: Any, done: int) -> dict[str, Any]:
        """By split: the pooled metrics, and those of each client."""
        if done not in self._personals and (measure := self._info.personal):
            cohorts = {split: self._cohorts(split) for split in self._personal_splits}
            lends = self._is_personal
            self._personals = {done: {n: measure(state, c, lends) for n, c in cohorts.items()}}
        return self._personals.get(done, {})

    def _cohorts(self, split: str) -> Iterator[list[Examination]]:
        assert self.personal is not None
        count, waiting = self.personal.count(split), self.personal.examinations(split)
        label = f"Personal models of {split} clients"
        with clients_bar(label, count, self._progress, lasting=False) as bar:
            while clients := list(itertools.islice(waiting, _CLIENTS_PER_UPDATE)):
                yield clients
                bar.update(len(clients))

    def _each_client(self, variant: Variant, split: str) -> Iterator[tuple[int, Row]]:
        population = self._splits[split]
        shown = self._progress and len(population) > 1
        with clients_bar(f"Each {split} client", len(population), shown) as bar:
            for pair in each_client(self._scorer(variant), variant.weights, population):
                yield pair
                bar.update()
            bar.update(len(population) - bar.n)  # The clients without examples.

    def _scorer(self, variant: Variant) -> Scorer | Ranker:
        if variant.model_fn not in self._scorers:
            self._scorers[variant.model_fn] = scorer_for(variant.model_fn, self._data)
            free_large_models(variant.weights)
        return self._scorers[variant.model_fn]


def scorer_for(model_fn: ModelFn, data: FederatedData) -> Scorer | Ranker:
    """Returns what measures the model on that data. Users' items are ranked too."""
    kind = Ranker if isinstance(data, InteractionData) else Scorer
    return kind(model_fn, data.train.element_spec)


def each_client(
    scorer: Scorer | Ranker, weights: Any, population: Population
) -> Iterator[tuple[int, Row]]:
    """The id and the columns of each client that has examples."""
    if len(population) == 1:  # A test set that belongs to no client may be of any size.
        yield int(population.ids[0]), model_columns(scorer.pooled(weights, population))
        return
    for ids, metrics in scorer.by_client(weights, population):
        columns = model_vectors(metrics)
        for id, *values in zip(ids.tolist(), *columns.values(), strict=True):
            yield id, dict(zip(columns, values, strict=True))


def spread(client_rows: Sequence[dict[str, Any]]) -> dict[str, Row]:
    """For each split, the mean figure over clients, and over the worst tenth of them.

    A further score has its mean over the clients for which it is defined.
    """
    summary: dict[str, Row] = {}
    for split, group in itertools.groupby(client_rows, lambda row: row["split"]):
        rows = list(group)
        name = next(each for each in (RECALL, "accuracy", "loss") if each in rows[0])
        summary[split] = _spread([row[name] for row in rows], name)
        scores = (n for n in rows[0] if mode_of(n) == "max" and not n.endswith("_personal"))
        for score in (n for n in scores if n != name):
            defined = [row[score] for row in rows if not math.isnan(row[score])]
            summary[split][f"clients_with_{score}"] = len(defined)
            summary[split][f"mean_{score}"] = float(np.mean(defined)) if defined else math.nan
        if (column := f"{name}_personal") in rows[0]:
            summary[f"{split}_personal"] = _spread([row[column] for row in rows], name)
            seen, unseen = ([row[column] for row in rows if row["seen"] == x] for x in (1, 0))
            if seen and unseen:
                summary[f"{split}_personal_seen"] = _spread(seen, name)
                summary[f"{split}_personal_unseen"] = _spread(unseen, name)
    return summary


def _spread(figures: Sequence[float], name: str) -> Row:
    values = np.sort(figures)
    worst = (values[::-1] if name == "loss" else values)[: math.ceil(len(values) / 10)]
    return {
        "clients": len(values),
        f"mean_{name}": float(values.mean()),
        f"worst_tenth_{name}": float(worst.mean()),
    }


def free_large_models(weights: Any) -> None:
    """Frees the unused Keras models now, if they are as large as `weights` and that is large.

    A model refers to itself, so only the garbage collector frees it, which does not count bytes.
    """
    if sum(np.prod(weight.shape) for weight in tf.nest.flatten(weights)) > _WORTH_A_COLLECTION:
        gc.collect()
