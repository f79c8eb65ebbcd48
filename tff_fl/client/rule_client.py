"""A client, as a rule's hooks see it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import tensorflow as tf

from tff_fl._internal import seeds
from tff_fl._internal.tensors import Tensors
from tff_fl.client.layer_names import layer_named
from tff_fl.client.model import fold
from tff_fl.client.objective import Batch
from tff_fl.client.population import Presence
from tff_fl.client.rule import Rule
from tff_fl.client.rule_chain import BoundRule
from tff_fl.client.spec import Weights
from tff_fl.slicing.keep import Keep

if TYPE_CHECKING:
    from tff_fl.client.work import ClientWork

Total = TypeVar("Total")


class RuleClient:
    """The `client` of a rule's hooks. Each rule has its own, and all weights are the client's size.

    Only `state` and `carry` can be assigned to.
    """

    # A misspelt assignment must not pass in silence.
    __slots__ = ("_carry", "_draws", "_rule", "_server_state", "_state", "_work")

    def __init__(self, work: ClientWork, rule: BoundRule, state: Any, server_state: Any) -> None:
        self._work, self._rule, self._server_state, self._draws = work, rule, server_state, 0
        self._state, self._carry = state, ()

    @property
    def id(self) -> tf.Tensor:
        """The client's place among all clients of the data, an int32."""
        self._work.setup.readers_of_ids.append(f"the rule {self._rule.name}")
        return self._work.id

    @property
    def round(self) -> tf.Tensor:
        """The round's number, an int32 that counts from 1."""
        return self._work.round

    @property
    def tier(self) -> int:
        """The place of the client's size in the builder's `keep`; 0 without tiers."""
        return self._work.tier

    @property
    def model(self) -> tf.keras.Model:
        """The client's Keras model, to look at. Run it with `predict`."""
        return self._work.model.keras_model

    @property
    def variables(self) -> list[tf.Variable]:
        """The model's trainable variables."""
        return list(self._work.model.variables.trainable)

    @property
    def received(self) -> Weights:
        """The trainable weights as the server sent them."""
        return list(self._work.received.trainable)

    @property
    def state(self) -> Any:
        """What this rule keeps on the client between rounds. A dropped client keeps the old."""
        return self._state

    @state.setter
    def state(self, values: Any) -> None:
        self._state = self._rule.tensors("state", values)

    @property
    def statistics(self) -> Weights:
        """This rule's lasting copy of BatchNorm's statistics, which `train` uses and moves."""
        if not self._rule.has("personal_statistics"):
            raise ValueError("Only a rule with the hook personal_statistics has client.statistics.")
        return list(self._work.copies.get(f"{self._rule.name}.statistics", []))

    @property
    def carry(self) -> Any:
        """Tensors that last from `begin`, which sets them, through the steps to `update`."""
        return self._carry

    @carry.setter
    def carry(self, values: Any) -> None:
        self._carry = self._rule.tensors("carry", values)

    @property
    def server_state(self) -> Any:
        """This rule's state on the server. Reading it counts it in `bytes_down`."""
        self._work.downloads[self._rule.name] = self._server_state
        return self._server_state

    @property
    def batch(self) -> Batch:
        """The batch of the step under way."""
        if self._work.batch is None:
            raise ValueError("Only a step has a batch. Pass one, or use client.fold for them all.")
        return self._work.batch

    @property
    def steps(self) -> tf.Tensor:
        """How many steps the client has finished in this round, an int64."""
        return self._work.progress.steps

    @property
    def examples(self) -> tf.Tensor:
        """How many examples those steps saw, an int64."""
        return self._work.progress.examples

    @property
    def learning_rate(self) -> tf.Tensor:
        """The rate of the client's optimizer in this round."""
        return tf.cast(self._work.optimizer.rates.rate(self.round), self.received[0].dtype)

    @property
    def momentum(self) -> float | None:
        """The optimizer's momentum: 0 for plain SGD, and None if it is not `build_sgdm`'s."""
        return self._work.optimizer.momentum

    @property
    def rules(self) -> list[Rule]:
        """All of the builder's rules, in order."""
        chain = self._work.rules
        return [each.rule for each in chain.bound if each is not chain.reporter]

    @property
    def population(self) -> int:
        """How many clients the builder's `population` has."""
        return self._work.rules.presence.members(self._rule.rule).count

    @property
    def rank(self) -> tf.Tensor:
        """The client's place in the population, from 0. Unlike the ids, the ranks have no gaps."""
        return self._work.rules.presence.rank(self._rule.rule, self.id)

    @property
    def presence(self) -> Weights:
        """For each entry, this client's chance to hold it in a round, over the likeliest client's.

        It is 1 unless tiers of several sizes change their units. Each tensor broadcasts to its
        weight. The round fails if the chances cannot be known.
        """
        return self._of_presence(lambda presence: presence.of_tier(self.tier))

    @property
    def total_presence(self) -> Weights:
        """The sum of `presence` over the population. Under "static", how many hold the entry."""
        return self._of_presence(Presence.total)

    @property
    def narrower(self) -> list[Keep]:
        """The `keep` of each tier that fits inside this client's, for `predict`."""
        return self._work.slicer.narrower(self.tier)

    def seed(
        self, *counters: tf.Tensor | int, lasting: bool = False, shared: bool = False
    ) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`, new for each rule, client, round, step and call.

        A `lasting` one is this client's in every round and call, and a `shared` one is the same for
        all clients. `counters` vary it further, as a loop of your own needs.
        """
        self._draws += 1
        # Clients take unequal numbers of steps, so a shared seed counts only the step under way.
        steps = -1 if shared and self._work.batch is None else self.steps
        moment = () if lasting else (self.round, steps, self._draws)
        owner = -1 if shared else self.id
        name = zlib.crc32(self._rule.name.encode())
        purpose = seeds.Purpose.RULE_LASTING if lasting else seeds.Purpose.RULE_CLIENT
        return seeds.stream(self._work.rules.seed, purpose, name, owner, *moment, *counters)

    def fold(self, function: Callable[[Total, Batch], Total], start: Total) -> Total:
        """Passes over the round's batches, calling `function(total so far, batch)` for each."""
        start = self._rule.tensors("start of fold", start)
        return fold(self._work.data, lambda total, batch: function(total, Batch.of(batch)), start)

    def predict(
        self,
        x: Tensors,
        weights: Weights | None = None,
        *,
        training: bool = True,
        keep: Keep | None = None,
        layer: str | None = None,
    ) -> Tensors:
        """Runs the model again, leaving its statistics and the step's dropout masks as they are.

        Gradients flow into `weights`, by default the client's variables. With `keep`, which is
        read as the builder's is, it runs the narrower model made of the client's first units. With
        `layer`, it returns the output of the layer of that name, at the client's width.
        """
        if weights is not None:
            weights = self._rule.alike("The list of weights", list(weights), self.received)
        return self._work.predict(x, weights, training, keep, layer)

    def output_of(self, layer: str) -> Tensors:
        """In a `loss` hook, what the layer of this name returned in the step's own forward pass."""
        return self._work.output_of(layer)

    @property
    def exits(self) -> list[Tensors]:
        """In a `loss` hook, the output of each of the client's exits. Empty without `exits`."""
        names = self._work.slicer.exits(self.tier)
        return [self._work.output_of(name, nested=False) for name in names]

    def units(self, layer: str) -> tf.Tensor:
        """Where the last axis of this layer's output lies in the server's model, as int32s."""
        if found := self._positions(layer):
            return found[0]
        return tf.range(layer_named(self.model, layer).output_shape[-1])

    def cut(self, values: tf.Tensor, layer: str, axis: int = -1) -> tf.Tensor:
        """Takes the client's `units` of a layer along an axis of the server's size.

        A tensor of `server_state` that is cut counts in `bytes_down` at the cut size.
        """
        values, found = tf.convert_to_tensor(values), self._positions(layer)
        if found and values.shape[axis] != found[1]:
            raise self._misfit(values, axis, f"the server's {layer!r} has {found[1]} units")
        axis %= values.shape.rank
        return self._work.savings.cut(values, found[0], layer, axis) if found else values

    def spread(self, values: tf.Tensor, layer: str, axis: int = -1) -> tf.Tensor:
        """Undoes `cut`, with zeros elsewhere. If sent as it is, it counts at the client's size."""
        values, found = tf.convert_to_tensor(values), self._positions(layer)
        if found and values.shape[axis] != found[0].shape[0]:
            count = found[0].shape[0]
            raise self._misfit(values, axis, f"the client's {layer!r} has {count} units")
        axis %= values.shape.rank
        return self._work.savings.spread(values, *found, axis) if found else values

    def unit_norms(self, weights: Weights) -> dict[str, tf.Tensor]:
        """By cut group, the float32 L2 norm of each held unit's entries in a weight-shaped list."""
        weights = self._rule.alike("The list of weights", list(weights), self.received)
        return self._work.slicer.unit_norms(self.tier, weights, self._work.indices)

    def loss(self, outputs: Tensors, batch: Batch | None = None) -> tf.Tensor:
        """The model's own loss for these outputs, on the step's batch unless another is given."""
        if batch is None:
            batch, outputs = self.batch, self._work.with_masks(outputs)
        return self._work.model.loss(batch, outputs)

    def soft_loss(self, outputs: Tensors, teacher: Tensors) -> tf.Tensor:
        """`loss` on the step's batch, with what the `teacher`'s outputs predict as the labels.

        That is distillation at temperature 1. No gradient flows into the teacher.
        """
        work = self._work
        return work.model.objective.towards(self.batch, work.with_masks(outputs), teacher)

    def train_only(self, trained: Sequence[bool | tf.Tensor]) -> None:
        """In `begin`, freezes the variables for which `trained` has a false scalar, for this round.

        They take no step and are not sent, and the backward pass stops before it reaches only
        such. The rule's class needs `trains_part`.
        """
        self._work.train_only(self._rule, trained)

    def gradients_at(
        self, weights: Weights, batch: Batch | None = None, *, same_masks: bool = False
    ) -> Weights:
        """The gradients at other weights, of the loss as all rules' `loss` hooks leave it.

        Within a `gradients` hook, the earlier rules' have changed them too. What those hooks assign
        or report on this second call is forgotten. With `same_masks`, dropout repeats the step's.
        """
        weights = self._rule.alike("The list of weights", list(weights), self.received)
        return self._work.gradients_at(weights, self.batch if batch is None else batch, same_masks)

    def full_gradients(self) -> Weights:
        """In `begin`, the mean gradient over all of the round's examples, before any step.

        All rules' `batch` and `loss` hooks take part, and the earlier rules' `gradients` hooks.
        What they assign or report is forgotten. Later rules' `begin` has not run yet.
        """
        return self._work.full_gradients(self._rule)

    def train(
        self,
        weights: Weights,
        gradients: Callable[[Weights, Weights], Weights] | None = None,
        *,
        only: Sequence[tf.Variable] | None = None,
    ) -> Weights:
        """Trains a second set of weights on the round's batches, with the client's optimizer.

        No rule takes part. `gradients(weights, gradients)` may change each step's gradients. With
        `only`, which are some of `variables`, the weights in the others' places stay as given.
        """
        weights = self._rule.alike("The list of weights", list(weights), self.received)
        return self._work.train_aside(weights, gradients, self._rule, only)

    def send(self, message: Tensors) -> None:
        """Sends tensors, which the server sums over the cohort into `server.messages`."""
        if self._work.batch is not None or self._rule.name in self._work.messages:
            raise ValueError(
                f"{type(self._rule.rule).__name__} may send once, from begin or update. Gather "
                "the values in client.carry, and send them together as a dict."
            )
        message = self._rule.require_plain_keys("message", self._rule.tensors("message", message))
        self._work.messages[self._rule.name] = message

    def cohort_sum(self, values: Tensors, *, counted: bool = True) -> Any:
        """The sum of `values` over the round's clients. One rule may call it, once.

        From `begin`, it sums over the clients that have data and finite values, before any step.
        From `update`, it sums over the usable ones, and every client trains twice: first to give
        its values, as if it were alone, and again with the sum. The values count in `bytes_up` and
        the sum in `bytes_down`, unless `counted` is false, as for what an attacker simply knows.
        """
        values = self._rule.require_plain_keys("sum", self._rule.tensors("values to sum", values))
        return self._work.summed(self._rule, values, counted)

    def cohort_mean(self, values: Weights) -> Weights:
        """As `cohort_sum`, but each entry of a weight-shaped list is averaged over its holders.

        Clients weigh as the builder's `client_weighting` says. The server sees it too.
        """
        values = self._rule.alike("The list to average", list(values), self.received)
        sums = self.cohort_sum(self._work.for_mean(self._rule, values))
        return list(map(tf.math.divide_no_nan, sums["totals"], sums["weights"]))

    def send_to_mean(self, values: Weights) -> None:
        """In place of `send`, adds to a `cohort_mean` that only the server sees."""
        values = self._rule.alike("The list to average", list(values), self.received)
        self.send(self._work.for_mean(self._rule, values))

    def count(self, **metrics: tf.Tensor | float) -> None:
        """As `report`, but each metric is the sum over those calls."""
        self._rule.counted.update(metrics)
        self.report(**metrics)

    def report(self, **metrics: tf.Tensor | float) -> None:
        """Adds to the round's metrics. Each is the mean over all calls by all usable clients."""
        for name, value in metrics.items() if self._work.is_measured else ():
            if name not in self._rule.tallies:
                with tf.init_scope():
                    self._rule.tallies[name] = tf.Variable(tf.zeros([2], tf.float64))
            self._rule.tallies[name].assign_add(tf.stack([self._rule.scalar(name, value), 1]))

    def _positions(self, layer: str) -> tuple[tf.Tensor, int] | None:
        layer_named(self.model, layer)
        return self._work.slicer.positions(self.tier, layer, self._work.indices)

    def _misfit(self, values: tf.Tensor, axis: int, fact: str) -> ValueError:
        return ValueError(
            f"{type(self._rule.rule).__name__} has a tensor of shape {values.shape}, whose axis "
            f"{axis} should lie along the units, but {fact}. Name another axis or layer."
        )

    def _of_presence(self, read: Callable[[Presence], Weights]) -> Weights:
        work, presence = self._work, self._work.rules.presence
        presence.require_known(self._rule.rule, presence.is_outsider(self.id))
        values = read(presence)
        if all(value.shape.rank == 0 for value in values):
            return values
        shapes = (spec.shape for spec in work.slicer.spec.delta_specs.trainable)
        return work.cut(list(map(tf.broadcast_to, values, shapes)))
