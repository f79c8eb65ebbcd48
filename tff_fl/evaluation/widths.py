"""The models of a submodel run: the server's, and one of each client width."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl import private_api
from tff_fl.data import Population
from tff_fl.evaluation.batch_norm import recompute_batch_norm
from tff_fl.local.model_spec import ModelFn, ModelWeights, vouch_for
from tff_fl.rounds.client import Client
from tff_fl.rounds.ensemble import Ensemble
from tff_fl.rounds.info import ProcessInfo, Trained, Variant, whole_model
from tff_fl.rounds.tiers import Tiers
from tff_fl.slicing.blocks import block_count

_BATCH_NORM_CLIENTS, _BATCH_NORM_BATCH = 50, 100
# Runs store a digest of the choices in these cases, so they must never change.
_ROUNDS, _SELECTING_CLIENTS, _TIERED_CLIENTS = (1, 2, 3, 10, 100, 1000), 3, 500


class Widths:
    def __init__(self, tiers: Tiers, ensemble: Ensemble | None) -> None:
        self._tiers, self._spec, self._ensemble = tiers, tiers.spec, ensemble
        self._names = list(map(_name, tiers.keeps))
        self._narrow: dict[str, tuple[int, ModelFn]] = {}
        for tier, name in enumerate(self._names):
            self._narrow.setdefault(name, (tier, tiers.model_fn(tier)))
            vouch_for(self._narrow[name][1])  # It is cut from a model that was checked.
        self._recompute = any(plan.kept != plan.widths for plan in tiers.plans) and any(
            isinstance(layer, tf.keras.layers.BatchNormalization) and layer.trainable
            for layer in private_api.all_layers(self._spec.keras_model)
        )
        self._holder = functools.lru_cache(len(self._names))(self._first_holder)

    def added_to(self, info: ProcessInfo) -> ProcessInfo:
        plans = self._tiers.plans
        lines = list(dict.fromkeys(map(str, plans)))
        if self._ensemble:
            count = block_count(plans[0].widths, plans[0].kept)
            lines.append(f"The server's model is an ensemble of {count} such blocks.")
        return dataclasses.replace(
            info,
            variants=self._variants,
            tier_names=self._names,
            choices=functools.partial(self._choices, "tier_of" in info.settings),
            summary="\n".join(lines),
        )

    def _variants(self, trained: Trained) -> list[Variant]:
        """Each narrow model is the one that its tier's first client would get in the next round."""
        model_fn, weights, train = self._spec.model_fn, trained.weights, trained.clients
        variants = [whole_model(model_fn, self._refreshed(model_fn, weights, train))]
        if self._ensemble:
            weights = self._ensemble.parted(weights)
        for name, (tier, model_fn) in self._narrow.items():
            cut, indices = self._tiers.cut(
                tier, weights, trained.rounds + 1, self._holder(tier, train)
            )
            cut = self._refreshed(model_fn, tf.nest.map_structure(lambda w: w.numpy(), cut), train)
            export = functools.partial(self._export, tier, weights, indices, cut)
            variants.append(Variant(f"_keep_{name}", model_fn, cut, export))
        return variants

    def _first_holder(self, tier: int, train: Population) -> int:
        tiers = self._tiers
        return next((id for id in train.ids if not tiers.listed_tiers or tiers.tier(id) == tier), 0)

    def _refreshed(self, model_fn: ModelFn, weights: ModelWeights, train: Population) -> Any:
        """Statistics averaged over narrow models fit no one model."""
        if not self._recompute:
            return weights
        seed = self._spec.seed
        ids = train.sample(min(len(train), _BATCH_NORM_CLIENTS), seed=seed, round=0)
        clients = [Client(id, train.dataset(id, _BATCH_NORM_BATCH, seed=seed)) for id in ids]
        return recompute_batch_norm(model_fn, weights, clients)

    def _export(
        self, tier: int, weights: ModelWeights, indices: Any, cut: ModelWeights
    ) -> tf.keras.Model:
        plan = self._tiers.plans[tier]
        own = {group: indices[group] for group in plan.kept}
        model = plan.export(self._spec.to_keras_order(weights), own, self._tiers.rescale)
        for position in self._spec.statistic_positions:
            model.non_trainable_variables[position].assign(cut.non_trainable[position])
        return model

    def _choices(self, has_tier_of: bool, weights: Sequence[Any], clients: int) -> dict[str, Any]:
        choices, selection = {}, self._tiers.selection
        if has_tier_of:
            ids = np.unique(np.linspace(0, clients - 1, _TIERED_CLIENTS, dtype=np.int32))
            choices["the tiers of tier_of"] = [_tried(self._tiers.tier, id) for id in ids]
        if callable(selection):
            choices["the units of the selection"] = [
                _tried(plan.indices, 0, number, id, selection, weights)
                for plan in self._tiers.plans
                for number in _ROUNDS
                for id in range(min(clients, _SELECTING_CLIENTS))
            ]
        return choices


def _tried(choose: Callable[..., Any], *case: Any) -> Any:
    try:
        return choose(*case)
    except tf.errors.InvalidArgumentError:  # A table that ends before this case.
        return -1


def _name(keep: Any) -> str:
    if isinstance(keep, Mapping):
        return re.sub(r"[^\w.]", "_", "_".join(f"{layer}_{size}" for layer, size in keep.items()))
    return str(keep)
