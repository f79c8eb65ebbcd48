"""The models that a run evaluates and saves: the server's, and one of each client width."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl import private_api
from tff_fl.algorithms.batch_norm import recompute_batch_norm
from tff_fl.algorithms.client import Client
from tff_fl.algorithms.ensemble import Ensemble
from tff_fl.algorithms.origin import Origin
from tff_fl.algorithms.tiers import Tiers
from tff_fl.data import Population
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.slicing.blocks import block_count

_BATCH_NORM_CLIENTS = 50
_BATCH_NORM_BATCH = 100


class Variant(NamedTuple):
    suffix: str  # Of its columns and its file: "" or "_keep_0.5".
    model_fn: ModelFn
    weights: ModelWeights
    as_keras: Callable[[], tf.keras.Model]


class Widths:
    def __init__(self, spec: ModelSpec, origin: Origin | None, train: Population) -> None:
        self._spec = spec
        self._train = train
        self._narrow: dict[str, tuple[int, int, ModelFn]] = {}
        self._recompute = False
        self._ensemble: Ensemble | None = None
        self.tiers: Tiers | None = None
        self.tier_names: list[str] = []
        self.description = ""
        if origin is None or origin.builder != "build_submodel_fed_avg":
            return
        given = self._given = origin.arguments
        tiers = self._tiers = Tiers(spec, given["submodel_fn"], given["keep"], given["tier_of"])
        self.tiers = tiers
        keeps: Any = given["keep"] if tiers.listed else [given["keep"] or tiers.plans[0].kept]
        self.description = "\n".join(dict.fromkeys(map(str, tiers.plans)))
        if given["selection"] == "blocks":
            self._ensemble = Ensemble(tiers, given["rescale"])
            count = block_count(tiers.plans[0].widths, tiers.plans[0].kept)
            self.description += f"\nThe server's model is an ensemble of {count} such blocks."
        self.tier_names = [_name(keep) for keep in keeps]
        for tier, name in enumerate(self.tier_names):
            holder = next((id for id in train.ids if not tiers.listed or tiers.tier(id) == tier), 0)
            self._narrow.setdefault(name, (tier, holder, tiers.model_fn(tier, given["rescale"])))
        self._recompute = any(plan.kept != plan.widths for plan in tiers.plans) and any(
            isinstance(layer, tf.keras.layers.BatchNormalization) and layer.trainable
            for layer in private_api.all_layers(spec.keras_model)
        )

    def variants(self, weights: ModelWeights, done: int) -> list[Variant]:
        """Each narrow model is the one that its tier's first client would get in the next round."""
        full = self._refreshed(self._spec.model_fn, weights)
        variants = [Variant("", self._spec.model_fn, full, functools.partial(self._full, full))]
        if self._ensemble:
            weights = self._ensemble.parted(weights)
        for name, (tier, holder, model_fn) in self._narrow.items():
            cut, indices = self._tiers.select(
                tier, weights, done + 1, holder, self._given["selection"]
            )
            cut = self._refreshed(model_fn, tf.nest.map_structure(lambda w: w.numpy(), cut))
            export = functools.partial(self._export, tier, weights, indices, cut)
            variants.append(Variant(f"_keep_{name}", model_fn, cut, export))
        return variants

    def _refreshed(self, model_fn: ModelFn, weights: ModelWeights) -> ModelWeights:
        """Statistics averaged over narrow models fit no one model."""
        if not self._recompute:
            return weights
        train, seed = self._train, self._spec.seed
        ids = train.sample(min(len(train), _BATCH_NORM_CLIENTS), seed=seed, round=0)
        clients = [Client(id, train.dataset(id, _BATCH_NORM_BATCH, seed=seed)) for id in ids]
        return recompute_batch_norm(model_fn, weights, clients)

    def _full(self, weights: ModelWeights) -> tf.keras.Model:
        self._spec.keras_model.set_weights(self._spec.to_keras_order(weights))
        return self._spec.keras_model

    def _export(
        self, tier: int, weights: ModelWeights, indices: Any, cut: ModelWeights
    ) -> tf.keras.Model:
        plan = self._tiers.plans[tier]
        own = {group: indices[group] for group in plan.kept}
        model = plan.export(self._spec.to_keras_order(weights), own, self._given["rescale"])
        for position in self._spec.statistic_positions:
            model.non_trainable_variables[position].assign(cut.non_trainable[position])
        return model


def _name(keep: Any) -> str:
    if isinstance(keep, Mapping):
        return re.sub(r"[^\w.]", "_", "_".join(f"{layer}_{size}" for layer, size in keep.items()))
    return str(keep)
