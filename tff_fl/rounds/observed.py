"""What a sampler may learn from a builder's round: its clients' losses, and polls before it.

Each is traced when a sampler first asks, so that an ordinary round pays nothing for them.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import private_api
from tff_fl.client import costs, upload
from tff_fl.client.messages import Client
from tff_fl.client.objective import Batch, Objective
from tff_fl.client.spec import Weights
from tff_fl.client.work import ClientWork
from tff_fl.rounds.client_update import ClientUpdate
from tff_fl.rounds.round import Round
from tff_fl.runtime.by_default import by_default_local
from tff_fl.slicing.operations import Cost
from tff_fl.stores.client_states import ClientStates


class Answer(NamedTuple):
    """A polled client's loss, and the bytes that it took to fetch its part of the model."""

    loss: float
    bytes_down: int
    bytes_down_without_frozen: int
    bytes_up: int


class Observer:
    """A `ProcessInfo.observer`. It takes the states of the process that was built from its round.

    Attributes:
      depends_on_cohort: Whether a client's part does, so that no poll can foresee it.
    """

    def __init__(self, the_round: Round, states: ClientStates | None) -> None:
        self._round, self._setup, self._states = the_round, the_round.setup, states
        self.depends_on_cohort = self._setup.slicer.depends_on_cohort

    def next(self, state: Any, clients: Sequence[Client]) -> tuple[Any, Any, np.ndarray]:
        """Does what the process's `next` does, and also returns `[client, loss or rms loss]`."""
        play = functools.partial(self._next, state, clients)
        if self._states:
            new, metrics, losses = self._states.around(play, state, _ids(clients))
        else:
            new, metrics, _, losses = play()
        return new, metrics, np.reshape(losses, (-1, 2))

    def poll(
        self, state: Any, clients: Sequence[Client], examples: Sequence[tf.data.Dataset]
    ) -> list[Answer]:
        """Measures each client's loss on its `examples`, with the slice that it would get next."""
        own = [self._states.read(state, _ids(clients))] if self._states else []
        return self._poll(state, clients, *own, examples)

    def forward_costs(self, x_spec: Any) -> list[Cost]:
        """Counts what a poll's forward pass costs each tier."""
        return costs.forward_costs(self._setup, x_spec)

    @functools.cached_property
    def _next(self) -> tff.Computation:
        train = functools.partial(_train_watched, self._setup.train or ClientWork.train)
        watched = copy.copy(self._round)
        watched.setup = dataclasses.replace(self._setup, train=train)
        watched.client_update = ClientUpdate(watched.setup, watched.select.slice_type)

        def play(state: tff.Value, clients: tff.Value, own: Any) -> Any:
            state, metrics, results = watched(state, clients, own)
            return state, metrics, results.states, results.output.loss

        function = play if self._states else lambda state, clients: play(state, clients, None)
        return by_default_local(watched.computation(function))

    @functools.cached_property
    def _poll(self) -> tff.Computation:
        return self._round.on_each_client(_answer)


def _ids(clients: Sequence[Client]) -> list[int]:
    return [int(client.id) for client in clients]


def _answer(work: ClientWork, examples: tf.data.Dataset) -> Answer:
    work.model.evaluate(examples)
    down, up, frozen = upload.fetched(work)
    loss = tf.truediv(*work.model.metrics()["loss"])
    return Answer(loss, down, down if frozen is None else down - frozen, up)


def _train_watched(train: Callable[[ClientWork], Weights], work: ClientWork) -> Weights:
    """Trains as usual, and sets the work's `rms_loss`."""
    with private_api.outside_the_trace():
        sums = tf.Variable(np.zeros(2), trainable=False)  # The squared losses, and their number.
    sums.assign(tf.zeros_like(sums))

    def add(batch: Batch, outputs: Any) -> None:
        squares = tf.square(_example_losses(work.model.objective, batch, outputs))
        sums.assign_add([tf.reduce_sum(squares), tf.cast(batch.size, tf.float64)])

    work.model.watcher = add
    change = train(work)
    work.rms_loss = tf.sqrt(sums[0] / sums[1])
    return change


def _example_losses(objective: Objective, batch: Batch, outputs: Any) -> tf.Tensor:
    """Each example's loss without penalties, as the mean over its positions if it has several."""
    values: list[tf.Tensor | None] = []
    for loss, head in zip(objective.losses, objective.compared(batch, outputs), strict=True):
        unreduced = copy.copy(loss)
        unreduced.reduction = tf.keras.losses.Reduction.NONE
        values.append(head and _by_example(tf.cast(head.loss(unreduced), tf.float64), batch.size))
    return objective.total(values, [])


def _by_example(terms: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """A user's loss may have no term for each example. Each then gets the batch's mean."""
    return tf.cond(
        tf.equal(tf.concat([tf.shape(terms), [0]], 0)[0], size),
        lambda: tf.reduce_mean(tf.reshape(terms, [size, -1]), 1),
        lambda: tf.fill([size], tf.reduce_mean(terms)),
    )
