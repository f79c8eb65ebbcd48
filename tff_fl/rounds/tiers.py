"""The sizes of client model in a submodel run, and which client has which."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_fl import autograph, private_api
from tff_fl.local import model_checks
from tff_fl.local.model_spec import (
    Delta,
    ModelFn,
    ModelSpec,
    ModelWeights,
    build_model,
    checked_model,
)
from tff_fl.slicing import plan_submodel
from tff_fl.slicing.matching import plan_matching

Width = float | Mapping[str, float]
Keep = Width | Sequence[Width]
TierOf = Callable[[tf.Tensor], Any]


class Tiers:
    """One plan per client size. Its methods take and give weights as TFF orders them."""

    def __init__(
        self,
        spec: ModelSpec,
        submodel_fn: ModelFn | None,
        keep: Keep | None,
        tier_of: TierOf | None,
    ) -> None:
        if (submodel_fn is None) == (keep is None):
            raise ValueError(
                "Give the clients' size in one way: keep (such as 0.8 or {'dense': 410}), or a "
                "submodel_fn."
            )
        self.spec = spec
        self._submodel_fn = submodel_fn
        self.listed = isinstance(keep, list | tuple)
        if submodel_fn is not None:
            self.plans = [plan_matching(spec.keras_model, _checked_model(spec, submodel_fn))]
        else:
            given: Any = keep
            widths = given if self.listed else [given]
            self.plans = [plan_submodel(spec.keras_model, width) for width in widths]
        if not self.plans:
            raise ValueError(
                "keep is an empty list; give a size for each tier, such as [0.25, 1.0]."
            )
        if tier_of is not None and not self.listed:
            raise ValueError("tier_of needs tiers. Give keep as a list, such as [0.25, 1.0].")
        self._tier_of = _traced(tier_of or (lambda client_id: client_id % len(self.plans)))
        # By name, as tf.data orders a mapping: TFF would swap the groups' indices otherwise.
        self._widths = dict(sorted(item for plan in self.plans for item in plan.widths.items()))

    def tier(self, client_id: tf.Tensor) -> tf.Tensor:
        tier, count = self._tier_of(client_id), len(self.plans)
        message = [
            f"tier_of must give a tier from 0 to {count - 1}; client and tier:",
            client_id,
            tier,
        ]
        with tf.control_dependencies([tf.Assert((tier >= 0) & (tier < count), message)]):
            return tf.identity(tier)

    def in_tier(self, client_id: tf.Tensor, work: Callable[[int], Any]) -> Any:
        """Runs `work` for the client's tier. Dimensions that differ by tier come out unknown."""
        if not self.listed:
            return work(0)
        branches = [functools.partial(work, tier) for tier in range(len(self.plans))]
        return tf.switch_case(self.tier(client_id), branches)

    def select(
        self, tier: int, weights: ModelWeights, round_number: Any, client_id: Any, selection: Any
    ) -> tuple[ModelWeights, Any]:
        """The narrow weights and their indices, which name the same groups in every tier."""
        if selection == "blocks" and len(self.plans) > 1:
            raise ValueError(
                "The selection 'blocks' needs clients of one size. Give one keep, or use 'static' "
                "or 'rolling' with tiers."
            )
        plan, full = self.plans[tier], self.spec.to_keras_order(weights)
        chosen = plan.indices(self.spec.seed, round_number, client_id, selection, full)
        indices = collections.OrderedDict(
            (group, chosen[group] if group in chosen else tf.range(width))
            for group, width in self._widths.items()
        )
        return self.spec.from_keras_order(plan.gather(full, chosen)), indices

    def scatter(self, delta: Delta, indices: Any) -> Delta:
        full = self._as_delta(self.plans[0].scatter(self.spec.to_keras_order(delta), indices))
        return tf.nest.map_structure(
            lambda value, spec: tf.ensure_shape(value, spec.shape), full, self.spec.delta_specs
        )

    def held(self, indices: Any) -> Delta:
        return self._as_delta(self.plans[0].held(indices))

    def model_fn(self, tier: int, rescale: str) -> ModelFn:
        """Builds the model that the tier's clients train."""
        plan, submodel_fn = self.plans[tier], self._submodel_fn

        def narrow_model_fn() -> Any:
            model = build_model(submodel_fn, 0).parts.model if submodel_fn else plan.submodel()
            return self.spec.wrap(plan.scale_inputs(model, rescale))

        return narrow_model_fn

    def _as_delta(self, values: Sequence[Any]) -> Delta:
        return self.spec.changeable(self.spec.from_keras_order(values))


def _checked_model(spec: ModelSpec, submodel_fn: ModelFn) -> tf.keras.Model:
    parts = checked_model(submodel_fn, spec.seed, "submodel_fn").parts
    model_checks.require_fresh(parts.model, spec.keras_model, "submodel_fn")

    def objective(of: private_api.KerasParts) -> Any:
        losses = [(type(loss).__name__, loss.get_config()) for loss in of.losses]
        return losses, list(of.loss_weights)

    if objective(parts) != objective(spec.parts):
        raise ValueError(
            f"submodel_fn's loss is {objective(parts)} and model_fn's is {objective(spec.parts)}. "
            "Give both the same loss."
        )
    return parts.model


def _traced(tier_of: TierOf) -> Callable[[tf.Tensor], tf.Tensor]:
    def tier(client_id: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(autograph.converted(tier_of)(client_id), tf.int32), [])

    try:
        return autograph.traced(tier, tf.TensorSpec([], tf.int32))
    except (TypeError, NotImplementedError, KeyError) as error:
        raise TypeError(
            "tier_of gets the client's id as a tensor. Use TensorFlow in it, such as "
            "lambda id: tf.gather(tiers, id)."
        ) from error
