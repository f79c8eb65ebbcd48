"""Disjoint narrow models, of which a client holds as many as fit: Split-Mix (Hong et al. 2022)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl import private_api
from tff_fl.local.client_model import ClientModel
from tff_fl.local.model_spec import Delta, ModelWeights
from tff_fl.rounds.block_model import BlockModel
from tff_fl.rounds.rule import Weights
from tff_fl.rounds.tiers import Tiers
from tff_fl.slicing import blocks
from tff_fl.slicing.inner import Inner, Stretches
from tff_fl.slicing.plan import SubmodelPlan, layout_of


class Blocks(Tiers):
    """The state holds the blocks as they are trained. A finished model is an ensemble of them."""

    def __init__(self, *of_tiers: Any) -> None:
        super().__init__(*of_tiers)
        self._layout, tiers = layout_of(self.plans[0]), range(len(self.plans))
        narrowest = [tier for tier in tiers if all(self.fits_in(tier, t) for t in tiers)]
        if not narrowest:
            raise ValueError(
                "With the selection 'blocks', one tier must fit into all the others, since it sets "
                "the size of a block. Give each tier's keep as one fraction."
            )
        # Blocks of one size are one kind. A client holds a fixed number of each, in rotation.
        self._kinds, self._counts = self._arranged(self.plans[narrowest[0]].kept)
        self._is_consecutive = all(sum(counts) == 1 for counts in self._counts)
        whole = self.plans[narrowest[0]].kept
        self.plans = [
            SubmodelPlan(self._layout, whole | _together(self._held(tier, 0))) for tier in tiers
        ]
        self._all = self._factors([block for kind in self._kinds for block in kind])

    def _arranged(self, narrowest: dict[str, int]) -> tuple[list[list[Stretches]], list[list[int]]]:
        """The kinds of block, and how many of each kind a client of each tier holds."""
        kind = blocks.equal_blocks(self._layout, narrowest)
        return [kind], [
            [
                min(
                    len(kind),
                    *(self.kept(tier)[group] // len(units) for group, units in kind[0].items()),
                )
            ]
            for tier in range(len(self.plans))
        ]

    def summary(self) -> list[str]:
        count = sum(map(len, self._kinds))
        if len(self.plans) == 1:
            return [
                *super().summary(),
                f"The server's model is an ensemble of {count} such blocks.",
            ]
        lines = [str(self._plan_of(kind[0])) for kind in self._kinds]
        held = ", ".join(str(sum(counts)) for counts in self._counts)
        return [
            *lines,
            f"The server's model is an ensemble of {count} such blocks. The tiers hold {held}.",
        ]

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        return _scaled(stored, self._all, lambda factor: factor)

    def from_model(self, weights: ModelWeights) -> ModelWeights:
        """Undoes `as_model` on every entry that some block holds."""
        return _scaled(weights, self._all, lambda factor: 1 / np.where(factor, factor, 1))

    def chosen(
        self, tier: int, weights: ModelWeights, round_number: Any, client_id: Any
    ) -> dict[str, tf.Tensor]:
        units: dict[str, list[tf.Tensor]] = {group: [] for group in self._kinds[0][0]}
        for kind, count in zip(self._kinds, self._counts[tier], strict=True):
            first = client_id % len(kind) + (round_number - 1) % len(kind)
            own = (tf.cast(first, tf.int32) + tf.range(count)) % len(kind)
            for group in units:
                table = [list(block[group]) for block in kind]
                units[group].append(tf.reshape(tf.gather(table, own), [count * len(table[0])]))
        return {
            group: tf.concat(units[group], 0) if group in units else tf.range(count)
            for group, count in self.plans[tier].kept.items()
        }

    def cut(
        self, tier: int, weights: ModelWeights, chosen: dict[str, tf.Tensor]
    ) -> tuple[ModelWeights, Any]:
        narrow, indices = super().cut(tier, weights, chosen)
        if self._has_several(tier):  # What lies between the blocks does not travel.
            pairs = zip(narrow.trainable, self._holders(tier).trainable, strict=True)
            narrow = narrow._replace(
                trainable=[w if n.all() else tf.where(n > 0, w, 0) for w, n in pairs]
            )
        return narrow, indices

    def of_tier(self, tier: int, stored: ModelWeights, chosen: dict[str, Any]) -> ModelWeights:
        if not self._has_several(tier):
            return stored
        every = (block for kind in self._kinds for block in kind)
        own = [b for b in every if all(r.start in np.asarray(chosen[g]) for g, r in b.items())]
        return _scaled(stored, self._factors(own), lambda factor: factor)

    def rescale_of(self, tier: int) -> str:
        return "none" if self._has_several(tier) else self.rescale

    def client_model(self, tier: int, indices: Any) -> ClientModel:
        if not self._has_several(tier):
            return super().client_model(tier, indices)
        held = self._held(tier, 0)

        def block_fn(block: Stretches) -> Any:
            plan = self._plan_of(block)
            return self.spec.wrap(plan.scale_inputs(plan.submodel(), self.rescale))

        def factors() -> list[np.ndarray]:
            with private_api.eagerly():
                specs = self.spec.weight_specs
                ones = tf.nest.map_structure(lambda spec: tf.ones(spec.shape, spec.dtype), specs)
                chosen = self.chosen(tier, ones, 1, 0)
                narrow = self.narrowed(self.of_tier(tier, ones, chosen), chosen)
                return [factor.numpy() for factor in narrow.trainable]

        places = self._places(tier)
        parts = [(functools.partial(block_fn, b), p) for b, p in zip(held, places, strict=True)]
        with private_api.outside_the_trace():
            model_fn = self.model_fn(tier, "none")
            return BlockModel(self.spec, model_fn, parts, self._holders(tier), factors)

    def inside(self, tier: int) -> list[int]:
        return []  # Blocks are not nested.

    def seen_at(self, tier: int, kept: dict[str, int], weights: Weights) -> tuple[Weights, Weights]:
        if self._has_several(tier):
            raise ValueError("A client that holds several blocks has no narrower model to run.")
        return super().seen_at(tier, kept, weights)

    def in_use(self, tier: int, weights: Weights, indices: Any) -> Weights:
        pairs = zip(self._holders(tier).trainable, weights, strict=True)
        return [tf.broadcast_to(holders > 0, weight.shape) for holders, weight in pairs]

    def spare_bytes(self, tier: int, weights: Weights) -> list[int]:
        pairs = zip(self._holders(tier).trainable, weights, strict=True)
        return [int(np.broadcast_to(n == 0, w.shape).sum()) * w.dtype.size for n, w in pairs]

    def trained_models(self, tier: int) -> list[tf.keras.Model]:
        return [self._plan_of(block).submodel() for block in self._held(tier, 0)]

    def _has_several(self, tier: int) -> bool:
        return sum(self._counts[tier]) > 1

    def _held(self, tier: int, turn: int) -> list[Stretches]:
        pairs = zip(self._kinds, self._counts[tier], strict=True)
        return [kind[(turn + n) % len(kind)] for kind, count in pairs for n in range(count)]

    def _plan_of(self, block: Stretches) -> SubmodelPlan:
        return SubmodelPlan(self._layout, _together([block]))

    def _places(self, tier: int) -> list[Callable[[], Inner]]:
        """Of each block in the client's model."""
        held = self._held(tier, 0)
        places: list[Callable[[], Inner]] = []
        for n, block in enumerate(held):
            starts, ends = _together(held[:n]), _together(held[: n + 1])
            part = {group: range(starts.get(group, 0), ends[group]) for group in block}
            places.append(functools.partial(Inner, self._layout, self.plans[tier].kept, part))
        return places

    def _holders(self, tier: int) -> Delta:
        """How many of the client's blocks have each entry, in shapes that broadcast."""
        with private_api.eagerly():
            masks = [place().held() for place in self._places(tier)]
            return self._as_delta(
                [sum(np.asarray(m, np.int16) for m in each) for each in zip(*masks, strict=True)]
            )

    def _factors(self, held: Sequence[Stretches]) -> ModelWeights:
        with private_api.eagerly():
            factors = blocks.ensemble_factors(self._layout, held, self.rescale)
        return self.spec.from_keras_order(factors)


def _together(held: Sequence[Stretches]) -> dict[str, int]:
    return {group: sum(len(block[group]) for block in held) for group in (held[0] if held else ())}


def _scaled(
    weights: ModelWeights, factors: ModelWeights, by: Callable[[np.ndarray], Any]
) -> ModelWeights:
    def scaled(weight: tf.Tensor, factor: np.ndarray) -> tf.Tensor:
        weight = tf.convert_to_tensor(weight)
        if not weight.dtype.is_floating or (factor == 1).all():
            return weight
        return weight * tf.constant(by(factor), weight.dtype)

    return ModelWeights(*(list(map(scaled, *pair)) for pair in zip(weights, factors, strict=True)))
