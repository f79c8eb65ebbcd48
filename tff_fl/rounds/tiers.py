"""The sizes of client model in a submodel run, and which client has which."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import autograph, private_api
from tff_fl.local import model_checks
from tff_fl.local.client_model import ClientModel
from tff_fl.local.model_spec import (
    Delta,
    ModelFn,
    ModelSpec,
    ModelWeights,
    build_model,
    checked_model,
)
from tff_fl.rounds import mean, routing
from tff_fl.rounds.holding import Holding
from tff_fl.rounds.messages import Slice
from tff_fl.rounds.rule import Weights
from tff_fl.rounds.tracing import local_computation, type_of
from tff_fl.shapes import with_shape
from tff_fl.slicing import plan_submodel
from tff_fl.slicing.indexing import Consecutive
from tff_fl.slicing.keep import Keep
from tff_fl.slicing.matching import plan_matching
from tff_fl.slicing.selection import Selection

TierKeeps = Keep | Sequence[Keep]
TierOf = Callable[[tf.Tensor], tf.Tensor | int]


class Tiers(Holding):
    """One plan per client size. Its methods take and give weights as TFF orders them."""

    def __init__(
        self,
        spec: ModelSpec,
        submodel_fn: ModelFn | None,
        keep: TierKeeps | None,
        tier_of: TierOf | None = None,
        selection: Selection = "random",
        average: str = "holders",
        rescale: str = "sqrt",
    ) -> None:
        if (submodel_fn is None) == (keep is None):
            raise ValueError(
                "Give the clients' size in one way: keep (such as 0.8 or {'dense': 410}), or a "
                "submodel_fn."
            )
        super().__init__(spec)
        self._submodel_fn = submodel_fn
        self.selection, self.rescale, self.by_holders = selection, rescale, mean.by_holders(average)
        self.keeps: list[Any] = list(keep) if isinstance(keep, list | tuple) else [keep]
        self.listed_tiers = len(self.keeps) if isinstance(keep, list | tuple) else 0
        if submodel_fn is not None:
            self.plans = [plan_matching(spec.keras_model, _checked_model(spec, submodel_fn))]
            self.keeps = [self.plans[0].kept]
        else:
            self.plans = [plan_submodel(spec.keras_model, each) for each in self.keeps]
        if not self.plans:
            raise ValueError(
                "keep is an empty list; give a size for each tier, such as [0.25, 1.0]."
            )
        if tier_of is not None and not self.listed_tiers:
            raise ValueError("tier_of needs tiers. Give keep as a list, such as [0.25, 1.0].")
        self._tier_of = _traced(tier_of or (lambda client_id: client_id % len(self.plans)))
        # By name, as tf.data orders a mapping: TFF would swap the groups' indices otherwise.
        self.widths = dict(sorted(item for plan in self.plans for item in plan.widths.items()))
        sizes = [self.kept(tier) for tier in range(len(self.plans))]
        self.slices_differ = any(size != sizes[0] for size in sizes) or (
            selection in ("random", "importance", "blocks") and sizes[0] != self.widths
        )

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
        if not self.listed_tiers:
            return work(0)
        branches = [functools.partial(work, tier) for tier in range(len(self.plans))]
        return tf.switch_case(self.tier(client_id), branches)

    def slice_type(self) -> tff.Type:
        return self._select_fn.type_signature.result

    def _deliver(self, weights: tff.Value, round_number: tff.Value, ids: tff.Value) -> tff.Value:
        return routing.deliver(self._select_fn, tff.federated_zip((weights, round_number)), ids)

    @functools.cached_property
    def _select_fn(self) -> tff.Computation:
        @local_computation((type_of(self.spec.weight_specs), np.int32), np.int32)
        def select_fn(at_the_server: Any, client_id: tf.Tensor) -> Slice:
            weights, number = at_the_server
            cut, indices = self.in_tier(
                client_id, lambda t: self.cut(t, weights, number, client_id)
            )
            return Slice(cut, indices, number)

        return select_fn

    def cut(
        self, tier: int, weights: ModelWeights, round_number: Any, client_id: Any
    ) -> tuple[ModelWeights, Any]:
        """The narrow weights and their indices, which name the same groups in every tier."""
        if self.selection == "blocks" and len(self.plans) > 1:
            raise ValueError(
                "The selection 'blocks' needs clients of one size. Give one keep, or use 'static' "
                "or 'rolling' with tiers."
            )
        plan, full = self.plans[tier], self.spec.to_keras_order(weights)
        chosen = plan.indices(self.spec.seed, round_number, client_id, self.selection, full)
        indices = collections.OrderedDict(
            (group, chosen[group] if group in chosen else tf.range(width))
            for group, width in self.widths.items()
        )
        return self.spec.from_keras_order(plan.gather(full, self._marked(chosen))), indices

    def client_model(self, tier: int, indices: Any) -> ClientModel:
        with private_api.outside_the_trace():
            return ClientModel(self.model_fn(tier))

    def kept(self, tier: int) -> dict[str, int]:
        """Also names the groups that only other tiers cut, as a slice's indices do."""
        return self.widths | self.plans[tier].kept

    def narrower(self, tier: int) -> list[Keep]:
        own = self.kept(tier)
        inside = {
            str(kept): keep
            for other, keep in enumerate(self.keeps)
            if (kept := self.kept(other)) != own and all(kept[group] <= own[group] for group in own)
        }
        return list(inside.values())

    def gather(self, weights: Weights, indices: Any) -> Weights:
        others = [None] * len(self.spec.variables.non_trainable)
        full = self.spec.to_keras_order(ModelWeights(weights, others))
        return self.spec.from_keras_order(
            self.plans[0].gather(full, self._marked(indices))
        ).trainable

    def gather_statistics(self, statistics: Weights, indices: Any) -> Weights:
        others = [None] * len(self.spec.variables.trainable)
        full = self.spec.to_keras_order(Delta(others, statistics))
        return self._as_delta(self.plans[0].gather(full, self._marked(indices))).statistics

    def as_keras(self, weights: ModelWeights, indices: Any, client_id: int) -> tf.keras.Model:
        plan = self.plans[int(self.tier(tf.constant(client_id)))]
        own = {group: indices[group] for group in plan.kept}
        return plan.export(plan.scatter(self.spec.to_keras_order(weights), own), own, self.rescale)

    def scatter(self, delta: Delta, indices: Any) -> Delta:
        narrow = self.spec.to_keras_order(delta)
        full = self._as_delta(self.plans[0].scatter(narrow, self._marked(indices)))
        return tf.nest.map_structure(
            lambda value, spec: with_shape(value, spec.shape), full, self.spec.delta_specs
        )

    def held(self, indices: Any) -> Delta:
        return self._as_delta(self.plans[0].held(indices))

    def model_fn(self, tier: int) -> ModelFn:
        """Builds the model that the tier's clients train."""
        plan, submodel_fn = self.plans[tier], self._submodel_fn

        def narrow_model_fn() -> Any:
            model = build_model(submodel_fn, 0).parts.model if submodel_fn else plan.submodel()
            return self.spec.wrap(plan.scale_inputs(model, self.rescale))

        return narrow_model_fn

    def _marked(self, indices: Any) -> Any:
        return Consecutive(indices) if self.selection in ("static", "blocks") else indices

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
