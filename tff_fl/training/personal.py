"""Which examples a client's personal model is tuned on, and which it is tested on."""

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tff_fl.client.messages import Client
from tff_fl.data import FederatedData, Population
from tff_fl.data.clients.membership import has_client, require_client
from tff_fl.data.clients.population import crossed_halves, without_examples
from tff_fl.rounds.personal import Examination, PersonalModels
from tff_fl.training.cohorts import Cohorts, require_feasible_work
from tff_fl.training.output import saved_model


class PersonalData:
    """Gives each client's examples for tuning and for testing its personal model."""

    def __init__(
        self,
        models: PersonalModels,
        data: FederatedData,
        cohorts: Cohorts,
        lends_copies: bool,
        tested_at_once: int,
    ) -> None:
        self._models, self._data, self._lends_copies = models, data, lends_copies
        self._batch_size, self._seed = cohorts.client_batch_size, cohorts.seed
        self._tested_at_once = tested_at_once
        self._nothing = without_examples(data.train).dataset(0, self._batch_size)
        self._holders = [each for each in (data.train, data.validation) if each is not None]
        for population in self._holders if models.epochs else ():
            require_feasible_work(population, self._batch_size, models.epochs, None)

    def count(self, split: str) -> int:
        return sum(len(tested) for _, tested in self._turns(split))

    def examinations(self, split: str) -> Iterator[Examination]:
        """Yields them by ascending id, so that a client's turns follow one another."""

        def of_turn(tuning: Population | None, tested: Population) -> Iterator[Examination]:
            for id, test in tested.evaluation_datasets(self._tested_at_once, by_client=True):
                yield Examination(id, test, self._training(id, tuning))

        turns = itertools.starmap(of_turn, self._turns(split))
        return heapq.merge(*turns, key=lambda each: each.id)

    def model(self, state: Any, id: int) -> tf.keras.Model:
        """The personal model that is tested on that client's test examples."""
        require_client(self._data, id)
        model = self._models.as_keras(state, Client(id, self._training(id)), self._lends_copies)
        return saved_model.in_own_units(model, self._data)

    def _turns(self, split: str) -> list[tuple[Population | None, Population]]:
        """Pairs of examples to tune and to test on. A validation client's halves take turns."""
        is_halved = split == "validation" and self._models.epochs
        return self._halves if is_halved else [(None, getattr(self._data, split))]

    @functools.cached_property
    def _halves(self) -> list[Any]:
        assert self._data.validation is not None
        return crossed_halves(self._data.validation, self._seed)

    def _training(self, id: int, population: Population | None = None) -> tf.data.Dataset:
        for holder in self._holders if population is None else [population]:
            if self._models.epochs and has_client(holder, id):
                epochs = self._models.epochs
                return holder.dataset(id, self._batch_size, seed=self._seed, round=0, epochs=epochs)
        return self._nothing
