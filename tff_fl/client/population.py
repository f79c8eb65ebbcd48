"""A builder's `population`: who may take part, and how often they hold each entry."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tff_fl._internal.checks import is_integer
from tff_fl._internal.tensors import eagerly
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import Weights
from tff_fl.data.devices import FIRST_ALIAS

CountOrIds: TypeAlias = int | Sequence[int] | np.ndarray


class Roster(NamedTuple):
    """The ids of a run's training clients, and of those among them that can ever contribute."""

    ids: np.ndarray
    contributing: np.ndarray


_ROSTER: contextvars.ContextVar[Roster | None] = contextvars.ContextVar("roster", default=None)


@contextlib.contextmanager
def following(roster: Roster) -> Iterator[None]:
    """Within it, a builder's `population` is read as the clients of this run."""
    token = _ROSTER.set(roster)
    try:
        yield
    finally:
        _ROSTER.reset(token)


class Members:
    """A number stands for the ids from 0 to one below it, unless a `Roster` says which they are."""

    def __init__(self, population: CountOrIds) -> None:
        self._listed: np.ndarray | None = None
        if is_integer(population):
            self.count = int(np.asarray(population))
        else:
            self._listed = _checked_ids(population)
            self.count = len(self._listed)
        if self.count < 1:
            raise ValueError(f"population is {population}; give the number of clients, at least 1.")
        self._roster = roster = _ROSTER.get()
        if roster and self._listed is None and self.count == len(roster.ids):
            self._listed = roster.ids

    @property
    def contributing(self) -> np.ndarray:
        """The ids of those that can ever train."""
        return self._roster.contributing if self._roster else self.ids

    @property
    def ids(self) -> np.ndarray:
        """Ascending, as int32."""
        return np.arange(self.count, dtype=np.int32) if self._listed is None else self._listed

    def rank(self, client_id: tf.Tensor) -> tf.Tensor:
        """The id's place among the members. An id that is none of theirs shares a place."""
        if self._listed is not None:
            place = tf.searchsorted(self._listed, client_id[tf.newaxis])[0]
            client_id = tf.where(client_id < FIRST_ALIAS, place, client_id)  # An alias has none.
        return client_id % self.count

    def has(self, client_id: tf.Tensor) -> tf.Tensor:
        if self._listed is None:
            return client_id < self.count
        return tf.equal(tf.gather(self._listed, self.rank(client_id)), client_id)


def _checked_ids(population: object) -> np.ndarray:
    ids = np.asarray(population if isinstance(population, Sequence | np.ndarray) else None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            f"population is a {type(population).__name__}; give the number of clients, or their "
            "ids, such as data.train.ids."
        )
    distinct = np.unique(ids).astype(np.int32)
    if len(distinct) < len(ids) or (distinct < 0).any():
        raise ValueError("population has an id twice, or one below 0. Give each client's id once.")
    return distinct


class Presence:
    """A client's presence at an entry is its chance to hold it, relative to the likeliest client's.

    The methods give a tensor for each trainable weight, which broadcasts to its full size. `asker`
    is the rule that wants to know, for messages.
    """

    def __init__(self, slicer: Slicer, members: Members | None, trains_part: bool = False) -> None:
        self._slicer, self._members, self._trains_part = slicer, members, trains_part
        self._dtypes = [spec.dtype for spec in slicer.spec.delta_specs.trainable]
        self.differs_by_tier = (
            len({str((slicer.kept(t), slicer.exits(t))) for t in slicer.tiers}) > 1
        )
        self._is_counted = self._is_ranked = False  # What the rules turn out to ask for.

    @property
    def is_consulted(self) -> bool:
        """Whether some rule's result depends on which clients there are."""
        return self._is_counted or self._is_ranked

    def members(self, asker: object = None) -> Members:
        if self._members is None:
            raise ValueError(
                f"{type(asker).__name__} needs to know all clients. Pass the builder "
                "population=data.train.ids."
            )
        return self._members

    def agrees_with(self, roster: Roster) -> bool:
        """Whether the rules were told what holds for a run on these clients."""
        members, by_id = self.members(), self._is_counted and self.differs_by_tier
        if (by_id or self._is_ranked) and not np.isin(roster.ids, members.ids).all():
            return False
        if by_id:
            return np.array_equal(members.contributing, roster.contributing)
        return not self._is_counted or len(members.contributing) == len(roster.contributing)

    def rank(self, asker: object, client_id: tf.Tensor) -> tf.Tensor:
        self._is_ranked = True
        return self.members(asker).rank(client_id)

    def contributors(self, asker: object) -> int:
        self._is_counted = True
        return len(self.members(asker).contributing)

    def of_tier(self, tier: int) -> Weights:
        if not self.differs_by_tier:
            return [tf.ones([], dtype) for dtype in self._dtypes]
        return self._by_tier()[tier]

    def total(self) -> Weights:
        """The sum over the population, and 1 at an entry that nobody holds."""
        return self._summed(lambda presence: presence)

    def possible_holders(self) -> Weights:
        """How many clients can hold each entry, and 1 if none can."""
        return self._summed(tf.sign)

    def is_outsider(self, client_id: tf.Tensor) -> tf.Tensor:
        """Whether the client shows that the tiers were counted among the wrong ids."""
        members = self._members
        return ~members.has(client_id) if members and self.differs_by_tier else tf.constant(False)

    def require_known(self, asker: object, met_an_outsider: tf.Tensor) -> None:
        """Fails the round, and not the build, so that a finished run can still be opened."""
        self.contributors(asker)
        needs = f"{type(asker).__name__} needs to know which clients can hold each weight"
        obstacle = self._slicer.why_chances_are_unknown()
        if self._trains_part:
            obstacle = "another rule has clients train only a part. Leave out the one or the other."
        if obstacle:
            tf.Assert(False, [f"{needs}, and {obstacle}"])
        elif self.differs_by_tier:
            message = (
                f"{needs}, and the id of a client is not in the population. Pass the builder "
                "population=data.train.ids, since a number stands for the ids from 0 on."
            )
            tf.Assert(~met_an_outsider, [message])

    def _summed(self, term: Callable[[tf.Tensor], tf.Tensor]) -> Weights:
        if not self.differs_by_tier:
            return [tf.constant(len(self.members().contributing), dtype) for dtype in self._dtypes]
        return [
            tf.maximum(sum(n * term(each) for n, each in zip(self._sizes, tiers, strict=True)), 1)
            for tiers in zip(*self._by_tier(), strict=True)
        ]

    def _by_tier(self) -> list[Weights]:
        slicer, by_weight = self._slicer, []
        by_tier = (list(map(tf.cast, slicer.chances(t), self._dtypes)) for t in slicer.tiers)
        for chances in zip(*by_tier, strict=True):
            occurring = (chance for chance, n in zip(chances, self._sizes, strict=True) if n)
            highest = functools.reduce(tf.maximum, occurring)
            by_weight.append([tf.math.divide_no_nan(chance, highest) for chance in chances])
        return list(map(list, zip(*by_weight, strict=True)))

    @functools.cached_property
    def _sizes(self) -> list[int]:
        """How many contributing clients each tier has."""
        with eagerly():
            tiers = self._slicer.tiers_of(self.members().contributing)
        return np.bincount(tiers, minlength=len(self._slicer.tiers)).tolist()
