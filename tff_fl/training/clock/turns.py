"""Who contributes to each round on the clock, and the run's report of who did."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_fl.data import FederatedData
from tff_fl.data.clients.membership import has_pooled_test
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.data.devices import columns_of
from tff_fl.training.clock.times import Times

FILE = "client_times.csv"
_QUARTILES = (0.25, 0.5, 0.75)


class Turn(NamedTuple):
    """Who takes part in one round."""

    ids: np.ndarray  # Of the clients whose updates count.
    left_out: np.ndarray  # Of those that were invited in vain.
    seconds: float | None = None  # The round's length, unless it is that of the slowest of `ids`.
    # With a buffer: the round in which each began, and those in which others still at work did.
    downloaded: list[int] | None = None
    awaited: list[int] | None = None


def synchronous(times: Times, invited: np.ndarray, needed: int, seconds: np.ndarray) -> Turn:
    """Ends a round when `needed` of the `invited` have answered, when all have, or at the deadline.

    `seconds` says how long each of them takes.
    """
    able = np.flatnonzero(times.is_able[invited])
    counts = np.zeros(len(invited), bool)
    counts[able[np.argsort(seconds[able], kind="stable")[:needed]]] = True
    waits = len(able) < min(needed, times.fits[invited].sum())
    return Turn(invited[counts], invited[~counts], times.deadline if waits else None)


class _Flight(NamedTuple):
    end: float
    place: int  # In the order of departure, which settles ties.
    id: int
    downloaded: int


def buffered(
    times: Times, ids: np.ndarray, draw: Callable[[int], np.ndarray], seed: int, buffer_size: int
) -> Iterator[Turn]:
    """Yields FedBuff's rounds, each of which ends at the `buffer_size`-th answer.

    As many of the clients `ids` are always at work as `draw` gives for a round. Those go first.
    """
    flights: list[_Flight] = []
    busy: set[int] = set()
    now, places = 0.0, itertools.count()
    for number in itertools.count(1):
        began, arrived, left_out = now, list[_Flight](), []
        others = stream(seed, Draw.DISPATCH, number).permutation(ids)
        order = np.r_[first := draw(number), others]
        order = order[times.fits[order]]
        sent: set[int] = set()  # With the same model, a client would send the same update again.
        while len(arrived) < buffer_size:
            if not flights or flights[0].end > now:  # Answers of one instant come first.
                free = (id for id in map(int, order) if id not in busy and id not in sent)
                for id in itertools.islice(free, len(first) - len(flights)):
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


def counted(turns: Iterable[Turn], ids: np.ndarray) -> np.ndarray:
    """Returns how often each of `ids` trained in these rounds, and how often it was left out."""
    counts = np.zeros((2, len(ids)), np.int64)
    for turn in turns:
        np.add.at(counts[0], np.searchsorted(ids, turn.ids), 1)
        np.add.at(counts[1], np.searchsorted(ids, turn.left_out), 1)
    return counts


class Participation:
    """Who contributed to a run, and how its model serves slow devices and fast ones.

    `counts` has the training clients' updates, and how often each was left out.
    """

    def __init__(self, times: Times, data: FederatedData, counts: np.ndarray) -> None:
        self._times, self._data = times, data
        self._updates, self._left_out = np.zeros((2, len(times.seconds)), np.int64)
        self._updates[data.train.ids], self._left_out[data.train.ids] = counts

    def table(self) -> list[dict[str, Any]]:
        """Returns the rows of client_times.csv, one for each training client."""
        times, train = self._times, self._data.train
        columns = columns_of(times.devices) | {
            "tier": times.tiers,
            "seconds": times.seconds,
            "able": times.is_able.astype(int),
            "updates": self._updates,
            "left_out": self._left_out,
        }
        return [
            {"id": id, "client": train.name(id), "examples": train.size(id)}
            | {name: values[id].item() for name, values in columns.items()}
            for id in train.ids.tolist()
        ]

    def summary(self, client_rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Returns the part `devices` of summary.json, given the rows of client_metrics.csv."""
        train = self._data.train
        sizes = np.array([train.size(id) for id in train.ids.tolist()])
        never = self._updates[train.ids] == 0
        groups = {
            "unable": ~self._times.is_able[train.ids],
            "always_left_out": never & (self._left_out[train.ids] > 0),
            "never_contributed": never,
        }
        found: dict[str, Any] = {
            name: {
                "clients": int(its.sum()),
                "share_of_examples": float(sizes[its].sum() / sizes.sum()),
            }
            for name, its in groups.items()
        }
        if has_pooled_test(self._data):
            client_rows = [row for row in client_rows if row["split"] != "test"]
        return found | {"by_speed": self._by_speed(client_rows)}

    def _by_speed(self, client_rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Sums up each quarter of the training clients by their speed, the slowest first."""
        speeds, ids = self._times.devices.gflops, self._data.train.ids
        quarters = np.searchsorted(np.quantile(speeds[ids], _QUARTILES, method="lower"), speeds)
        quarters[np.isnan(speeds)] = -1
        quarter_of = dict(enumerate(quarters))  # A client that is only tested may have no device.
        groups = []
        for quarter in np.unique(quarters[ids]):
            own = ids[quarters[ids] == quarter]
            group = {
                "lowest_gflops": float(speeds[own].min()),
                "highest_gflops": float(speeds[own].max()),
                "clients": len(own),
                "updates": int(self._updates[own].sum()),
            }
            for split in "test", "validation":
                in_split = (row for row in client_rows if row["split"] == split)
                rows = [row for row in in_split if quarter_of.get(row["id"]) == quarter]
                for name in (name for name in ("loss", "accuracy") if rows and name in rows[0]):
                    values, weights = ([row[n] for row in rows] for n in (name, "examples"))
                    group[f"{split}_{name}"] = float(np.average(values, weights=weights))
            groups.append(group)
        return groups
