"""Who contributes to each round. It follows from the seed and the times, so a run can replay it."""

import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tff_fl.data import Population
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.training.clock.times import Times
from tff_fl.training.cohorts import Cohorts


class Turn(NamedTuple):
    ids: np.ndarray  # Of the clients whose updates count.
    left_out: np.ndarray  # Of those that were invited in vain.
    seconds: float | None  # The round's length, unless it is that of the slowest of `ids`.
    # Without a barrier: the round in which each began, and those in which others still at work did.
    downloaded: list[int] | None = None
    awaited: list[int] | None = None


def synchronous(
    times: Times, cohorts: Cohorts, train: Population, invited: int | None
) -> Iterator[Turn]:
    """A round ends when enough clients have answered, when all have, or at the deadline."""
    for number in itertools.count(1):
        ids = cohorts.ids(train, number, invited)
        needed = cohorts.clients_per_round if invited else len(ids)
        able = np.flatnonzero(times.is_able[ids])
        counts = np.zeros(len(ids), bool)
        counts[able[np.argsort(times.seconds[ids[able]], kind="stable")[:needed]]] = True
        waits = len(able) < min(needed, times.fits[ids].sum())
        yield Turn(ids[counts], ids[~counts], times.deadline if waits else None)


class _Flight(NamedTuple):
    end: float
    place: int  # In the order of departure, which settles ties.
    id: int
    downloaded: int


def buffered(times: Times, cohorts: Cohorts, train: Population, buffer_size: int) -> Iterator[Turn]:
    """`clients_per_round` are always at work, and a round ends at every `buffer_size`-th answer."""
    flights: list[_Flight] = []
    busy: set[int] = set()
    now, places = 0.0, itertools.count()
    for number in itertools.count(1):
        began, arrived, left_out = now, list[_Flight](), []
        others = stream(cohorts.seed, Draw.DISPATCH, number).permutation(train.ids)
        order = np.r_[cohorts.ids(train, number), others]
        order = order[times.fits[order]]
        sent: set[int] = set()  # With the same model, a client would send the same update again.
        while len(arrived) < buffer_size:
            if not flights or flights[0].end > now:  # Answers of one instant come first.
                free = (id for id in map(int, order) if id not in busy and id not in sent)
                for id in itertools.islice(free, cohorts.clients_per_round - len(flights)):
                    end = now + min(float(times.seconds[id]), times.deadline)
                    heapq.heappush(flights, _Flight(end, next(places), id, number))
                    busy.add(id)
                    sent.add(id)
            flight = heapq.heappop(flights)
            now = flight.end
            busy.remove(flight.id)
            if times.is_able[flight.id]:
                arrived.append(flight)
            else:
                left_out.append(flight.id)
        yield Turn(
            np.array([flight.id for flight in arrived], np.int32),
            np.array(left_out, np.int32),
            now - began,
            [flight.downloaded for flight in arrived],
            sorted({flight.downloaded for flight in flights if times.is_able[flight.id]}),
        )
