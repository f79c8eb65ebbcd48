"""Applies TFF's optimizers to a model's weights, whatever their float type."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import private_api
from tff_fl.autograph import converted

Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
_RATE = "learning_rate"


def require_optimizer(optimizer: object, name: str) -> None:
    if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
        kind = "function" if callable(optimizer) else type(optimizer).__name__
        raise TypeError(
            f"{name} is a {kind}; Keras optimizers and functions that make one do not work here. "
            "Pass a TFF optimizer, such as tff.learning.optimizers.build_sgdm(0.1)."
        )
    if private_api.optimizer_epsilon(optimizer) == 0:
        raise ValueError(
            f"{name} has an epsilon of 0, so a weight whose gradient is zero would turn into NaN. "
            "Give a small positive one, such as 1e-7."
        )


def initial_state(optimizer: Optimizer, weights: Sequence[Any]) -> Any:
    """The optimizer's state as tensors, for weights or their specs."""
    specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in weights]
    dtype = specs[0].dtype if specs else tf.float32
    if dtype != tf.float32:
        # TFF's momentum needs its constants in the weights' type, and its Yogi in float32.
        probe = tf.function(lambda w: optimizer.next(_state_in(dtype, optimizer, w), w, w))
        try:
            probe.get_concrete_function([tf.TensorSpec([1], dtype)])
        except TypeError:
            dtype = tf.float32
    return _state_in(dtype, optimizer, specs)


def _state_in(dtype: tf.DType, optimizer: Optimizer, weights: Sequence[Any]) -> Any:
    state = optimizer.initialize([tf.TensorSpec(weight.shape, weight.dtype) for weight in weights])
    # A rate may be written as `1`, and Adafactor's count of steps turns float in its first step.
    for name in (_RATE, "steps") if private_api.is_adafactor(optimizer) else (_RATE,):
        if isinstance(state, dict) and isinstance(state.get(name), int):
            state[name] = float(state[name])
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf, dtype if isinstance(leaf, float) else None), state
    )


def take_step(
    optimizer: Optimizer, state: Any, weights: Sequence[Any], gradients: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """`optimizer.next`, which may branch on tensors in Python and so needs AutoGraph."""
    return tf.function(optimizer.next)(state, list(weights), list(gradients))


class ClientOptimizer:
    """Steps a client's variables, at the optimizer's rate times `decay ** (round - 1)`."""

    def __init__(self, optimizer: Optimizer, decay: float = 1.0) -> None:
        require_optimizer(optimizer, "client_optimizer")
        if not 0 < decay <= 1:
            raise ValueError(
                f"client_learning_rate_decay is {decay}; give the factor per round, above 0 and at "
                "most 1 (1 means no decay)."
            )
        if decay != 1 and _RATE not in optimizer.get_hparams(optimizer.initialize([])):
            raise ValueError(
                "client_learning_rate_decay needs a client_optimizer with a fixed learning rate. "
                "Remove the decay or the optimizer's schedule."
            )
        self._optimizer = optimizer
        self._decay = decay

    def start(self, weights: Sequence[Any], round_number: tf.Tensor | int = 1) -> Any:
        """A fresh state, at the round's learning rate."""
        return self.at_round(initial_state(self._optimizer, weights), round_number)

    def at_round(self, state: Any, round_number: tf.Tensor | int) -> Any:
        """`state` with the round's learning rate."""
        if self._decay == 1:
            return state
        hparams = self._optimizer.get_hparams(state)
        first_rate = self._optimizer.get_hparams(self._optimizer.initialize([]))[_RATE]
        factor = tf.exp(tf.cast(round_number - 1, tf.float64) * math.log(self._decay))
        hparams[_RATE] = tf.cast(factor * float(first_rate), hparams[_RATE].dtype)
        return self._optimizer.set_hparams(state, hparams)

    def step(self, state: Any, variables: Sequence[tf.Variable], gradients: Sequence[Any]) -> Any:
        """Updates `variables`, within their constraints, and returns the next state."""
        state = self._free_step(state, variables, gradients)
        for variable in variables:
            if variable.constraint is not None:
                variable.assign(converted(variable.constraint)(variable), read_value=False)
        return state

    def _free_step(
        self, state: Any, variables: Sequence[tf.Variable], gradients: Sequence[Any]
    ) -> Any:
        if not private_api.is_plain_sgd(self._optimizer):
            values = [variable.read_value() for variable in variables]
            state, values = take_step(self._optimizer, state, values, gradients)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value, read_value=False)
            return state
        # In place: a copy of every weight per step costs as much as a small model's gradient.
        # TensorFlow copies a weight that some gradient has yet to read, so all those come first.
        # Without `identity`, the wait would be for a function call, which inlining removes.
        with tf.control_dependencies([tf.identity(gradient) for gradient in gradients]):
            for variable, gradient in zip(variables, gradients, strict=True):
                rate = tf.cast(state[_RATE], variable.dtype)
                if isinstance(gradient, tf.IndexedSlices):
                    variable.scatter_sub(tf.IndexedSlices(rate * gradient.values, gradient.indices))
                else:
                    tf.raw_ops.ResourceApplyGradientDescent(
                        var=variable.handle, alpha=rate, delta=gradient
                    )
        return state
