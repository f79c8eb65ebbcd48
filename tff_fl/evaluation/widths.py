"""The models of a submodel run: the server's, and one of each client width."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.client.moments import NORMS
from tff_fl.client.rule_chain import RuleChain
from tff_fl.client.spec import ModelFn, ModelWeights, build_model, statistic_positions, vouch_for
from tff_fl.data import Population
from tff_fl.data.clients.population import only
from tff_fl.evaluation.batch_norm import refreshed
from tff_fl.rounds.info import Trained, TrainedPart, Variant, whole_model
from tff_fl.rounds.server import ExtendedState
from tff_fl.slicing.slicers.units import Units


class Widths:
    """What a run needs to know of a builder's submodels."""

    def __init__(self, tiers: Units, rules: RuleChain) -> None:
        self._tiers, self._spec, self._rules = tiers, tiers.model_spec, rules
        self._names = tiers.tier_names()
        self._narrow: dict[str, tuple[int, ModelFn]] = {}
        for tier, name in enumerate(self._names):
            self._narrow.setdefault(name, (tier, self._finished_fn(tier)))
            vouch_for(self._narrow[name][1])  # It is cut from a model that was checked.
        self._recompute = (tiers.is_cut or rules.has("evaluated_weights")) and any(
            isinstance(layer, NORMS) and layer.trainable
            for layer in private_api.all_layers(self._spec.keras_model)
        )
        self._holder = functools.lru_cache(len(self._names))(self._first_holder)

    def _finished_fn(self, tier: int) -> ModelFn:
        tiers = self._tiers
        model_fn = tiers.model_fn(tier, tiers.rescale_of(tier))
        if tiers.holds_all_layers(tier):
            return model_fn
        return lambda: self._spec.wrap(tiers.finished(tier, build_model(model_fn, 0).parts.model))

    def facts(self, inner_tier: Callable[[int], int]) -> dict[str, Any]:
        """The fields of a `ProcessInfo` for the models. `inner_tier` is the round's slicer's."""
        tiers = self._tiers
        return {
            "variants": self._variants,
            "trained_part": lambda training: self._trained_part(set(map(inner_tier, training))),
            "summary": lambda: "\n".join(tiers.summary()),  # Counting operations takes time.
        }

    def _trained_part(self, training: Collection[int]) -> TrainedPart | None:
        """Units that no tier holds, or that no window has reached, keep their initial weights."""
        tiers = self._tiers

        widest = max(training, key=lambda tier: sum(tiers.parameters(tier)))
        plan, suffix = tiers.plans[widest], f"_keep_{self._names[widest]}"
        if not tiers.holds_all_layers(widest):
            return TrainedPart(suffix)
        if plan.kept == plan.widths:
            return None
        if not tiers.chooser.reads:
            return TrainedPart(suffix)
        rounds = tiers.chooser.selection.rounds_to_reach_all(plan.widths, plan.kept)
        return TrainedPart(suffix, rounds - 1) if rounds > 1 else None

    def _variants(self, trained: Trained) -> list[Variant]:
        """Each narrow model is the one that its tier's first client would get in the next round."""
        tiers, model_fn, train = self._tiers, self._spec.model_fn, trained.clients
        widest = max(
            range(len(tiers.plans)),
            key=lambda t: (len(tiers.exits(t)), sum(tiers.kept(t).values())),
        )
        variants = [
            whole_model(model_fn, self._refreshed(model_fn, trained.weights, widest, train))
        ]
        stored = tiers.from_model(trained.weights)
        if tiers.by_tier:  # The server's model has only the widest tier's copies.
            state = tf.nest.map_structure(tf.convert_to_tensor, trained.state)
            copies = self._rules.evaluated_weights(state).trainable[
                len(trained.weights.trainable) :
            ]
            stored = stored._replace(trainable=[*trained.weights.trainable, *copies])
        fields = tiers.chooser.fields_read()
        known = tiers.chooser.context_from(
            {n: getattr(_builders(trained.state), n) for n in fields}
        )
        for name, (tier, model_fn) in self._narrow.items():
            holder = self._holder(tier, train)
            chosen = tiers.chosen(tier, stored, trained.rounds + 1, holder, **known)
            weights = tiers.of_tier(tier, stored, chosen)
            cut = tiers.finished_weights(
                tier, list(map(np.asarray, tiers.plans[tier].gather(weights, chosen)))
            )
            cut = self._refreshed(model_fn, cut, tier, train)
            export = functools.partial(self._export, tier, weights, chosen, cut)
            variants.append(Variant(f"_keep_{name}", model_fn, cut, export))
        return variants

    def _first_holder(self, tier: int, train: Population) -> int:
        tiers = self._tiers
        return next((id for id in train.ids if not tiers.listed_tiers or tiers.tier(id) == tier), 0)

    def _refreshed(
        self, model_fn: ModelFn, weights: ModelWeights, tier: int, train: Population
    ) -> ModelWeights:
        """Measures BatchNorm's statistics anew, since their mean over narrow models fits none."""
        if not self._recompute:
            return weights
        # Dealt tiers stand for real devices, which may be too small for the model.
        if dealt := self._tiers.dealing.dealt:
            can_hold = np.array([self._tiers.can_measure(tier, t) for t in range(dealt.count)])
            train = only(train, can_hold[dealt.by_id]) or train
        return refreshed(model_fn, weights, train, self._spec.seed)

    def _export(
        self, tier: int, weights: list[Any], chosen: Any, cut: ModelWeights
    ) -> tf.keras.Model:
        model = self._tiers.plans[tier].export(weights, chosen, self._tiers.rescale_of(tier))
        model = self._tiers.finished(tier, model)
        for position in statistic_positions(model):
            model.non_trainable_variables[position].assign(cut.non_trainable[position])
        return model


def _builders(state: Any) -> ExtendedState:
    """The state of the builder's process, which that of a wrapper may hold among other things."""
    waiting = [state]
    while waiting:
        if isinstance(part := waiting.pop(0), ExtendedState):
            return part
        if isinstance(part, Mapping | list | tuple):
            waiting += part.values() if isinstance(part, Mapping) else part
    raise ValueError(
        "The selection's state decides the tiers' models, and this process's state does not hold "
        "it. Keep the whole state of the builder's process in yours, in a tuple or a dict."
    )
