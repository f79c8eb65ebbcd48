"""The narrower model that lies inside a client's own."""

from typing import Any

import tensorflow as tf

from tff_fl import private_api
from tff_fl.local.client_model import ClientModel
from tff_fl.local.model_spec import ModelWeights
from tff_fl.rounds.holding import Holding
from tff_fl.rounds.rule import Weights
from tff_fl.slicing import plan_submodel
from tff_fl.slicing.keep import Keep


def narrower_model(
    holding: Holding, tier: int, own: ClientModel, indices: Any, weights: Weights, keep: Keep
) -> tuple[ClientModel, Weights]:
    """A model of that size, and its share of `weights`: the first of the client's units."""
    spec, held = holding.spec, holding.kept(tier)
    with private_api.outside_the_trace():
        plan = plan_submodel(spec.keras_model, keep)
        model = ClientModel(
            lambda: spec.wrap(plan.scale_inputs(plan.submodel(), holding.rescale)),
            own.side_generator,
        )
    wanted = holding.widths | plan.kept
    if wider := [group for group, count in held.items() if wanted[group] > count]:
        raise ValueError(
            f"predict(keep={keep}) needs more units of {wider[0]!r} than the {held[wider[0]]} that "
            "the client holds. Take the sizes from client.narrower."
        )
    units = {
        group: tf.ensure_shape(indices[group][:count], [count])
        if group in held
        else tf.range(count)
        for group, count in plan.kept.items()
    }
    values = spec.to_keras_order(ModelWeights(weights, own.weights().non_trainable))
    if held:
        values = plan.scatter(values, indices)
    narrow = spec.from_keras_order(plan.gather(values, units))
    model.load_untrained(narrow.non_trainable)
    return model, narrow.trainable
