"""Layers that exist once for each size of client, as in FjORD and NeFL (arXiv 2308.07761)."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.client.layer_names import weights_of_layers
from tff_fl.client.model import ClientModel
from tff_fl.client.spec import ModelFn, ModelWeights
from tff_fl.slicing.inner import Inner
from tff_fl.slicing.slicers.by_tier import Share, WeightsByTier


class TierLayers(WeightsByTier):
    """Submodels in which each size of client, an *owner*, has its own copy of some layers.

    The model's own weights are the widest tier's. The others' copies follow them in the list.
    """

    def __init__(self, *of_units: Any, names: Sequence[str], with_narrower: bool) -> None:
        """`with_narrower` has a client fetch the narrower tiers' copies too."""
        super().__init__(*of_units)
        sizes = list(map(self.kept, self.tiers))
        self._owners = [sizes.index(size) for size in sizes]
        if len(set(self._owners)) < 2:
            raise ValueError(
                "tier_layers needs tiers of two sizes or more, such as keep=[0.25, 1.0]."
            )
        named = weights_of_layers(self.spec.keras_model, names, "exist once per tier")
        self.by_tier = [w for w in self.spec.variables.trainable if any(w is x for x in named)]
        if not self.by_tier:
            raise ValueError(f"The layers {list(names)} have no trainable weight. Name others.")
        place_of = {id(weight): at for at, weight in enumerate(self.spec.order)}
        self._places, self._count = [place_of[id(w)] for w in self.by_tier], len(place_of)

        def size(tier: int) -> int:
            return sum(self.spec.view(self.parameters(tier)).trainable)

        widest = max(self.tiers, key=size)
        self._slots = {widest: self._places}  # Where each owner's copy lies in the list.
        for n, owner in enumerate(sorted(set(self._owners) - {widest})):
            first = self._count + n * len(self._places)
            self._slots[owner] = list(range(first, first + len(self._places)))
        self._with_narrower = with_narrower
        self._fetched = [
            {self._owners[t] for t in (tier, *(self.inside(tier) if with_narrower else ()))}
            for tier in self.tiers
        ]
        self.spec = self.spec.with_copies_of(self.by_tier * (len(self._slots) - 1))
        shared = {at: at for at in range(self._count) if at not in self._places}
        self.shares = [Share(shared, [True] * len(sizes))]
        for owner, slots in self._slots.items():
            places = dict(zip(slots, self._places, strict=True))
            self.shares.append(Share(places, [owner in own for own in self._fetched], sizes[owner]))

    def why_chances_are_unknown(self) -> str:
        if self._with_narrower and not self._cycle and self.chooser.selection.draws_evenly:
            return (
                "wide clients do not draw evenly from the layers of narrower tiers. Use the "
                "selection static."
            )
        return super().why_chances_are_unknown()

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        return self.model_spec.view(self.spec.flat(stored)[: self._count])

    def from_model(self, weights: ModelWeights) -> ModelWeights:
        flat = self.model_spec.flat(weights)
        return self.spec.view(flat + [flat[at] for at in self._places] * (len(self._slots) - 1))

    def _own_layers(self, tier: int, flat: list[Any]) -> list[Any]:
        return _filled(self._shared(flat), self._copy(self._owners[tier], flat))

    def model(self, tier: int, indices: Any, model_fn: ModelFn | None = None) -> ClientModel:
        model = super().model(tier, indices, model_fn)
        own = self.model_spec.flat(model.variables)

        def copy_for(owner: int) -> Iterator[tf.Variable]:
            for at in self._places:
                shape = self._shapes(owner)[at]
                shape = shape if owner in self._fetched[tier] else (0,) * len(shape)
                yield tf.Variable(tf.zeros(shape, own[at].dtype), constraint=own[at].constraint)

        with private_api.outside_the_trace():
            copies = {
                owner: self._of_copy(own) if owner == self._owners[tier] else list(copy_for(owner))
                for owner in self._slots
            }
        model.train_instead(self.spec.view(self._joined(own, copies)).trainable)
        return model

    def _cut_inside(
        self, tier: int, kept: dict[str, int], flat: list[Any], inner: Inner
    ) -> list[Any]:
        sizes = list(map(self.kept, self.tiers))
        owner = sizes.index(kept) if kept in sizes else self._owners[tier]
        shared, copy = self._shared(flat), self._copy(owner, flat)
        if owner == self._owners[tier]:
            return inner.gather(_filled(shared, copy))
        if owner not in self._fetched[tier]:
            raise ValueError(
                "A rule runs a narrower tier's model, whose own layers the client has not fetched. "
                "Give the rule's class `trains_narrower: ClassVar[bool] = True`."
            )
        return _filled(inner.gather(shared), copy)

    def _shapes(self, tier: int) -> list[tuple[int, ...]]:
        return self.layout.narrow_shapes(self.layout.counts(self.plans[tier].kept))

    def _shared(self, flat: Sequence[Any]) -> list[Any]:
        """The model's weights, with None for the layers that exist once per tier."""
        return [None if at in self._places else flat[at] for at in range(self._count)]

    def _copy(self, owner: int, flat: Sequence[Any]) -> list[Any]:
        """The model's weights with this owner's copy, and None for the shared layers."""
        slots = dict(zip(self._places, self._slots[owner], strict=True))
        return [flat[slots[at]] if at in slots else None for at in range(self._count)]

    def _of_copy(self, of_the_model: Sequence[Any]) -> list[Any]:
        return [of_the_model[at] for at in self._places]

    def _joined(self, shared: Sequence[Any], copies: dict[int, list[Any]]) -> list[Any]:
        values = dict(enumerate(shared))
        for owner, slots in self._slots.items():
            values |= zip(slots, copies[owner], strict=True)
        return [values[at] for at in range(len(values))]


def _filled(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [other if value is None else value for value, other in zip(values, others, strict=True)]
