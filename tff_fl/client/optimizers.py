"""Applies TFF's optimizers to a model's weights, whatever their float type."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import private_api
from tff_fl._internal.autograph import converted
from tff_fl._internal.tensors import bytes_of, eagerly

Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
Schedule: TypeAlias = Callable[[tf.Tensor], tf.Tensor | float]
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
    """Any optimizer but SGD may branch on tensors in Python, and so needs AutoGraph."""
    step = optimizer.next if private_api.is_sgd(optimizer) else tf.function(optimizer.next)
    return step(state, list(weights), list(gradients))


class Rates:
    """An optimizer's learning rate, times `decay ** (round - 1)` and the schedule's factor."""

    def __init__(
        self, optimizer: Optimizer, side: str, decay: float = 1.0, schedule: Schedule | None = None
    ) -> None:
        if not 0 < decay <= 1:
            raise ValueError(
                f"client_learning_rate_decay is {decay}; give the factor per round, above 0 and at "
                "most 1 (1 means no decay)."
            )
        if schedule is not None and (isinstance(schedule, type) or not callable(schedule)):
            raise TypeError(
                f"{side}_schedule is {schedule!r}; pass a function from the round to a factor, "
                "such as tff_fl.schedules.Cosine(100)."
            )
        self._optimizer, self._side, self._decay, self._schedule = optimizer, side, decay, schedule
        self._varies = decay != 1 or schedule is not None
        if self._varies:
            self._first_rate()

    def rate(self, round_number: tf.Tensor | int) -> tf.Tensor:
        number = tf.convert_to_tensor(round_number, tf.int32)
        factor = tf.exp(tf.cast(number - 1, tf.float64) * math.log(self._decay))
        if self._schedule is not None:
            factor *= tf.reshape(tf.cast(converted(self._schedule)(number), tf.float64), [])
        return factor * self._first_rate()

    def in_round(self, state: Any, round_number: tf.Tensor | int) -> Any:
        """The optimizer's `state`, with that round's rate."""
        if not self._varies:
            return state
        hparams = self._optimizer.get_hparams(state)
        hparams[_RATE] = tf.cast(self.rate(round_number), hparams[_RATE].dtype)
        return self._optimizer.set_hparams(state, hparams)

    def _first_rate(self) -> float:
        with tf.init_scope():
            hparams = self._optimizer.get_hparams(self._optimizer.initialize([]))
            if _RATE in hparams:
                return float(hparams[_RATE])
        raise ValueError(
            f"A rate by round needs a {self._side}_optimizer with a fixed learning rate. Remove "
            f"the optimizer's own schedule, and pass {self._side}_schedule."
        )


class ClientOptimizer:
    """Steps a client's variables, at the round's rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        decay: float = 1.0,
        schedule: Schedule | None = None,
        restarts: bool = True,
    ) -> None:
        """`restarts` says whether its state begins anew in every round."""
        require_optimizer(optimizer, "client_optimizer")
        self._optimizer, self.rates = optimizer, Rates(optimizer, "client", decay, schedule)
        self.decay = float(decay)
        if restarts and private_api.has_own_schedule(optimizer):
            warnings.warn(
                "client_optimizer's schedule counts a client's steps, and starts again in every "
                "round. For a rate by round, give a plain optimizer and client_schedule.",
                stacklevel=3,
            )

    @property
    def momentum(self) -> float | None:
        """None unless it is SGD at one rate for all steps."""
        if not private_api.is_sgd(self._optimizer):
            return None
        with tf.init_scope():
            hparams = self._optimizer.get_hparams(self._optimizer.initialize([]))
            return float(hparams.get("momentum", 0))

    def rests_without_gradient(self, variables: Sequence[tf.Variable]) -> bool:
        """Whether a variable stays as it is if all its gradients are zero."""
        return private_api.is_sgd(self._optimizer) and not any(v.constraint for v in variables)

    def slot_bytes(self, weights: Sequence[Any]) -> int:
        """The size of its state for these weights, less its single numbers."""
        with eagerly():
            slots = tf.nest.flatten(self._optimizer.initialize([tf.TensorSpec([2, 3], tf.float32)]))
        copies = sum(getattr(slot, "shape", None) == (2, 3) for slot in slots)
        return copies * bytes_of(weights)

    def at_first_rate(self) -> "ClientOptimizer":
        """Without the decay and the schedule."""
        return ClientOptimizer(self._optimizer, restarts=False)

    def start(self, weights: Sequence[Any], round_number: tf.Tensor | int = 1) -> Any:
        """A fresh state, at the round's learning rate."""
        return self.rates.in_round(initial_state(self._optimizer, weights), round_number)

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
