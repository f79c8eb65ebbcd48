"""Disjoint narrow models, of which a client holds as many as fit: Split-Mix (Hong et al. 2022)."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.tensors import eagerly
from tff_fl.client.model import ClientModel, LossHook, assign
from tff_fl.client.objective import Batch
from tff_fl.client.spec import Delta, ModelFn, ModelSpec, ModelWeights, Weights
from tff_fl.selections.base import ByGroup
from tff_fl.slicing import blocks
from tff_fl.slicing.inner import Inner, Stretches
from tff_fl.slicing.plan import SubmodelPlan
from tff_fl.slicing.slicers.units import Units


class Blocks(Units):
    """Submodels that are blocks. The state holds them as trained, and models are their ensemble."""

    def __init__(self, *of_units: Any) -> None:
        super().__init__(*of_units)
        tiers = self.tiers
        narrowest = [tier for tier in tiers if all(self.fits_in(tier, t) for t in tiers)]
        if not narrowest:
            raise ValueError(
                "With the selection 'blocks', one tier must fit into all the others, since it sets "
                "the size of a block. Give each tier's keep as one fraction."
            )
        self._block_plan = self.plans[narrowest[0]]
        self._blocks = blocks.equal_blocks(self.layout, self._block_plan.kept)
        self._size = {group: len(units) for group, units in self._blocks[0].items()}
        self._counts = [  # How many blocks each tier holds.
            min(len(self._blocks), *(self.kept(tier)[g] // n for g, n in self._size.items()))
            for tier in tiers
        ]
        self._are_consecutive = max(self._counts) == 1
        sizes = ({group: count * n for group, n in self._size.items()} for count in self._counts)
        self.plans = [SubmodelPlan(self.layout, self._block_plan.kept | size) for size in sizes]
        self.chooser.tiers = [plan.kept for plan in self.plans]
        self._all = self._factors(self._blocks)
        if max(self._counts) > 1:
            self._require_separable()

    def _require_separable(self) -> None:
        """A client's blocks share their variables, which only its own steps keep apart."""
        shapes = self.layout.narrow_shapes(self.layout.counts(self._size))
        weights = zip(self.spec.keras_model.weights, shapes, self.layout.trainable, strict=True)
        for weight, shape, trains in weights:
            is_frozen_kernel = not trains and len(shape) > 1
            if tuple(weight.shape) != shape and (weight.constraint or is_frozen_kernel):
                raise ValueError(
                    f"{weight.name} is frozen or constrained, so a client cannot keep its blocks "
                    "apart. Give one keep, or use another selection."
                )

    def summary(self) -> list[str]:
        line = f"The server's model is an ensemble of {len(self._blocks)} such blocks."
        held = f" The tiers hold {', '.join(map(str, self._counts))}." if self.listed_tiers else ""
        return [str(self._block_plan), line + held]

    @property
    def mixes_statistics(self) -> bool:
        return False

    def can_measure(self, tier: int, other: int) -> bool:
        return True  # One block at a time.

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        return _scaled(stored, self._all, lambda factor: factor)

    def from_model(self, weights: ModelWeights) -> ModelWeights:
        """Undoes `as_model` on every entry that some block holds."""
        return _scaled(weights, self._all, lambda factor: 1 / np.where(factor, factor, 1))

    def chosen(
        self, tier: int, weights: ModelWeights, number: Any, client_id: Any, **known: Any
    ) -> ByGroup:
        chosen = super().chosen(tier, weights, number, client_id, **known)
        if self.chooser.is_built_in:
            return chosen
        # Other units would be cut as if they were blocks.
        group, size = next(iter(self._size.items()))
        own = chosen[group][::size, tf.newaxis] // size
        are_blocks = [tf.reduce_all(own < len(self._blocks))]
        for group, units in chosen.items():
            wanted = tf.range(tf.size(units))
            if size := self._size.get(group, 0):
                wanted = tf.reshape(own * size + tf.range(size), [-1])
            are_blocks.append(tf.reduce_all(tf.equal(units, wanted)))
        message = (
            f"The selection {self.chooser.selection.name!r} forms an ensemble, so it must choose "
            "whole blocks, the same ones in every group. Or derive it from tff_fl.Selection."
        )
        with tf.control_dependencies([tf.Assert(tf.reduce_all(are_blocks), [message])]):
            return {group: tf.identity(units) for group, units in chosen.items()}

    def cut(self, tier: int, weights: ModelWeights, chosen: ByGroup) -> tuple[ModelWeights, Any]:
        narrow, indices = super().cut(tier, weights, chosen)
        if self._has_several(tier):  # What lies between the blocks does not travel.
            pairs = zip(narrow.trainable, self._holders(tier).trainable, strict=True)
            narrow = narrow._replace(
                trainable=[w if n.all() else tf.where(n > 0, w, 0) for w, n in pairs]
            )
        return narrow, indices

    def of_tier(self, tier: int, stored: ModelWeights, chosen: ByGroup) -> list[Any]:
        if self._has_several(tier):
            group = next(iter(self._size))
            own = [b for b in self._blocks if b[group].start in np.asarray(chosen[group])]
            stored = _scaled(stored, self._factors(own), lambda factor: factor)
        return self.spec.flat(stored)

    def rescale_of(self, tier: int) -> str:
        return "none" if self._has_several(tier) else self.rescale

    def model(self, tier: int, indices: Any, model_fn: ModelFn | None = None) -> ClientModel:
        if not self._has_several(tier):
            return super().model(tier, indices, model_fn)

        def block_fn() -> Any:
            plan = self._block_plan
            return self.spec.wrap(plan.scale_inputs(plan.submodel(), self.rescale))

        def factors() -> list[np.ndarray]:
            with eagerly():
                chosen = self.chosen(tier, self._ones(), 1, 0)
                scaled = self.spec.view(self.of_tier(tier, self._ones(), chosen))
                narrow = self.gather(scaled, chosen)
                return [factor.numpy() for factor in narrow.trainable]

        with private_api.outside_the_trace():
            model_fn, places = self.model_fn(tier, "none"), self._places(tier)
            return BlockModel(self.spec, model_fn, block_fn, places, self._holders(tier), factors)

    def inside(self, tier: int) -> list[int]:
        return []  # Blocks are not nested.

    def _cut_inside(
        self, tier: int, kept: dict[str, int], flat: list[Any], inner: Inner
    ) -> list[Any]:
        if self._has_several(tier):
            raise ValueError("A client that holds several blocks has no narrower model to run.")
        return inner.gather(flat)

    def in_use(self, tier: int, weights: Weights, indices: Any) -> Weights:
        pairs = zip(self._holders(tier).trainable, weights, strict=True)
        return [tf.broadcast_to(holders > 0, weight.shape) for holders, weight in pairs]

    def spare_bytes(self, tier: int, weights: Weights) -> list[int]:
        pairs = zip(self._holders(tier).trainable, weights, strict=True)
        return [int(np.broadcast_to(n == 0, w.shape).sum()) * w.dtype.size for n, w in pairs]

    def trained_models(self, tier: int, narrower: int | None = None) -> list[tf.keras.Model]:
        return [self._block_plan.submodel()] * self._counts[tier]

    def _has_several(self, tier: int) -> bool:
        return self._counts[tier] > 1

    def _places(self, tier: int) -> list[Callable[[], Inner]]:
        """Where each block lies in the client's model: as the first ones do in the server's."""
        outer, first = self.plans[tier].kept, self._blocks[: self._counts[tier]]
        return [functools.partial(Inner, self.layout, outer, block) for block in first]

    def _holders(self, tier: int) -> Delta:
        """How many of the client's blocks have each entry, in shapes that broadcast."""
        with eagerly():
            masks = [place().held() for place in self._places(tier)]
            counts = [sum(np.asarray(m, np.int16) for m in x) for x in zip(*masks, strict=True)]
        return self.spec.view(counts, self.spec.delta_specs)

    def _factors(self, held: Sequence[Stretches]) -> ModelWeights:
        with eagerly():
            factors = blocks.ensemble_factors(self.layout, held, self.rescale)
        return self.spec.view(factors)


def _scaled(
    weights: ModelWeights, factors: ModelWeights, by: Callable[[np.ndarray], Any]
) -> ModelWeights:
    def scaled(weight: tf.Tensor, factor: np.ndarray) -> tf.Tensor:
        weight = tf.convert_to_tensor(weight)
        if not weight.dtype.is_floating or (factor == 1).all():
            return weight
        return weight * tf.constant(by(factor), weight.dtype)

    return ModelWeights(*(list(map(scaled, *pair)) for pair in zip(weights, factors, strict=True)))


class BlockModel(ClientModel):
    """The model of a client that holds several blocks, each of which learns by its own loss.

    Its variables have the blocks side by side. Its training metrics are the first block's.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model_fn: ModelFn,
        block_fn: ModelFn,
        places: Sequence[Callable[[], Inner]],
        holders: Delta,
        factors: Callable[[], Sequence[np.ndarray]],
    ) -> None:
        """`holders` counts each entry's blocks, and `factors` make the weights their ensemble."""
        super().__init__(model_fn)
        self._spec, self._holders, self._factors = spec, holders, functools.cache(factors)
        self._blocks = [ClientModel(block_fn) for _ in places]
        self._places = places  # Each graph needs its own.
        self._measured: ClientModel = self._blocks[0]

    def reseed(self, seed: int, round_number: tf.Tensor, client_id: tf.Tensor) -> None:
        super().reseed(seed, round_number, client_id)
        for block in self._blocks:
            block.reset_tallies()
            block.reseed(seed, round_number, client_id)

    def gradients(
        self,
        batch: Batch,
        changed: LossHook | None = None,
        factors: Sequence[Any] | None = None,
        measured: bool = True,
        only: Sequence[Any] | None = None,
    ) -> list[Any]:
        """A weight that the blocks share gets the mean of their gradients."""
        spec, places = self._spec, [place() for place in self._places]
        values = spec.flat(self.weights())
        for block, place in zip(self._blocks, places, strict=True):
            trainable, others = spec.view(place.gather(values))
            assign(block.variables.trainable, trainable)
            block.load_untrained(others)
        with tf.GradientTape() as tape:
            totals = [
                block.total_loss(batch, changed, factors, measured and block is self._blocks[0])
                for block in self._blocks
            ]
        # A rule's `predict` reaches the variables of all blocks together.
        sources = [model.variables.trainable for model in (self, *self._blocks)]
        joint, *own = self._loss_scale.gradients(tape, totals, sources)
        parts = []
        for block, place, gradients in zip(self._blocks, places, own, strict=True):
            statistics = spec.changeable(block.weights()).statistics
            narrow = Delta(list(map(tf.convert_to_tensor, gradients)), statistics)
            parts.append(spec.mapped(place.scatter, narrow))
        gradients, statistics = tf.nest.map_structure(_mean, self._holders, *parts)
        assign(spec.changeable(self.variables).statistics, statistics)
        return (
            [g + tf.convert_to_tensor(j) for g, j in zip(gradients, joint, strict=True)]
            if changed
            else gradients
        )

    def run_with(self, trainable: Sequence[tf.Tensor], x: Any, training: bool) -> Any:
        pairs = zip(trainable, self._factors(), strict=True)
        return super().run_with([w if (f == 1).all() else w * f for w, f in pairs], x, training)

    def output_of(self, name: str, nested: bool = True) -> Any:
        raise ValueError(
            f"A client that holds several blocks has no one output of {name!r}. Give one keep, or "
            "use another selection."
        )

    def evaluate_batch(self, batch: Batch) -> None:
        self._measured = self
        self.measure(batch, self.run_with(self.weights().trainable, batch.x, training=False))

    def metrics(self) -> Any:
        return super().metrics() if self._measured is self else self._measured.metrics()

    @contextlib.contextmanager
    def aside(self, trainable: Sequence[Any] | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(super().aside(trainable))
            for block in self._blocks if trainable is not None else ():
                stack.enter_context(block.aside())
            yield

    def mask_position(self) -> list[tf.Tensor]:
        return [position for block in self._blocks for position in block.mask_position()]

    @contextlib.contextmanager
    def masks_from(self, position: list[tf.Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block, own in zip(self._blocks, position, strict=True):
                stack.enter_context(block.masks_from([own]))
            yield


def _mean(holders: np.ndarray, *parts: tf.Tensor) -> tf.Tensor:
    total = tf.add_n(parts)
    return total if holders.max() == 1 else total / tf.cast(np.maximum(holders, 1), total.dtype)
