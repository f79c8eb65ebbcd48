"""Submodels that lack some of the server's weights altogether, according to their tier."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl.client.spec import ModelWeights
from tff_fl.selections.base import ByGroup
from tff_fl.slicing.slicers.units import Units

_TIER = "tier.of.the.slice"  # Among the indices, beside the names of groups.
_Move = Callable[[list[Any], Any], list[Any]]


class Share(NamedTuple):
    """Weights that the same tiers hold.

    Attributes:
      places: From each one's place in the flat list to that of the model's weight that it is, or is
        a copy of.
      holders: For each tier, whether it holds them.
      first: If they are narrower than the client, how many of its first units they have, by group.
    """

    places: Mapping[int, int]
    holders: Sequence[bool]
    first: Mapping[str, int] | None = None


class WeightsByTier(Units):
    """A client's list of weights is as long as the server's, and is empty where it holds nothing.

    A subclass sets `shares`, which together have each weight once.
    """

    shares: list[Share]
    adds_by_rows = False

    def cut(self, tier: int, weights: ModelWeights, chosen: ByGroup) -> tuple[ModelWeights, Any]:
        label = {_TIER: tf.constant(tier)}
        narrow, indices = super().cut(tier, weights, chosen | label)
        return narrow, collections.OrderedDict(sorted({**indices, **label}.items()))

    def _gather(self, flat: list[Any], indices: Any) -> list[Any]:
        return self._moved(super()._gather, flat, indices, lambda weight: [0] * weight.shape.rank)

    def _scatter(self, flat: list[Any], indices: Any) -> list[Any]:
        return self._moved(super()._scatter, flat, indices, lambda weight: weight.shape)

    def _held(self, indices: Any) -> list[Any]:
        masks: dict[int, Any] = {}
        at_own_width = super()._held(indices)
        for share in self.shares:
            own = super()._held(self._units_of(share, indices)) if share.first else at_own_width
            holds = _holds(share, indices)
            masks |= {at: own[original] & holds for at, original in share.places.items()}
        return [masks[at] for at in range(len(masks))]

    def _moved(
        self, move: _Move, flat: list[Any], indices: Any, absent: Callable[[tf.Variable], Any]
    ) -> list[Any]:
        """Moves the weights that the client holds. The others are zeros of the shape `absent`."""
        order = self.spec.order

        def of_share(share: Share) -> dict[int, Any]:
            places = {original: at for at, original in share.places.items() if flat[at] is not None}

            def moved() -> dict[int, Any]:
                count = len(self.model_spec.order)
                given = [flat[places[n]] if n in places else None for n in range(count)]
                own = move(given, self._units_of(share, indices))
                return {at: own[original] for original, at in places.items()}

            def zeros() -> dict[int, Any]:
                return {at: tf.zeros(absent(order[at]), order[at].dtype) for at in places.values()}

            # Within a client's own trace, the shapes show that it lacks them.
            sizes = (tf.TensorShape(flat[at].shape).num_elements() for at in places.values())
            if not places or (0 in sizes and not all(share.holders)):
                return zeros()
            if isinstance(holds := _holds(share, indices), bool):
                return moved() if holds else zeros()
            return tf.cond(holds, moved, zeros)

        found = {at: value for share in self.shares for at, value in of_share(share).items()}
        return [found.get(at) for at in range(len(flat))]

    def _units_of(self, share: Share, indices: Any) -> Any:
        if not share.first:
            return indices
        units = self._by_group(indices)
        return {g: units[g][:n] if g in units else tf.range(n) for g, n in share.first.items()}


def _holds(share: Share, indices: Any) -> Any:
    """Whether the client holds the share: a tensor, unless the trace knows it."""
    if (tier := tf.get_static_value(indices[_TIER])) is not None:
        return share.holders[int(tier)]
    is_same = len(set(share.holders)) == 1
    return share.holders[0] if is_same else tf.gather(share.holders, indices[_TIER])
