"""Keeps SCAFFOLD's client variates between rounds, and serves each state its own or none."""

import abc
import contextlib
import dataclasses
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_fl.stores.index import Index, Position, Variate, Version, checksum, versions_of


class Layout:
    """What a process keeps in a store: for each client, arrays like its trainable weights."""

    def __init__(self, weights: Sequence[Any], population: int) -> None:
        self.population = population
        self._names = [weight.name for weight in weights]
        self._zeros = [np.zeros(weight.shape, weight.dtype.as_numpy_dtype) for weight in weights]
        self.bytes_per_client = sum(array.nbytes for array in self._zeros)

    def zeros(self) -> Variate:
        return [np.zeros(array.shape, array.dtype) for array in self._zeros]

    def require_fit(self, variate: Variate, source: str) -> None:
        fix = "Use the model that wrote it, or a new store."
        if len(variate) != len(self._zeros):
            raise ValueError(
                f"{source} has {len(variate)} arrays, but the model has {len(self._zeros)} "
                f"trainable weights. {fix}"
            )
        for name, found, wanted in zip(self._names, variate, self._zeros, strict=True):
            if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                raise ValueError(
                    f"{source} holds {found.dtype}{list(found.shape)} for {name}, which is "
                    f"{wanted.dtype}{list(wanted.shape)}. {fix}"
                )


class Store(abc.ABC):
    """Variates by client and round. `retain` is for users; the rest is for `ScaffoldProcess`.

    In its methods, `start` is the state that a round begins from, and `reached` the last one that
    the calling process gave out.
    """

    def __init__(self) -> None:
        self._retained: frozenset[int] | None = None
        self._own: Position | None = None  # A state of the run that writes through this object.

    def retain(self, rounds: Iterable[int]) -> None:
        """Keeps the states with these `next_round` values resumable, in place of earlier choices.

        The latest state and the one before it always are, and until the first call so is round 1.
        Variates that no such state needs are deleted, so name a state before two more rounds pass.
        On a store that was only just opened, this takes effect with the next round, which shows
        that the store is this run's.
        """
        self._retained = frozenset(map(operator.index, rounds))
        if self._own is not None:
            with self._lock():
                index = self._read_index()
                if self._own in index.positions:
                    self._commit(index.retaining(self._retained), {})

    def require_room(
        self, layout: Layout, ids: Sequence[int], start: Position, reached: Position | None
    ) -> None:
        """Refuses, before any training, a round that could not be stored."""
        index = self._read_index()
        if not _restarts_own_run(index, start, reached):
            self._require_served(index, layout, start)
        seen = len(index.before(start.next_round).keys() | ids)
        if seen > layout.population:
            raise ValueError(
                f"This cohort makes {seen} different clients, but population is "
                f"{layout.population}. Give the number of all clients that may take part."
            )
        if self._own is None:
            self._require_space(layout, len(ids), len(index.versions))

    def read(self, layout: Layout, ids: Iterable[int], start: Position) -> list[Variate]:
        if start.next_round == 1:
            return [layout.zeros() for _ in ids]
        index = self._read_index()
        self._require_served(index, layout, start)
        held = index.before(start.next_round)
        return [self._checked(held[i], layout) if i in held else layout.zeros() for i in ids]

    def write(
        self,
        layout: Layout,
        variates: Mapping[int, Variate],
        start: Position,
        reached: Position | None,
    ) -> Position:
        """Records a round, all of it or none, and returns the position after it."""
        written = versions_of(variates, start.next_round)
        with self._lock():
            old = self._read_index()
            new = old.after_round(start, written)
            if not _restarts_own_run(old, start, reached):
                self._require_served(old, layout, start)
                self._require_same_run(old, new)
            new = dataclasses.replace(new, population=layout.population)
            retained = old.retained if self._retained is None else self._retained
            self._own = start  # Holds whether or not the commit is interrupted.
            self._commit(new.retaining(retained), written)
        assert new.latest is not None
        self._own = new.latest
        return new.latest

    def _require_served(self, index: Index, layout: Layout, start: Position) -> None:
        number = start.next_round
        if index.latest is None:
            if number > 1:
                raise ValueError(
                    f"{self} is empty, but the state is about to run round {number}. Pass the "
                    "store that its earlier rounds wrote, or start from initialize()."
                )
        elif start not in index.positions:
            if number == 1:
                raise self._taken(index)
            rounds = sorted(position.next_round for position in index.positions)
            if number in rounds:
                raise ValueError(
                    f"{self} holds another run's variates for round {number}, or earlier rounds "
                    "were repeated with other results. Pass the state that it last gave."
                )
            raise ValueError(
                f"{self} does not hold the variates for round {number}; it can go on from rounds "
                f"{rounds}. Pass one of those states. store.retain(rounds) keeps earlier ones."
            )
        elif index.population != layout.population:
            raise ValueError(
                f"{self} was written with population={index.population}, not {layout.population}. "
                "Pass the same population, or a new store."
            )

    def _require_same_run(self, old: Index, new: Index) -> None:
        """A run may start again in its old store, but only a repeat of round 1 shows that it is."""
        if old.latest is None or new.latest is None or new.latest.next_round > 2:
            return
        if new.opening != old.opening:
            raise self._taken(old)
        if self._retained is None and old.latest != new.latest:
            warnings.warn(
                f"{self} holds {old.latest.next_round - 1} rounds of a run that began exactly as "
                "this one. Starting it again replaces them.",
                stacklevel=4,
            )

    def _taken(self, index: Index) -> ValueError:
        assert index.latest is not None
        return ValueError(
            f"{self} holds an earlier run's variates, up to round {index.latest.next_round - 1}. "
            "Go on from that run's state; or, to start again, use a new store or delete this one."
        )

    def _checked(self, version: Version, layout: Layout) -> Variate:
        variate = self._load(version)
        layout.require_fit(variate, self._name_of(version))
        if checksum(variate) != version.checksum:
            raise self._damaged(version, "its values have changed")
        return variate

    def _damaged(self, version: Version, cause: str) -> ValueError:
        return ValueError(
            f"{self._name_of(version)} is damaged ({cause}). Restore it from a copy, or start "
            "again with a new store."
        )

    def _name_of(self, version: Version) -> str:
        return f"Client {version.client}'s variate"

    def _lock(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _require_space(self, layout: Layout, cohort: int, held: int) -> None:
        return

    @abc.abstractmethod
    def _read_index(self) -> Index: ...

    @abc.abstractmethod
    def _load(self, version: Version) -> Variate: ...

    @abc.abstractmethod
    def _commit(self, index: Index, written: Mapping[Version, Variate]) -> None:
        """Adds `written`, switches to `index`, and deletes the versions that it does not list."""


def _restarts_own_run(index: Index, start: Position, reached: Position | None) -> bool:
    """A process may begin anew over its own rounds, unless only later checkpoints are retained."""
    resumable = any(position.next_round == 1 for position in index.positions)
    is_own = reached is not None and index.latest == reached
    return start.next_round == 1 and is_own and (resumable or not index.retained)


class MemoryStore(Store):
    """Keeps the variates in this process: a model's worth for every client seen so far."""

    def __init__(self) -> None:
        super().__init__()
        self._index = Index()
        self._variates: dict[Version, Variate] = {}

    def __repr__(self) -> str:
        return "MemoryStore()"

    def _read_index(self) -> Index:
        return self._index

    def _load(self, version: Version) -> Variate:
        return [np.array(array) for array in self._variates[version]]

    def _commit(self, index: Index, written: Mapping[Version, Variate]) -> None:
        known = {**self._variates, **written}
        self._index, self._variates = index, {v: known[v] for v in index.versions}
