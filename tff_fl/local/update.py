"""From a client's training to the update and the report that it sends."""

import collections
import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl.local.client_model import ClientModel, Work
from tff_fl.local.model_spec import Delta, ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer


class Update(NamedTuple):
    """What a client uploads. A dropped client sends zeros, with weight 0."""

    delta: Delta
    weight: tf.Tensor
    indices: Any  # {group: units held}; empty for a whole model.


class UpdateSize(NamedTuple):
    norm: tf.Tensor  # Over the trainable weights.
    client: tf.Tensor


class Report(NamedTuple):
    """A client's measurements. All but `size` add up over a cohort."""

    metrics: Any
    bytes_down: tf.Tensor
    bytes_up: tf.Tensor
    clients_dropped: tf.Tensor
    size: UpdateSize


@dataclasses.dataclass(frozen=True)
class LocalTraining:
    """Minimises the client's loss + proximal_strength / 2 * |w - w_received|^2."""

    spec: ModelSpec
    optimizer: ClientOptimizer
    client_weighting: str = "examples"
    proximal_strength: float = 0.0

    def __post_init__(self) -> None:
        require_weighting(self.client_weighting)
        if not 0 <= self.proximal_strength < float("inf"):
            raise ValueError(f"proximal_strength is {self.proximal_strength}; give 0 or more.")

    def run(
        self, model: ClientModel, weights: ModelWeights, round_number: tf.Tensor, client: Any
    ) -> tuple[Update, Any]:
        """Trains from `weights`, and returns the update and the metrics' sums."""
        model.load(weights, self.spec.seed, round_number, client.id)
        start = model.weights()
        variables = model.variables.trainable

        def step(state: Any, gradients: list[Any], _: tf.Tensor) -> Any:
            if self.proximal_strength:
                gradients = [
                    tf.convert_to_tensor(gradient) + self.proximal_strength * (variable - anchor)
                    for gradient, variable, anchor in zip(
                        gradients, variables, start.trainable, strict=True
                    )
                ]
            return self.optimizer.step(state, variables, gradients)

        _, work = model.train(client.data, step, self.optimizer.start(variables, round_number))
        delta = tf.nest.map_structure(
            tf.subtract, self.spec.changeable(model.weights()), self.spec.changeable(start)
        )
        return checked_update(delta, model.metrics(), work, self.client_weighting)


def require_weighting(client_weighting: object) -> None:
    if client_weighting not in ("examples", "uniform"):
        raise ValueError(f"client_weighting is {client_weighting!r}; use 'examples' or 'uniform'.")


def checked_update(
    delta: Any, metrics: Any, work: Work, client_weighting: str
) -> tuple[Update, Any]:
    """Weighs a client's result, or zeroes it if the client was empty or turned non-finite."""
    weight = tf.cast(work.examples if client_weighting == "examples" else 1, tf.float32)
    usable = tf.logical_and(work.examples > 0, all_finite([delta, metrics["loss"]]))
    delta, weight, metrics = zeros_unless(usable, (delta, weight, metrics))
    return Update(delta, weight, collections.OrderedDict()), metrics


def all_finite(values: Any) -> tf.Tensor:
    """Also false for values so large that the server would overflow in squaring them."""
    squares = [tf.nn.l2_loss(tf.cast(value, tf.float32)) for value in tf.nest.flatten(values)]
    return tf.math.is_finite(tf.add_n(squares))


def zeros_unless(condition: tf.Tensor, values: Any) -> Any:
    return tf.cond(condition, lambda: values, lambda: tf.nest.map_structure(tf.zeros_like, values))


def report_of(metrics: Any, client: Any, update: Update, *, received: Any, sent: Any) -> Report:
    dropped = tf.cast(tf.equal(update.weight, 0), tf.int64)
    size = size_of(update.delta.trainable, client)
    return Report(metrics, size_in_bytes(received), size_in_bytes(sent), dropped, size)


def size_of(changes: list[tf.Tensor], client: Any) -> UpdateSize:
    halves = [tf.nn.l2_loss(tf.cast(change, tf.float32)) for change in changes]
    return UpdateSize(tf.sqrt(tf.add_n([tf.zeros([]), *halves])) * 2**0.5, client.id)


def size_in_bytes(tensors: Any) -> tf.Tensor:
    return tf.add_n([tf.size(t, tf.int64) * t.dtype.size for t in tf.nest.flatten(tensors)])
