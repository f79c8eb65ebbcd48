"""One client at work in one round: its steps, with the rules' hooks at their places."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.autograph import converted
from tff_fl._internal.subclasses import as_tensors, form_of
from tff_fl._internal.tensors import ops_behind, with_shape
from tff_fl.client.model import Progress, assign, counting_fold, no_progress
from tff_fl.client.objective import Batch
from tff_fl.client.optimizers import ClientOptimizer
from tff_fl.client.rule import Update
from tff_fl.client.rule_chain import SELECTION, BoundRule
from tff_fl.client.rule_client import RuleClient
from tff_fl.client.rule_states import WeightShaped
from tff_fl.client.savings import Savings
from tff_fl.client.setup import ClientSetup
from tff_fl.client.spec import Delta, Weights
from tff_fl.slicing.keep import Keep


class ClientWork:
    """A client's model, data and rules, while its computation is traced: once for each tier.

    Attributes:
      messages: What each rule has sent, by its name. `downloads` are the server's states that they
        have read, and `to_sum` is what one has given to `cohort_sum`, for `sum_received`.
      averaged: What travels of the entries of `to_sum` and `messages` that `for_mean` made.
    """

    def __init__(self, setup: ClientSetup, tier: int, inputs: Any, total: Any = None) -> None:
        """`inputs` are from `setup.inputs`, and `total` is the cohort's sum of `to_sum`."""
        self.setup, self.tier, self._total = setup, tier, total
        self.slicer, self.rules, self._optimizer = setup.slicer, setup.rules, setup.optimizer
        self.slice, self.client = inputs["slice"], inputs["client"]
        self.id, self.round, self.indices = self.client.id, self.slice.round, self.slice.indices
        slicer, rules, server_states = self.slicer, self.rules, inputs.get("server_states", {})
        flat = tf.nest.flatten(inputs.get("own_states", []))
        self.own_states = own_states = tf.nest.pack_sequence_as(rules.client_states, flat)
        self.model = slicer.model(tier, self.indices)
        self.model.load(self.slice.weights, rules.seed, self.round, self.id)
        self._changeable = slicer.spec.changeable(self.model.variables)
        self.copies = {
            name: _shaped(
                copies.cut(own_states[name], slicer, self.indices), copies.among(self._changeable)
            )
            for name, copies in rules.copies.items()
        }
        assign(rules.local.among(self._changeable), self.copies.get(rules.local_name, []))
        self.received = self.model.weights()
        self.progress = no_progress()
        self.rms_loss: tf.Tensor | None = None  # Set only in the round that a sampler observes.
        self.batch: Batch | None = None
        self.is_measured, self.is_evaluation = True, False
        self.downloads: dict[str, Any] = {}
        self.messages: dict[str, Any] = {}
        self.to_sum: dict[str, Any] = {}
        self.counts_sum = True
        self.sum_received: dict[str, Any] = {}
        self.averaged: dict[str, Weights] = {}
        self.savings = Savings()
        self.carried: list[Any] = []
        self.is_trained: list[Any] | None = None  # For each variable, a bool or a scalar tensor.
        self._mask_position: list[tf.Tensor] | None = None  # At the start of the current step.
        self._outputs = None
        self._running: tuple[str, BoundRule | None] = ("", None)
        self._views = {
            rule: RuleClient(
                self,
                rule,
                rule.client_state.map(self.cut, own_states.get(rule.name, ())),
                rule.server_state.map(self.cut, server_states.get(rule.name, ())),
            )
            for rule in rules.bound
        }
        self._first_states = {rule: _copy(client.state) for rule, client in self._views.items()}

    @property
    def optimizer(self) -> ClientOptimizer:
        assert self._optimizer is not None, "Without one there are neither steps nor rules."
        return self._optimizer

    @property
    def data(self) -> tf.data.Dataset:
        if self.is_evaluation and not self.rules.personal_epochs:
            raise ValueError(
                "personal_weights cannot pass over the client's test data. For its training data, "
                "give the rule the hook personal_epochs."
            )
        return self.client.data

    def has_data(self) -> tf.Tensor:
        return iter(self.data).get_next_as_optional().has_value()

    def call(self, hook: str, *arguments: Any, before: BoundRule | None = None) -> Any:
        """Calls the hook of each rule that has it. The last argument passes from rule to rule."""
        *fixed, value = arguments or (None,)
        rules = itertools.takewhile(lambda rule: rule is not before, self._views)
        outer, order = self._running, HookOrder()
        for rule in (rule for rule in rules if rule.has(hook)):
            self._running, given = (hook, rule), value
            value = rule.call(hook, self._views[rule], *((*fixed, given) if arguments else ()))
            order.check(hook, rule, given, value)
            if hook == "gradients":  # Or a frozen layer's decay would count in a later clipping.
                value = self._zero_if_frozen(value)
            if hook == "batch" and self.slicer.cuts_classes and not is_passed_on(value.y, given.y):
                raise ValueError(
                    f"The rule {rule.name} changes the labels, after a client has fetched the "
                    "classes of the old ones. Change them in the data, or give the output no keys."
                )
        self._running = outer
        return value

    def train_only(self, rule: BoundRule, trained: Sequence[Any]) -> None:
        count, kind = len(self.received.trainable), type(rule.rule).__name__
        flags = [x if isinstance(x, bool) else with_shape(tf.cast(x, tf.bool), []) for x in trained]
        if self._running[0] != "begin" or not rule.rule.trains_part or len(flags) != count:
            raise ValueError(
                f"{kind} may call train_only from begin, with a bool for each of the {count} "
                "variables, if its class has `trains_part: ClassVar[bool] = True`."
            )
        pairs = zip(self.is_trained or [True] * count, flags, strict=True)
        self.is_trained = [new if old is True else old & new for old, new in pairs]

    def train(self) -> Weights:
        """After `begin`, takes a step for each batch. Returns the trainable weights' change."""
        every = self.model.variables.trainable
        flags = self.is_trained or [True] * len(every)
        places = [at for at, flag in enumerate(flags) if flag is not False]
        variables = [every[at] for at in places]
        carries = [rule.tensors("carry", client.carry) for rule, client in self._views.items()]

        def step(loop: Any, batch: Batch, progress: Progress) -> Any:
            slots, kept = loop
            self._hand_out(kept, progress)
            self.batch = batch
            self.batch = self.call("batch", batch)
            if self.rules.has("gradients"):
                self._mask_position = self.model.mask_position()
            gradients = self._gradients()
            if self.rules.has("gradients"):
                gradients = self.call("gradients", self._dense(gradients))
            slots = self.optimizer.step(slots, variables, [gradients[at] for at in places])
            if not self.optimizer.rests_without_gradient(variables):
                for at in (at for at in places if flags[at] is not True):
                    value = tf.where(flags[at], every[at], self.received.trainable[at])
                    every[at].assign(value, read_value=False)
            self.progress = progress.after(batch)
            self.call("after_step")
            return slots, self._kept(carries)

        start = self.optimizer.start(variables, self.round), self._kept(carries)
        self.carried = carries
        (_, kept), progress = counting_fold(self.data, step, start)
        self._hand_out(kept, progress)
        self.batch = self._outputs = self._mask_position = None
        return list(map(tf.subtract, self.model.weights().trainable, self.received.trainable))

    def personalise(self) -> None:
        """Turns the model into the one with which the client is tested."""
        self.is_measured, self.is_evaluation = False, True
        if self.rules.personal_epochs:  # A schedule may have ended at zero.
            self._optimizer = self.optimizer.at_first_rate()
        hooks = {
            "personal_statistics": self._changeable.statistics,
            "personal_weights": self._changeable.trainable,
        }
        for rule, client in self._views.items():
            for hook, variables in hooks.items():
                if rule.has(hook):
                    assign(variables, rule.call(hook, client, _values(variables)))

    def copies_now(self) -> dict[str, Delta]:
        """For each of the rules' `copies`, weights of the client's size that hold its values."""
        found = {}
        for name, copies in self.rules.copies.items():
            now = Delta(*map(_values, self._changeable))
            is_local = name == self.rules.local_name
            found[name] = now if is_local else copies.put_into(now, self.copies[name])
        return found

    def states(self) -> list[Any]:
        """What each rule now keeps on the client, at the client's size."""
        return [
            rule.alike("client.state", client.state, self._first_states[rule])
            for rule, client in self._views.items()
        ]

    def predict(
        self, x: Any, weights: Weights | None, training: bool, keep: Keep | None, layer: str | None
    ) -> Any:
        model = self.model
        if weights is None:
            weights = _values(model.variables.trainable)
        if keep is not None:
            model, weights = self.slicer.narrower_model(
                self.tier, self.indices, model, weights, keep
            )
        with contextlib.nullcontext() if keep is not None else model.aside():
            outputs = model.run_with(weights, x, training)
            return outputs if layer is None else model.output_of(layer)

    def output_of(self, layer: str, nested: bool = True) -> Any:
        if self._running[0] != "loss":
            raise ValueError("Only a loss hook has the step's outputs. Use predict(x, layer=...).")
        return self.model.output_of(layer, nested)

    def summed(self, rule: BoundRule, values: Any, counted: bool) -> Any:
        """The cohort's sum of `values`, or the values themselves in the pass that gathers them."""
        if self.to_sum or self._running[0] not in ("begin", "update"):
            raise ValueError(
                f"{type(rule.rule).__name__} calls cohort_sum, which only one rule may do, once, "
                "from update or begin. Sum the values together, as a dict."
            )
        if self.setup.terms.is_asynchronous and self._running[0] == "begin":
            raise ValueError(
                f"The rule {rule.name} sums over the cohort before its steps, which assumes "
                "synchronous rounds. Leave out the rule or buffer_size."
            )
        self.to_sum, self.counts_sum = {rule.name: values}, counted
        if self._total is None:
            return tf.nest.map_structure(tf.identity, values)
        shaped = WeightShaped(values, self.received.trainable)
        self.sum_received = {rule.name: shaped.map(self.cut, self._total[rule.name])}
        return _copy(self.sum_received[rule.name])

    def for_mean(self, rule: BoundRule, values: Weights) -> dict[str, Weights]:
        """The two sums from which each entry's mean over its holders follows."""
        if self.averaged:
            raise ValueError(
                f"{type(rule.rule).__name__} takes a second mean over the cohort. Only one rule "
                "may call cohort_mean or send_to_mean, once."
            )
        self.averaged, weight = {rule.name: values}, tf.ones([], tf.int64)
        if self.setup.terms.weighting == "examples":
            weight = counting_fold(self.data, lambda *_: (), ())[1].examples
        # These do not travel, since the server knows each client's weight and units.
        weights = [tf.fill(value.shape, tf.cast(weight, value.dtype)) for value in values]
        return {"totals": list(map(tf.multiply, weights, values)), "weights": weights}

    @property
    def awaits_sum(self) -> bool:
        return bool(self.to_sum) and self._total is None

    def report_to_selection(self, update: Update) -> None:
        """Adds the message of `Selection.report`: the rows by group, and ones for their holder."""
        if not ((reporter := self.rules.reporter) and (chooser := self.slicer.chooser)):
            return
        rows = converted(chooser.selection.report)(self._views[reporter], update)
        rows, name = as_tensors(chooser.selection, "report", rows), type(chooser.selection).__name__
        units = self.slicer.group_units(self.tier, self.indices)
        counts = {group: own.shape[:1].as_list() for group, own in units.items()}
        if not isinstance(rows, dict) or counts != {
            group: tf.is_tensor(own) and own.shape[:1].as_list() for group, own in rows.items()
        }:
            raise ValueError(
                f"{name}.report returned {form_of(rows)}. Return a dict with a tensor for each "
                f"group, with a row for each unit held: {self.slicer.kept(self.tier)}."
            )
        if SELECTION in self.messages:
            raise ValueError(
                f"{name}.report calls client.send. Return the rows, or send in a rule."
            )
        totals, holders, spread = [], [], self.savings.spread
        for group, width in self.slicer.widths.items():
            totals.append(spread(rows[group], units[group], width, 0))
            holders.append(spread(tf.ones(counts[group]), units[group], width, 0))
            self.savings.waive(holders[-1])  # The server knows the units.
        self.messages[SELECTION] = {"totals": totals, "holders": holders}

    def with_masks(self, outputs: Any) -> Any:
        """Gives `outputs` the step's masks, which arithmetic loses. Or padding would count."""
        if self._outputs is None:
            return outputs
        return tf.nest.map_structure(
            private_api.masked_like, outputs, self._outputs, check_types=False
        )

    def gradients_at(self, weights: Weights, batch: Batch, same_masks: bool = False) -> Weights:
        masks: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if same_masks:
            if self._mask_position is None:
                raise ValueError("Only a step has masks. Pass same_masks in a gradients hook.")
            masks = self.model.masks_from(self._mask_position)
        hook, rule = self._running
        with self._forgotten(batch), masks, self.model.aside(weights):
            gradients = self._dense(self._gradients())
            return self.call(hook, gradients, before=rule) if hook == "gradients" else gradients

    def full_gradients(self, rule: BoundRule) -> Weights:
        if self._running[0] != "begin":
            raise ValueError(f"{type(rule.rule).__name__} may call full_gradients only in begin.")

        def add(totals: Weights, batch: Batch, progress: Progress) -> Weights:
            self.progress = progress  # So that the hooks draw anew for each batch.
            with self._forgotten(batch):
                self.batch = self.call("batch", batch)
                gradients = self.call("gradients", self._dense(self._gradients()), before=rule)
            pairs = zip(totals, gradients, strict=True)
            return [total + tf.cast(batch.size, g.dtype) * g for total, g in pairs]

        start, zeros = self.progress, list(map(tf.zeros_like, self.received.trainable))
        with self.model.aside():
            totals, seen = counting_fold(self.data, add, zeros)
        self.progress = start
        return [total / tf.cast(tf.maximum(seen.examples, 1), total.dtype) for total in totals]

    @contextlib.contextmanager
    def _forgotten(self, batch: Batch) -> Iterator[None]:
        """Within it hooks see this batch, and what they assign or report is not kept."""
        before = self.batch, self._outputs, self.is_measured
        kept = [(_copy(client.carry), _copy(client.state)) for client in self._views.values()]
        self.batch, self.is_measured = batch, False
        yield
        self.batch, self._outputs, self.is_measured = before
        for client, (carry, state) in zip(self._views.values(), kept, strict=True):
            client.carry, client.state = carry, state

    def train_aside(
        self,
        weights: Weights,
        changed: Callable[..., Weights] | None,
        rule: BoundRule,
        only: Sequence[tf.Variable] | None = None,
    ) -> Weights:
        (variables, statistics), name = self._changeable, f"{rule.name}.statistics"
        has_own = name in self.copies and not self.is_evaluation
        if has_own and self.batch is not None:
            raise ValueError(
                f"{type(rule.rule).__name__} has statistics of its own, so it cannot call "
                "client.train within a step. Call it from begin or update."
            )

        chosen = set(map(id, variables if only is None else only))
        places = [at for at, variable in enumerate(variables) if id(variable) in chosen]
        if not places:
            raise ValueError(
                f"{type(rule.rule).__name__} would train nothing. Pass some of client.variables "
                "as only."
            )
        stepped = [variables[at] for at in places]
        rule.trains_aside |= only is None and not self.is_evaluation

        def step(slots: Any, batch: Batch, _: Progress) -> Any:
            gradients = self.model.gradients(batch, measured=False)
            if changed is not None:
                gradients = changed(self.model.weights().trainable, self._dense(gradients))
            return self.optimizer.step(slots, stepped, [gradients[at] for at in places])

        with self.model.aside(weights):
            if has_own:
                assign(statistics, self.copies[name])
            counting_fold(self.data, step, self.optimizer.start(stepped, self.round))
            trained, moved = _values(variables), _values(statistics)
        if has_own:
            self.copies[name] = moved
        elif self.is_evaluation:  # The weights are tested with the statistics that they led to.
            assign(statistics, moved)
        return trained

    def _gradients(self) -> list[Any]:
        def changed(outputs: Any, loss: tf.Tensor) -> tf.Tensor:
            self._outputs = outputs
            return self.call("loss", outputs, loss)

        assert self.batch is not None
        hook = changed if self.rules.has("loss") else None
        return self._zero_if_frozen(
            self.model.gradients(self.batch, hook, measured=self.is_measured, only=self.is_trained)
        )

    def _zero_if_frozen(self, gradients: list[Any]) -> list[Any]:
        return [
            each if flag is True else tf.where(flag, each, tf.zeros([], each.dtype))
            for flag, each in zip(
                self.is_trained or [True] * len(gradients), gradients, strict=True
            )
        ]

    def _kept(self, carries: list[Any]) -> list[Any]:
        """What the loop over the batches passes from step to step for the rules."""
        pairs = zip(self._views.items(), carries, strict=True)
        now = [rule.alike("client.carry", client.carry, first) for (rule, client), first in pairs]
        return [now, self.states()]

    def _hand_out(self, kept: list[Any], progress: Progress) -> None:
        self.progress = progress
        for client, carry, state in zip(self._views.values(), *kept, strict=True):
            client.carry, client.state = carry, state

    def cut(self, weights: Weights) -> Weights:
        """The client's part of a list of the server's size."""
        return self._dense(self.slicer.gather(weights, self.indices))

    def _dense(self, values: list[Any]) -> Weights:
        return _shaped(values, self.received.trainable)


def _shaped(values: list[Any], models: list[Any]) -> Weights:
    return [with_shape(value, like.shape) for value, like in zip(values, models, strict=True)]


def _values(variables: list[tf.Variable]) -> Weights:
    return [variable.read_value() for variable in variables]


def _copy(values: Any) -> Any:
    """The same tensors in new containers, which a rule may change in place."""
    return tf.nest.map_structure(lambda leaf: leaf, values)


class HookOrder:
    """Notices a rule whose hook undoes what an earlier rule's did, while the hooks are traced.

    A wrong order fails the round, and not the build, so that a finished run can still be opened.
    """

    def __init__(self) -> None:
        # The last rule that relies on the value as it left it.
        self._earlier: BoundRule | None = None

    def check(self, hook: str, rule: BoundRule, given: Any, returned: Any) -> None:
        earlier, name = self._earlier and self._earlier.name, rule.name
        if hook == "loss" and not is_passed_on(returned, given):
            if earlier and given.op not in ops_behind([returned]):
                message = (
                    f"The rule {name} replaces the loss, and so discards what {earlier} did to "
                    f"it. Put {name} first."
                )
                tf.Assert(False, [message])
            self._earlier = rule
        if hook == "update":
            if earlier and not (
                rule.rule.forges_updates or is_passed_on(returned.delta, given.delta)
            ):
                message = (
                    f"The rule {name} changes the update after {earlier} has entered it in its "
                    f"state, so training would settle at a wrong model. Put {name} before "
                    f"{earlier}."
                )
                tf.Assert(False, [message])
            if rule.rule.needs_its_update:
                self._earlier = rule


def is_passed_on(returned: Any, given: Any) -> bool:
    """Whether hooks gave back the very tensors that they got."""
    pairs = zip(tf.nest.flatten(returned), tf.nest.flatten(given), strict=True)
    return all(_origin(new) is _origin(old) for new, old in pairs)


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in ("EnsureShape", "Identity"):
        tensor = tensor.op.inputs[0]
    return tensor
