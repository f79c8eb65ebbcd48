"""Measures each of a run's saved models: over all examples, and client by client."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

import tff_fl
from tff_fl.client.spec import ModelSpec
from tff_fl.data import FederatedData
from tff_fl.data.clients.federated_data import Data
from tff_fl.data.clients.population import joined
from tff_fl.data.loading import load_whole
from tff_fl.data.text.loading import load_whole_text
from tff_fl.evaluation.ranking import most_popular
from tff_fl.training.columns import model_columns
from tff_fl.training.evaluator import each_client, scorer_for, spread

from . import model_files
from .forecasts import Forecasts
from .measures import Measures
from .model_fns import predictor_fn, recommender_fn
from .saved_run import SavedRun


class Measured(NamedTuple):
    pooled: list[dict[str, Any]]
    by_client: list[dict[str, Any]]
    notes: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Measures a run's saved models on the data that `tff-fl-evaluate` was given.

    Attributes:
      source: The data's path, or None for the run's own.
      given: The reader's flags that the user gave.
    """

    run: SavedRun
    source: str | None
    given: Mapping[str, Any]
    test_is_unseen: bool
    safe_mode: bool

    def of_examples(self, split: str | None) -> Measured:
        split, data = self._interactions() if self.run.is_recommender else self._examples(split)
        task_fn: Any = recommender_fn if self.run.is_recommender else predictor_fn
        data = dataclasses.replace(data, train=data.test)
        measures = Measures(self.run.options, trains=False)
        clients, measured = data.test, Measured([], [], data.notes)
        for path in self.run.models:
            model_fn = task_fn(functools.partial(self._as_trained, path, data), data, measures)
            variables = ModelSpec(model_fn).variables
            weights = tf.nest.map_structure(lambda each: each.numpy(), variables)
            scorer, rows = scorer_for(model_fn, data), []
            pooled = model_columns(scorer.pooled(weights, clients))
            is_alone = len(clients) == 1  # Then it has just been measured.
            alone = [(int(clients.ids[0]), pooled)]
            for id, own in alone if is_alone else each_client(scorer, weights, clients):
                whose = {"client": clients.name(id), "examples": clients.size(id)}
                rows.append({"model": path.name} | whose | own)
            by_client = spread([row | {"split": ""} for row in rows])[""] if len(rows) > 1 else {}
            whole = {"model": path.name, "split": split, "examples": clients.num_examples}
            measured.pooled.append(whole | pooled | by_client)
            measured.by_client.extend(rows)
        return measured

    def of_series(self) -> Measured:
        run = self.run
        if run.schema.target is None:
            raise ValueError(
                "This run was made in Python, and does not record how far ahead it forecasts. Load "
                "its model.keras, and call it on your windows."
            )
        data: Any = run.data_as_dealt(self.source, self.given)
        if data is None:
            data = tff_fl.data.load_series(self._source(), schema=run.schema, **self._options())
        data = self._unseen(data)
        measured = Measured([], [], [*data.notes, "Each client's test windows are measured."])
        for path in run.models:
            for row in Forecasts(run.load(path, self.safe_mode), data).errors():
                if row.pop("scope") == "all":
                    del row["client"]
                (measured.by_client if "client" in row else measured.pooled).append(
                    {"model": path.name} | row
                )
        return measured

    def _examples(self, split: str | None) -> tuple[str, FederatedData]:
        """Returns the name of the split to measure, and data whose `test` is that split."""
        if split != "all" and (own := self.run.data_as_dealt(self.source, self.given)):
            note = "This is the run's own data, so its test examples are measured."
            return "test", _noted(self._unseen(own), note)
        load = load_whole_text if self.run.is_text else load_whole
        data = load(self._source(), self.run.schema, **self._options())
        if split == "all":
            note = "All examples are measured, even any that the model trained on."
            return "all", _noted(data, note, test=joined(data.train, data.test))
        if data.test.num_examples:
            note = "The data's test examples are measured. --split=all takes them all."
            return "test", self._unseen(_noted(data, note))
        if split == "test":
            raise ValueError(f"{self._source()} marks no test examples. Leave out --split.")
        unseen = self._unseen(dataclasses.replace(data, test=data.train))
        return "all" if unseen.test is data.train else "unseen", unseen

    def _interactions(self) -> tuple[str, FederatedData]:
        """Returns "test", and users' items that are split as a run would split them."""
        run = self.run
        data: Any = run.data_as_dealt(self.source, self.given)
        if data is None:
            data = tff_fl.data.load_interactions(
                self._source(), schema=run.schema, seed=run.split_seed or 0, **self._options()
            )
        data = self._unseen(data)
        popular = " and ".join(f"{name} {value:.4g}" for name, value in most_popular(data).items())
        return "test", _noted(data, f"The most popular items have {popular}.")

    def _unseen(self, data: Data) -> Data:
        if self.run.held_out(data):
            return data
        tested = dataclasses.replace(data, validation=None)
        return self.run.without_trained(tested, self.test_is_unseen)

    def _source(self) -> Any:
        if self.source is None and not self.run.has_flags:
            raise ValueError("This run does not record where its data is. Give it with --data.")
        return self.source or self.run.options.take("data")

    def _options(self) -> dict[str, Any]:
        """Returns the reader's options that the schema leaves open."""
        flags = self.run.options
        of_one_source = ("encoding", "class_level", "keep_repeats")
        names = ["only_digits", *(of_one_source if self.run.is_own(self.source) else ())]
        stored = flags.take_given(flags.flags[name] for name in names if name in flags.flags)
        return {name: value for name, value in stored.items() if value} | dict(self.given)

    def _as_trained(self, path: Path, data: FederatedData) -> tf.keras.Model:
        """Loads a model without its scaling, since `data` is standardised already."""
        model = self.run.load(path, self.safe_mode)
        is_scaled = data.scaling is not None or data.target_scaling is not None
        return model_files.unwrapped(model) if is_scaled else model


def _noted(data: FederatedData, note: str, **changes: Any) -> FederatedData:
    return dataclasses.replace(data, notes=(*data.notes, note), **changes)
