"""Answers a sampler's polls in one round, and counts what they cost."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_fl._internal.csv_files import Row
from tff_fl.client.messages import Client
from tff_fl.data import Population
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.observed import Answer
from tff_fl.slicing.operations import Cost
from tff_fl.training.clock.times import Times

COLUMN = "clients_polled"
_LOSS_BYTES = 4


class Polls:
    """Call it with ids to get their losses. A client is asked once, however often it is named.

    A polled client fetches its part of the model. If it then trains, it does not fetch that again.

    Args:
      info: The process's.
      state: The process's, before the round.
      train: The training clients.
      tiers: Theirs, in the order of their ids.
      client: Gives a client as it would train in this round.
      batch_size: For measuring the losses.
      costs: What a forward pass costs each tier. None if nothing counts operations.
      times: The clock's, if the run has one.
    """

    def __init__(
        self,
        info: ProcessInfo,
        state: Any,
        train: Population,
        tiers: np.ndarray,
        client: Callable[[int], Client],
        batch_size: int,
        costs: Sequence[Cost] | None,
        times: Times | None,
    ) -> None:
        self._info, self._state, self._train, self._client = info, state, train, client
        self._batch_size, self._costs, self._times = batch_size, costs, times
        self._tiers = tiers
        self._answers: dict[int, Answer] = {}
        self._losses: dict[int, float] = {}  # Of the clients that answered in time.
        self._fetching: dict[int, float] = {}  # Their seconds for that.
        self._operations = 0.0
        self.seconds = 0.0

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        asked = ids[self._times.fits[ids]] if self._times else ids
        if new := [id for id in asked.tolist() if id not in self._answers]:
            self._ask(np.array(new, np.int32))
        return np.array([self._losses.get(id, np.nan) for id in ids.tolist()])

    def saved(self, ids: np.ndarray) -> np.ndarray:
        """Returns the seconds that these clients save in the round, having fetched the model."""
        return np.array([self._fetching.get(id, 0.0) for id in ids.tolist()])

    def added_to(self, row: Row, trained: np.ndarray) -> Row:
        """Returns a round's row with the polls' bytes and operations in its columns."""
        ids, more = np.array(list(self._answers), np.int32), Counter[str]()
        for (id, answer), tier in zip(self._answers.items(), self._tiers_of(ids), strict=True):
            # The round itself counts the fetch of a client that answered and then trained.
            is_further = not (id in self._losses and id in trained)
            sent = {
                "bytes_down": is_further * answer.bytes_down,
                "bytes_down_without_frozen": is_further * answer.bytes_down_without_frozen,
                "bytes_up": is_further * answer.bytes_up + _LOSS_BYTES,
            }
            more.update(sent)
            for name in self._info.tier_names[tier : tier + 1]:
                more.update({f"{column}_keep_{name}": count for column, count in sent.items()})
        more["operations"] = round(self._operations)
        return row | {n: row[n] + int(more[n]) for n in more if n in row} | {COLUMN: len(ids)}

    def _ask(self, ids: np.ndarray) -> None:
        assert self._info.observer is not None
        examples = [self._train.dataset(id, self._batch_size) for id in ids.tolist()]
        answers = self._info.observer.poll(self._state, list(map(self._client, ids)), examples)
        self._answers |= zip(ids.tolist(), answers, strict=True)
        operations, in_time = self._operations_of(ids), np.ones(len(ids), bool)
        self._operations += operations.sum()
        if times := self._times:
            down, up = np.array([(a.bytes_down_without_frozen, a.bytes_up) for a in answers]).T
            seconds = times.computing(ids, operations) + times.sending(ids, down, up + _LOSS_BYTES)
            self.seconds += min(seconds.max(), times.deadline)
            in_time = seconds <= times.deadline
            fetching = times.sending(ids, down, up)
            self._fetching |= zip(ids[in_time].tolist(), fetching[in_time], strict=True)
        self._losses |= {id: float(self._answers[id].loss) for id in ids[in_time].tolist()}

    def _tiers_of(self, ids: np.ndarray) -> list[int]:
        return self._tiers[np.searchsorted(self._train.ids, ids)].tolist()

    def _operations_of(self, ids: np.ndarray) -> np.ndarray:
        if self._costs is None:
            return np.zeros(len(ids))
        sizes = np.array([self._train.size(id) for id in ids.tolist()])
        work = zip(self._tiers_of(ids), sizes, np.ceil(sizes / self._batch_size), strict=True)
        return np.array([self._costs[tier].operations_for(*amounts) for tier, *amounts in work])
