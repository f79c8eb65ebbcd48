"""A round's last step: the server's state, the hooks that act on the mean, and the update."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import private_api, raw_draws
from tff_fl._internal.autograph import converted
from tff_fl._internal.bound import BoundComputation
from tff_fl._internal.tensors import bytes_of, eagerly, with_shape
from tff_fl.client import optimizers
from tff_fl.client.finite import chosen
from tff_fl.client.messages import RuleSums
from tff_fl.client.optimizers import Optimizer, Schedule
from tff_fl.client.rule_chain import SELECTION
from tff_fl.client.rule_server import RuleServer
from tff_fl.client.setup import ClientSetup
from tff_fl.client.spec import Delta, ModelFn, ModelSpec, ModelWeights
from tff_fl.rounds.mean import MeanUpdate, RowsUpdate
from tff_fl.rounds.tracing import (
    at_server,
    local_computation,
    plain_computation,
    type_like,
    type_of,
)
from tff_fl.runtime.by_default import by_default_local

GRAPH_LIMIT = 2**31 - 2**24  # A serialised graph holds 2 GiB, less room for its operations.


class ServerState(NamedTuple):
    global_model_weights: ModelWeights
    optimizer: Any
    aggregator: Any
    next_round: Any  # From 1.


class ExtendedState(NamedTuple):
    """The server's state when a rule or the selection keeps state too."""

    global_model_weights: ModelWeights
    optimizer: Any
    aggregator: Any
    rules: Any  # {a rule's name: its state on the server}
    selection: Any  # Its state, as a flat list.
    store_mark: Any  # Ties the state to those of the clients. The TFF round passes it on.
    next_round: Any


def build_initialize(
    model_fn: ModelFn, *, server_optimizer: Optimizer | None = None, seed: int = 0
) -> tff.Computation:
    """The state before round 1, with the builders' seeded weights, for a round of your own.

    `( -> <global_model_weights, optimizer, aggregator=<>, next_round=int32>@SERVER)`
    """
    server = Server(ModelSpec(model_fn, seed), server_optimizer)
    return by_default_local(server.build_initialize(lambda: tff.federated_value((), tff.SERVER)))


class Server:
    """Steps the model by `optimizer`, taking minus the mean update as the gradient."""

    def __init__(
        self,
        spec: ModelSpec,
        optimizer: Optimizer | None,
        schedule: Schedule | None = None,
        constrained: bool = False,
    ) -> None:
        """`constrained` applies the weights' constraints, for clients that take no step."""
        self.spec, self._constrained = spec, constrained
        self._optimizer = (
            tff.learning.optimizers.build_sgdm(1.0) if optimizer is None else optimizer
        )
        optimizers.require_optimizer(self._optimizer, "server_optimizer")
        self._rates = optimizers.Rates(self._optimizer, "server", schedule=schedule)

    def can_step_rows(self, by_holders: bool) -> bool:
        """Whether a step of only the rows that some client held equals that of the whole table."""
        if by_holders:
            return private_api.steps_entry_by_entry(self._optimizer)
        return private_api.rests_without_gradient(self._optimizer)

    def initial_optimizer_state(self) -> Any:
        return optimizers.initial_state(self._optimizer, self.spec.weight_specs.trainable)

    def state_type(self) -> tff.Type:
        """The type of the state when no aggregator adds to it."""
        optimizer_type = plain_computation()(self.initial_optimizer_state).type_signature.result
        weights_type = type_of(self.spec.weight_specs)
        round_type = type_of(tf.TensorSpec([], tf.int32))
        return tff.to_type(ServerState(weights_type, optimizer_type, (), round_type))

    def build_initialize(
        self, first_aggregator: Callable[[], tff.Value], setup: ClientSetup | None = None
    ) -> tff.Computation:
        """`( -> ServerState@SERVER)`"""
        chooser = setup and setup.slicer.chooser
        of_selection = tf.nest.flatten(chooser.first_state) if chooser else []
        of_rules = setup.rules.server_states if setup else {}
        is_extended = of_selection or of_rules or (setup and setup.rules.client_states)
        values = values_of((self.spec.variables, of_rules, of_selection))
        values_type = type_like(values)

        def first_state(given: Any, aggregator: Any) -> ServerState | ExtendedState:
            weights, *states = given
            common = weights, self.initial_optimizer_state(), aggregator
            if not is_extended:
                return ServerState(*common, tf.constant(1))
            return ExtendedState(
                *common, states[0], states[1], tf.zeros([], tf.int64), tf.constant(1)
            )

        @tff.federated_computation(at_server(values_type))
        def initialize(given: tff.Value) -> tff.Value:
            aggregator = first_aggregator()
            traced = plain_computation(first_state, values_type, aggregator.type_signature.member)
            return tff.federated_map(traced, (given, aggregator))

        return BoundComputation(initialize, values)

    def build_update(self, state_type: tff.Type, mean_type: tff.Type) -> tff.Computation:
        """`(<ServerState@SERVER, MeanUpdate@SERVER> -> ServerState@SERVER)`"""
        step = local_computation(state_type, mean_type)(self.step)

        @tff.federated_computation(at_server(state_type), at_server(mean_type))
        def server_update(state: tff.Value, mean: tff.Value) -> tff.Value:
            return tff.federated_map(step, (state, mean))

        return server_update

    def step(self, state: ServerState, mean: MeanUpdate | RowsUpdate) -> ServerState:
        """The next state, in TensorFlow. Only the round moves if the mean is not usable."""
        old = self.spec.changeable(state.global_model_weights)
        rows = mean.rows if isinstance(mean, RowsUpdate) else None

        def stepped() -> list[tf.Tensor]:
            whole = start = (old.trainable, state.optimizer)
            if rows:
                start = _by_weight(old.trainable, lambda at, x: _rows_of(x, rows[at]), whole)
            gradients = [-delta for delta in mean.delta.trainable]
            slots = self._rates.in_round(start[1], state.next_round)
            slots, trainable = optimizers.take_step(self._optimizer, slots, start[0], gradients)
            if self._constrained:
                trainable = [
                    converted(variable.constraint)(value) if variable.constraint else value
                    for variable, value in zip(
                        self.spec.variables.trainable, trainable, strict=True
                    )
                ]

            def settled(at: int, full: tf.Tensor, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
                after = tf.where(mean.held[at], after, before) if mean.held else after
                return with_shape(_with_rows(full, rows[at], after) if rows else after, full.shape)

            if mean.held or rows:
                trainable, slots = _by_weight(
                    old.trainable, settled, whole, start, (trainable, slots)
                )
            statistics = tf.nest.map_structure(tf.add, old.statistics, mean.delta.statistics)
            return tf.nest.flatten((Delta(trainable, statistics), slots))

        before = (old, state.optimizer)
        flat = tf.cond(mean.usable, stepped, lambda: tf.nest.flatten(before))
        changed, slots = tf.nest.pack_sequence_as(before, flat)
        return state._replace(
            global_model_weights=self.spec.with_changed(state.global_model_weights, changed),
            optimizer=slots,
            next_round=state.next_round + 1,
        )


def build_hooks_step(setup: ClientSetup, *types: tff.Type) -> tff.Computation:
    """Calls the rules' `mean` hooks and the selection's `observe`.

    `(<state, MeanUpdate, RuleSums, any cohort_sum> -> <changed fields, MeanUpdate, metrics>)`
    """
    rules, chooser = setup.rules, setup.slicer.chooser

    def step(state: Any, mean: MeanUpdate, sums: RuleSums, total: Any) -> Any:
        raw_draws.start(rules.seed, state.next_round)
        delta, states, metrics = list(mean.delta.trainable), {}, collections.OrderedDict()
        for rule in rules.bound:
            server = RuleServer(setup, rule, state, sums, total)
            if rule.has("mean"):
                delta = rule.call("mean", server, delta)
            if rule.name in rules.server_states:
                old = rule.state_in(state)
                states[rule.name] = chosen(
                    mean.usable, rule.alike("server.state", server.state, old), old
                )
            undefined = tf.constant(float("nan"), tf.float64)
            own = {
                name: tally[0] if name in rule.counted else tally[0] / tally[1]
                for name, tally in sums.tallies.get(rule.name, {}).items()
            }
            own |= {n: tf.where(mean.usable, v, undefined) for n, v in server._metrics.items()}
            if own:
                metrics[rule.name] = collections.OrderedDict(own)
        changes: dict[str, Any] = collections.OrderedDict()
        if states:
            changes["rules"] = {name: states[name] for name in rules.server_states}
        if chooser and rules.reporter and chooser.keeps_state:
            reports, old = sums.messages[SELECTION], chooser.state_from(state.selection)
            totals, holders = (
                dict(zip(chooser.widths, reports[part], strict=True))
                for part in ("totals", "holders")
            )
            new = chooser.observe(state.next_round, old, totals, holders)
            changes["selection"] = tf.nest.flatten(chosen(mean.usable, new, old))
        return changes, mean._replace(delta=mean.delta._replace(trainable=delta)), metrics

    if len(types) == 4:
        return local_computation(*types)(step)
    return local_computation(*types)(lambda state, mean, sums: step(state, mean, sums, {}))


def _rows_of(weight: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`rows` are a `RowsUpdate`'s, and so are shaped along the weight's keyed axis."""
    if not rows.shape.rank:
        return weight
    return tf.gather(weight, tf.reshape(rows, [-1]), axis=rows.shape.as_list().index(None))


def _with_rows(weight: tf.Tensor, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Undoes `_rows_of`, with one copy of the weight."""
    if not rows.shape.rank:
        return values
    if rows.shape[0] is None:
        return tf.tensor_scatter_nd_update(weight, tf.reshape(rows, [-1, 1]), values)
    entries = rows + tf.range(weight.shape[0])[:, tf.newaxis] * weight.shape[1]
    flat = tf.reshape(weight, [-1]), tf.reshape(entries, [-1, 1]), tf.reshape(values, [-1])
    return tf.reshape(tf.tensor_scatter_nd_update(*flat), weight.shape)


def _by_weight(weights: list[tf.Tensor], change: Callable[..., tf.Tensor], *nests: Any) -> Any:
    """The last nest, with `change(place, *entries)` where the first has a list like the weights."""
    first = nests[0]
    if tf.is_tensor(first) and first.shape.rank == 0:
        return nests[-1]
    if isinstance(first, Mapping):
        changed = (
            (key, _by_weight(weights, change, *(x[key] for x in nests))) for key in nests[-1]
        )
        return collections.OrderedDict(changed)
    if isinstance(first, list | tuple):
        entries = zip(*nests, strict=True)
        if [getattr(slot, "shape", None) for slot in first] == [weight.shape for weight in weights]:
            return [change(at, *each) for at, each in enumerate(entries)]
        return [_by_weight(weights, change, *each) for each in entries]
    raise ValueError(
        "server_optimizer keeps state that is not shaped like the weights, as Adafactor does, so "
        "entries that no client held cannot keep theirs. Use SGD, Adam, Adagrad or Yogi, or pass "
        "average='cohort'."
    )


def constants_of(variables: Any) -> Callable[[], Any]:
    """Reads eager variables now, for a graph to hold as constants later."""
    values = values_of(variables)
    return lambda: tf.nest.map_structure(lambda value: tf.constant(value.numpy()), values)


def values_of(variables: Any) -> Any:
    """As they are now, with no copy until a variable changes. They must fit into a graph."""
    with eagerly():
        values = tf.nest.map_structure(tf.convert_to_tensor, variables)
    if (size := bytes_of(values)) > GRAPH_LIMIT:
        raise ValueError(
            f"The initial weights take {size / 2**30:.1f} GiB and a TFF computation holds under 2. "
            "Use a smaller model."
        )
    return values
