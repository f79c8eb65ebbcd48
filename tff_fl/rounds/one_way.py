"""Static tiers in which no weight leads from a wider tier's units into a narrower tier's."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_fl import private_api
from tff_fl.local.client_model import ClientModel
from tff_fl.local.model_spec import ModelFn, ModelWeights
from tff_fl.rounds.rule import Weights
from tff_fl.rounds.tiers import Tiers
from tff_fl.slicing.one_way import Barred, barred_entries
from tff_fl.slicing.plan import layout_of

_MOST_SIZES = 63  # Each is a bit of an int64.


class OneWay(Tiers):
    """The barred entries stay in the state as they began. Whoever reads it gets zeros there."""

    def __init__(self, *of_tiers: Any) -> None:
        super().__init__(*of_tiers)
        tiers = range(len(self.plans))
        sizes = list({str(self.kept(tier)): self.plans[tier].kept for tier in tiers}.values())
        if not 2 <= len(sizes) <= _MOST_SIZES:
            raise ValueError(
                f"The selection 'one_way' needs tiers of 2 to {_MOST_SIZES} sizes, such as "
                "keep=[0.25, 1.0]."
            )

        def barred(within: dict[str, int]) -> list[Barred | None]:
            with private_api.eagerly():
                found = barred_entries(layout_of(self.plans[0]), sizes, within)
            return self.spec.from_keras_order(found).trainable

        self._of_server = barred({})
        self._of_tier = [barred(plan.kept) for plan in self.plans]

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        return stored._replace(trainable=_masked(stored.trainable, self._of_server))

    def cut(
        self, tier: int, weights: ModelWeights, chosen: dict[str, tf.Tensor]
    ) -> tuple[ModelWeights, Any]:
        narrow, indices = super().cut(tier, weights, chosen)
        return narrow._replace(trainable=_masked(narrow.trainable, self._of_tier[tier])), indices

    def client_model(self, tier: int, indices: Any) -> ClientModel:
        with private_api.outside_the_trace():
            return _OneWayModel(self.model_fn(tier), self._of_tier[tier])

    def in_use(self, tier: int, weights: Weights, indices: Any) -> Weights:
        return _masked(super().in_use(tier, weights, indices), self._of_tier[tier])

    def spare_bytes(self, tier: int, weights: Weights) -> list[int]:
        pairs = zip(self._of_tier[tier], weights, strict=True)
        return [barred.count(w.shape) * w.dtype.size if barred else 0 for barred, w in pairs]


class _OneWayModel(ClientModel):
    def __init__(self, model_fn: ModelFn, barred: Sequence[Barred | None]) -> None:
        super().__init__(model_fn)
        self._barred = barred

    def gradients(self, *arguments: Any, **options: Any) -> list[Any]:
        return _masked(super().gradients(*arguments, **options), self._barred)


def _masked(values: Sequence[Any], barred: Sequence[Barred | None]) -> list[Any]:
    return [
        tf.where(its.allowed(), value, tf.zeros([], value.dtype)) if its else value
        for value, its in zip(values, barred, strict=True)
    ]
