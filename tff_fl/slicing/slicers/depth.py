"""A client holds only the layers that its exits need, as in DepthFL (Kim et al. 2023)."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_fl._internal.checks import is_integer
from tff_fl.client.keras_model import KerasModel
from tff_fl.client.messages import Slice
from tff_fl.client.rule import Rule
from tff_fl.client.rule_client import RuleClient
from tff_fl.client.spec import ModelFn, ModelSpec, ModelWeights, build_model
from tff_fl.slicing import axes
from tff_fl.slicing.exits import exit_names, up_to_exit
from tff_fl.slicing.inner import Inner
from tff_fl.slicing.plan import SubmodelPlan
from tff_fl.slicing.slicers.by_tier import Share, WeightsByTier
from tff_fl.slicing.slicers.units import TierKeeps

Exits = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class ExitLosses(Rule):
    """Trains on the sum of the exits' losses, in place of the loss of their mean."""

    def loss(self, client: RuleClient, outputs: Any, loss: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.add_n([client.loss(each) for each in client.exits]), loss.dtype)


class Depth(WeightsByTier):
    """Submodels that end at an exit."""

    def __init__(
        self, spec: ModelSpec, keep: TierKeeps | None, exits: Exits, **of_units: Any
    ) -> None:
        self._names = exit_names(spec.keras_model)
        is_listed, has_keep = isinstance(exits, list | tuple), keep is not None
        counts: list[Any] = list(exits) if isinstance(exits, list | tuple) else [exits]
        if not counts or not all(is_integer(n) and 0 < n <= len(self._names) for n in counts):
            raise ValueError(
                f"exits is {exits!r}; give how many of the model's {len(self._names)} exits a "
                "client holds, or a list with a number for each tier."
            )
        if is_listed and isinstance(keep, list | tuple) and len(keep) != len(counts):
            raise ValueError(
                f"exits has {len(counts)} tiers, and keep has {len(keep)}. Give one keep, or one "
                "for each tier."
            )
        tiers = len(counts) if is_listed else 0
        super().__init__(spec, None, 1.0 if keep is None else keep, tiers=tiers, **of_units)
        self._counts = [int(counts[tier if is_listed else 0]) for tier in self.tiers]
        self._has_keep = has_keep
        self._models = {n: up_to_exit(spec.keras_model, n) for n in sorted(set(self._counts))}
        place_of = {id(weight): at for at, weight in enumerate(spec.order)}
        self._places = [[place_of[id(w)] for w in self._models[n].weights] for n in self._counts]
        held, by_holders = list(map(set, self._places)), collections.defaultdict(list)
        for at in place_of.values():
            by_holders[tuple(at in own for own in held)].append(at)
        self.shares = [Share({at: at for at in own}, tiers) for tiers, own in by_holders.items()]

    @property
    def slices_differ(self) -> bool:
        return len(self._models) > 1 or super().slices_differ

    @property
    def mixes_statistics(self) -> bool:
        return self.units_move or super().slices_differ

    def exits(self, tier: int) -> list[str]:
        return self._names[: self._counts[tier]]

    def holds_all_layers(self, tier: int) -> bool:
        return self._counts[tier] == len(self._names)

    def name(self, tier: int) -> str:
        return f"{super().name(tier)}_" * self._has_keep + f"exits_{self._counts[tier]}"

    def recorded_plans(self) -> Sequence[SubmodelPlan]:
        return super().recorded_plans() if self._has_keep else ()

    def summary(self) -> list[str]:
        lines = super().summary() if self._has_keep else []
        for count, model in self._models.items():
            lines.append(
                f"Up to {self._names[count - 1]}, the model has {model.count_params():,} of "
                f"{self.spec.keras_model.count_params():,} parameters."
            )
        return lines

    def can_measure(self, tier: int, other: int) -> bool:
        return self.fits_in(tier, other) and self._counts[tier] <= self._counts[other]

    def places(self, tier: int) -> list[int]:
        return self._places[tier]

    def parameters(self, tier: int) -> list[int]:
        held = set(self.places(tier))
        return [count * (at in held) for at, count in enumerate(super().parameters(tier))]

    def traffic(self, tier: int, received: Slice, upload: Any) -> tuple[Any, Any]:
        """The indices of a group beyond the client's exits need not travel."""
        held = (axis for at in self.places(tier) for axis in self.layout.weights[at])
        runs = {run for axis in held for run in axes.runs(axis)}
        beyond = {name for name, of in self._fields.items() if self.layout.groups[of] not in runs}
        indices = [own for name, own in received.indices.items() if name not in beyond]
        return received._replace(indices=indices), upload and upload._replace(indices=indices)

    def fitted(self, model_fn: ModelFn, tier: int, indices: Any) -> ModelFn:
        def shallow_model_fn() -> KerasModel:
            whole = build_model(model_fn, 0).parts.model
            model = self.spec.wrap(self.finished(tier, whole))
            model.list_weights_as(whole)
            return model

        return shallow_model_fn

    def finished(self, tier: int, model: tf.keras.Model) -> tf.keras.Model:
        return up_to_exit(model, self._counts[tier])

    def finished_weights(self, tier: int, flat: list[Any]) -> ModelWeights:
        model = self._models[self._counts[tier]]
        value_of = dict(zip(map(id, self.spec.order), flat, strict=True))
        own = model.trainable_variables, model.non_trainable_variables
        return ModelWeights(*([value_of[id(weight)] for weight in part] for part in own))

    def _cut_inside(
        self, tier: int, kept: dict[str, int], flat: list[Any], inner: Inner
    ) -> list[Any]:
        held = set(self.places(tier))
        narrow = inner.gather([x if at in held else None for at, x in enumerate(flat)])
        return [own if at in held else flat[at] for at, own in enumerate(narrow)]
