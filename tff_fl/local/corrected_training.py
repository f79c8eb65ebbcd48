"""A SCAFFOLD client's training, in which every gradient is corrected for the client's drift."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl.local.client_model import ClientModel
from tff_fl.local.gradients import add_gradients, divided
from tff_fl.local.model_spec import ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer
from tff_fl.local.update import Report, Update, checked_update, report_of, require_weighting


class Download(NamedTuple):
    weights: ModelWeights
    variate: list[Any]  # The server's.
    round: Any


class CorrectedResult(NamedTuple):
    update: Update
    variate_change: list[Any]
    variate: list[Any]  # Stays with the client.
    report: Report


@dataclasses.dataclass(frozen=True)
class CorrectedTraining:
    """Steps with g - c_i + c. The new c_i is the mean of the g."""

    spec: ModelSpec
    optimizer: ClientOptimizer
    client_weighting: str

    def __post_init__(self) -> None:
        require_weighting(self.client_weighting)

    def run(
        self, model: ClientModel, received: Download, client: Any, variate: list[tf.Tensor]
    ) -> CorrectedResult:
        model.load(received.weights, self.spec.seed, received.round, client.id)
        variables, variate = model.variables.trainable, list(variate)
        correction = _minus(list(received.variate), variate)

        def step(carry: Any, gradients: list[Any], _: tf.Tensor) -> Any:
            state, sums = carry
            state = self.optimizer.step(state, variables, add_gradients(correction, gradients))
            return state, add_gradients(sums, gradients)

        start = self.optimizer.start(variables, received.round), list(map(tf.zeros_like, variate))
        (_, sums), work = model.train(client.data, step, start)
        # The paper's (x - y) / (steps * rate) gives this for plain SGD only, not with momentum.
        mean_gradient = divided(sums, work.steps)
        delta = _minus(*map(self.spec.changeable, (model.weights(), received.weights)))
        both, metrics = checked_update(
            (delta, _minus(mean_gradient, variate)), model.metrics(), work, self.client_weighting
        )
        delta, change = both.delta
        return CorrectedResult(
            both._replace(delta=delta),
            change,
            tf.cond(both.weight > 0, lambda: mean_gradient, lambda: variate),
            report_of(metrics, client, both._replace(delta=delta), received=received, sent=both),
        )


def _minus(left: Any, right: Any) -> Any:
    return tf.nest.map_structure(tf.subtract, left, right)
