"""A client holds some units of each hidden layer: as many as its tier keeps."""

import collections
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import autograph, private_api
from tff_fl._internal.choices import keep_name
from tff_fl._internal.tensors import eagerly, with_shape
from tff_fl.client import model_checks
from tff_fl.client.messages import Slice
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import (
    ModelFn,
    ModelSpec,
    ModelWeights,
    Weights,
    build_model,
    checked_model,
)
from tff_fl.client.tiers import TierOf, Tiers
from tff_fl.selections.base import ByGroup
from tff_fl.slicing import axes
from tff_fl.slicing.indexing import Consecutive, Cut
from tff_fl.slicing.keep import Keep, kept_counts
from tff_fl.slicing.pinned import plans_for
from tff_fl.slicing.plan import SubmodelPlan, layout_of
from tff_fl.slicing.selection import Chooser, SelectionLike

TierKeeps = Keep | Sequence[Keep]
_LARGE_WEIGHT = 2**13  # Entries. For fewer, the number of ops counts and not their size.
_LONGEST_CYCLE = 2048  # In rounds. Rolling windows of coprime widths repeat only after millions.


class Units(Slicer):
    """The slicer of submodels. A slice's `indices` are the client's units, by group.

    Attributes:
      keeps: Each tier's `keep`.
      plans: Each tier's plan.
      asked_plans: The plans that `keep` asks for, from which a subclass's `plans` may differ.
    """

    chooser: Chooser
    dealing: Tiers
    adds_by_rows = True  # Whether `scatter` only follows the plan, as `sparse_rows` does.

    def __init__(
        self,
        spec: ModelSpec,
        submodel_fn: ModelFn | None,
        keep: TierKeeps | None,
        tier_of: TierOf | None = None,
        selection: SelectionLike = "random",
        by_holders: bool = True,
        rescale: str = "sqrt",
        tiers: int = 0,
    ) -> None:
        """`tiers` is their number, if they differ in something else and `keep` is one size."""
        if (submodel_fn is None) == (keep is None):
            raise ValueError(
                "Give the clients' size in one way: keep (such as 0.8 or {'dense': 410}), or a "
                "submodel_fn."
            )
        super().__init__(spec, by_holders)
        self._submodel_fn, self.rescale = submodel_fn, rescale
        self.keeps: list[Any] = list(keep) if isinstance(keep, list | tuple) else [keep]
        self.listed_tiers = len(self.keeps) if isinstance(keep, list | tuple) else 0
        if not self.keeps:
            raise ValueError(
                "keep is an empty list; give a size for each tier, such as [0.25, 1.0]."
            )
        narrow = submodel_fn and _checked_model(spec, submodel_fn)
        self.plans = self.asked_plans = plans_for(spec.keras_model, self.keeps, narrow)
        self.layout = layout_of(self.plans[0])
        if submodel_fn is not None:
            self.keeps = [self.plans[0].kept]
        if tiers and not self.listed_tiers:
            self.listed_tiers, self.keeps, self.plans = (
                tiers,
                self.keeps * tiers,
                self.plans * tiers,
            )
        if tier_of is not None and not self.listed_tiers:
            raise ValueError("tier_of needs tiers. Give keep as a list, such as [0.25, 1.0].")
        self.dealing = Tiers(len(self.plans), tier_of, spec.seed, "keep")
        self.chooser = Chooser(selection, self.layout, [p.kept for p in self.plans], spec.seed)
        self.widths = self.chooser.widths
        # TFF names placeholders after fields, so these cannot have the colon of a group's name.
        # They are sorted, as tf.data orders a mapping: TFF would swap the groups otherwise.
        self._fields = dict(sorted((group.replace(":", "-"), group) for group in self.widths))
        self.is_cut = any(self.kept(tier) != self.widths for tier in self.tiers)

    @property
    def slices_differ(self) -> bool:
        if any(self.kept(tier) != self.kept(0) for tier in self.tiers):
            return True
        return self.is_cut and "client_id" in self.chooser.reads

    @property
    def units_move(self) -> bool:
        return self.is_cut and bool(self.chooser.reads - {"client_id"})

    @property
    def mixes_statistics(self) -> bool:
        return self.units_move or self.slices_differ

    def summary(self) -> list[str]:
        """What to tell the user of the tiers' models."""
        return list(dict.fromkeys(map(str, self.plans)))

    def kept(self, tier: int) -> dict[str, int]:
        return self.widths | self.plans[tier].kept

    def name(self, tier: int) -> str:
        """What columns and files call the tier."""
        return keep_name(self.keeps[tier])

    def tier_names(self) -> Sequence[str]:
        return list(map(self.name, self.tiers))

    def recorded_plans(self) -> Sequence[SubmodelPlan]:
        return self.asked_plans

    def parameters(self, tier: int) -> list[int]:
        """How many entries the tier's model has of each weight of the server's model."""
        counts = self.layout.counts(self.plans[tier].kept)
        return list(map(math.prod, self.layout.narrow_shapes(counts)))

    def holds_all_layers(self, tier: int) -> bool:
        return True

    def fits_in(self, tier: int, other: int) -> bool:
        return all(n <= self.kept(other)[group] for group, n in self.kept(tier).items())

    def can_measure(self, tier: int, other: int) -> bool:
        """Whether a client of the `other` tier can pass its data through this tier's model."""
        return self.fits_in(tier, other)

    def inside(self, tier: int) -> list[int]:
        others = (other for other in self.tiers if self.kept(other) != self.kept(tier))
        return list({str(self.kept(t)): t for t in others if self.fits_in(t, tier)}.values())

    def narrower(self, tier: int) -> list[Keep]:
        return [self.keeps[other] for other in self.inside(tier)]

    def slice_for(
        self,
        client_id: tf.Tensor,
        weights: ModelWeights,
        number: tf.Tensor,
        left_out: Collection[int] = (),
        **known: Any,
    ) -> Slice:
        """What the server sends this client, less the weights `left_out`, which go by key.

        `known` are further fields of the context.
        """

        def of_tier(tier: int) -> tuple[ModelWeights, Any]:
            chosen = self.chosen(tier, weights, number, client_id, **known)
            narrow, indices = self.cut(tier, self.spec.without(weights, left_out, None), chosen)
            return self.spec.without(narrow, left_out, tf.zeros([0])), indices

        return Slice(*self.in_tier(client_id, of_tier), number)

    def chosen(
        self, tier: int, weights: ModelWeights, number: Any, client_id: Any, **known: Any
    ) -> ByGroup:
        """The client's units in round `number`, in each group that its tier cuts."""
        flat = self.spec.flat(weights)[: len(self.model_spec.order)]
        return self.chooser.choose(
            tier,
            round=tf.cast(number, tf.int32),
            client_id=tf.cast(client_id, tf.int32),
            weights=list(map(tf.convert_to_tensor, flat)),
            **known,
        )

    def cut(self, tier: int, weights: ModelWeights, chosen: ByGroup) -> tuple[ModelWeights, Any]:
        """The narrow weights and their indices, which name the same groups in every tier."""
        indices = collections.OrderedDict(
            (field, chosen[group] if group in chosen else tf.range(self.widths[group]))
            for field, group in self._fields.items()
        )
        return self.gather(weights, chosen), indices

    def _gather(self, flat: list[Any], indices: Any) -> list[Any]:
        return self.plans[0].gather(flat, self._marked(indices))

    def _scatter(self, flat: list[Any], indices: Any) -> list[Any]:
        return self.plans[0].scatter(flat, self._marked(indices))

    def _held(self, indices: Any) -> list[Any]:
        return self.plans[0].held(self._by_group(indices))

    def gather_one(self, at: int, weight: tf.Tensor, indices: Any) -> tf.Tensor:
        return self._cut_at(self._by_group(indices)).gather(weight, self.layout.weights[at])

    def scatter_one(self, at: int, weight: tf.Tensor, indices: Any) -> tf.Tensor:
        return self._cut_at(self._by_group(indices)).scatter(weight, self.layout.weights[at])

    @functools.cached_property
    def sparse_axes(self) -> dict[int, int]:
        """Finds the large weights of which some tier holds at most half along one axis.

        Returns that axis by the weight's place. Adding only a client's rows along it is quicker
        than scattering them.
        """
        if not self.adds_by_rows:
            return {}
        counts, found = [self.layout.counts(self.kept(tier)) for tier in self.tiers], {}
        for at, weight in enumerate(self.layout.weights):
            if math.prod(map(axes.length, weight)) >= _LARGE_WEIGHT:
                held = [
                    min(axes.narrow_size(a, c) for c in counts) / axes.length(a) for a in weight
                ]
                if narrow := [number for number, share in enumerate(held) if share <= 0.5]:
                    found[at] = narrow[0]
        return found

    def sparse_rows(self, weights: Weights, indices: Any) -> dict[int, tuple[tf.Tensor, tf.Tensor]]:
        """For the flat weights that have `sparse_axes`, returns `Cut.as_rows` along those."""
        cut = self._cut_at(self._by_group(indices))
        return {
            at: cut.as_rows(weights[at], self.layout.weights[at], number)
            for at, number in self.sparse_axes.items()
            if weights[at] is not None
        }

    def _cut_at(self, units: ByGroup) -> Cut:
        return Cut({self.layout.groups[group]: own for group, own in units.items()})

    def _by_group(self, indices: Any) -> ByGroup:
        """The units among a slice's indices, or among those that are by group already."""
        named = ((self._fields.get(name, name), units) for name, units in indices.items())
        return {group: units for group, units in named if group in self.widths}

    def _marked(self, indices: Any) -> ByGroup:
        units = self._by_group(indices)
        return Consecutive(units) if self._are_consecutive else units

    @functools.cached_property
    def _are_consecutive(self) -> bool:
        if self.chooser.reads:
            return False
        with eagerly():
            groups = (units for tier in self.tiers for units in self._units_in(tier, 1).values())
            return all((np.diff(units) == 1).all() for units in groups)

    def group_units(self, tier: int, indices: Any) -> ByGroup:
        units = self._by_group(indices)
        return {group: with_shape(units[group], [n]) for group, n in self.kept(tier).items()}

    def unit_norms(self, tier: int, weights: Weights, indices: Any) -> ByGroup:
        full = self._own_layers(tier, self.spec.flat(self.scatter(weights, indices)))
        return {
            group: tf.cast(tf.gather(self.chooser.unit_norms(group, full), units), tf.float32)
            for group, units in self.group_units(tier, indices).items()
        }

    def _own_layers(self, tier: int, flat: list[Any]) -> list[Any]:
        """From the server's flat weights, those of the Keras model as this tier trains it."""
        return flat

    def positions(self, tier: int, layer: str, indices: Any) -> tuple[tf.Tensor, int] | None:
        axis, counts = self.layout.outputs.get(layer), self.layout.counts(self.kept(tier))
        if axis is None:
            raise ValueError(
                f"The layer {layer!r} lies inside another, or is not the server's, so its units "
                f"are unknown. Name one of {', '.join(self.layout.outputs)}."
            )
        if counts.keys().isdisjoint(axes.runs(axis)):
            return None
        cut = self._cut_at(self.group_units(tier, indices))
        return with_shape(cut.positions(axis), [axes.narrow_size(axis, counts)]), axes.length(axis)

    def model_fn(self, tier: int, rescale: str | None = None) -> ModelFn:
        """Builds a model of the tier's size, by default as its clients train it."""
        plan, submodel_fn = self.plans[tier], self._submodel_fn

        def narrow_model_fn() -> Any:
            model = build_model(submodel_fn, 0).parts.model if submodel_fn else plan.submodel()
            return self.spec.wrap(plan.scale_inputs(model, rescale or self.rescale))

        return narrow_model_fn

    def trained_models(self, tier: int, narrower: int | None = None) -> list[tf.keras.Model]:
        return [self.finished(tier, self.plans[tier if narrower is None else narrower].submodel())]

    def finished(self, tier: int, model: tf.keras.Model) -> tf.keras.Model:
        """The tier's plain model, from one of its width that has all layers."""
        return model

    def finished_weights(self, tier: int, flat: list[Any]) -> ModelWeights:
        """The weights of the `finished` model, from the flat ones of the other."""
        return self.model_spec.view(flat)

    def _plan_for(self, keep: Keep) -> SubmodelPlan:
        if keep in self.keeps:
            return self.asked_plans[self.keeps.index(keep)]
        return SubmodelPlan(self.layout, kept_counts(self.layout, keep))

    def of_tier(self, tier: int, stored: ModelWeights, chosen: ByGroup) -> list[Any]:
        """The full model's flat weights, from which the tier's finished model is cut."""
        return self._own_layers(tier, self.spec.flat(stored))

    def rescale_of(self, tier: int) -> str:
        """The `rescale` of the tier's finished model."""
        return self.rescale

    def as_keras(self, weights: ModelWeights, indices: Any, client_id: int) -> tf.keras.Model:
        tier = int(self.tier(tf.constant(client_id)))
        own = {group: self._by_group(indices)[group] for group in self.plans[tier].kept}
        full = self.of_tier(tier, self.scatter(weights, indices), own)
        return self.finished(tier, self.plans[tier].export(full, own, self.rescale_of(tier)))

    def why_chances_are_unknown(self) -> str:
        if not self.widths or self._cycle:
            return ""
        if self.chooser.reads == {"client_id"}:
            return (
                "a selection of your own gives each client other units for good. Use a built-in "
                "one, such as static, or let the units change with the round."
            )
        if not self.chooser.selection.draws_evenly:
            return (
                "a selection of your own does not say. Use a built-in one, such as static, or see "
                "draws_evenly and period in tff_fl.Selection."
            )
        return ""

    def chances(self, tier: int) -> Sequence[Any]:
        if self._cycle == 1:  # In the graph, since masks can be as large as the model.
            return self.held(self._first_slices[tier][1]).trainable
        return self._rounds_held[tier] if self._cycle else self._entries_held[tier]

    @functools.cached_property
    def _cycle(self) -> int | None:
        """How many rounds show the units that a tier holds, if only the round decides them."""
        if not self.chooser.reads:
            return 1
        period = self.chooser.selection.period(dict(self.widths))
        if period and self.chooser.reads == {"round"}:
            return min(period, max(_LONGEST_CYCLE, *self.widths.values()))
        return None

    @functools.cached_property
    def _first_slices(self) -> list[tuple[list[tf.TensorSpec], Any]]:
        """By tier, the specs of a client's weights in round 1, and their indices."""
        with eagerly():
            slices = (self.cut(t, self._ones(), self._units_in(t, 1)) for t in self.tiers)
            return [
                (
                    list(map(tf.TensorSpec.from_tensor, weights.trainable)),
                    tf.nest.map_structure(np.asarray, indices),
                )
                for weights, indices in slices
            ]

    @functools.cached_property
    def _entries_held(self) -> list[list[float]]:
        """By tier and weight. Evenly drawn units and blocks reach all parts of a weight alike."""
        with eagerly():
            return [
                [float(np.sum(mask)) for mask in self.in_use(tier, *part)]
                for tier, part in enumerate(self._first_slices)
            ]

    @functools.cached_property
    def _rounds_held(self) -> list[list[np.ndarray]]:
        """By tier, in how many rounds of a cycle it holds each entry.

        Rolling windows move in step, so a narrow tier holds only bands of a kernel.
        """

        def counts(tier: int) -> Weights:
            def held(number: tf.Tensor) -> Weights:
                _, indices = self.cut(tier, self._ones(), self._units_in(tier, number))
                return [tf.cast(mask, tf.int32) for mask in self.held(indices).trainable]

            def added(sums: Weights, number: tf.Tensor) -> Weights:
                pairs = zip(sums, held(number), strict=True)
                return [tf.ensure_shape(total + mask, total.shape) for total, mask in pairs]

            return tf.foldl(added, tf.range(1, self._cycle) + 1, held(tf.constant(1)))

        with eagerly():
            traces = (autograph.traced(functools.partial(counts, tier)) for tier in self.tiers)
            return [list(map(np.asarray, trace())) for trace in traces]

    def _units_in(self, tier: int, number: Any) -> ByGroup:
        """The tier's units in a round of the cycle. Without one, any of the right number serve."""
        if self._cycle:
            return self.chosen(tier, self.spec.variables, number, 0)
        return {group: tf.range(count) for group, count in self.plans[tier].kept.items()}

    def _ones(self) -> ModelWeights:
        specs = self.spec.weight_specs
        return tf.nest.map_structure(lambda spec: tf.ones(spec.shape, spec.dtype), specs)


def _checked_model(spec: ModelSpec, submodel_fn: ModelFn) -> tf.keras.Model:
    parts = checked_model(submodel_fn, spec.seed, "submodel_fn").parts
    model_checks.require_fresh(parts.model, spec.keras_model, "submodel_fn")

    if len(parts.model.outputs or ()) < len(spec.keras_model.outputs or ()):
        raise ValueError(
            "submodel_fn has fewer outputs than model_fn, and can only be narrower. For clients "
            "that hold fewer layers, pass the model through tff_fl.models.add_exits, and give the "
            "builder exits."
        )

    def objective(of: private_api.KerasParts) -> Any:
        losses = [(type(loss).__name__, loss.get_config()) for loss in of.losses]
        return losses, list(of.loss_weights)

    if objective(parts) != objective(spec.parts):
        raise ValueError(
            f"submodel_fn's loss is {objective(parts)} and model_fn's is {objective(spec.parts)}. "
            "Give both the same loss."
        )
    return parts.model
