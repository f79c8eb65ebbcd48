"""A builder's rules: checked, named, and called in order."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tff_fl._internal import raw_draws, subclasses
from tff_fl._internal.autograph import converted
from tff_fl._internal.seeds import Purpose, stream
from tff_fl._internal.subclasses import form_of
from tff_fl.client.finite import chosen
from tff_fl.client.objective import Batch
from tff_fl.client.population import CountOrIds, Members, Presence
from tff_fl.client.rule import Rule
from tff_fl.client.rule_states import Copies, WeightShaped
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import ModelSpec, ModelWeights, Weights

SELECTION = "selection"  # What a selection's reports are filed under, among the rules' messages.
_UNFIT = re.compile(r"[^A-Za-z0-9_.\\/>-]")  # In the name of an op.
_TAKEN_NAMES = ("aggregator", "tiers", "train")  # By other metrics.


class BoundRule:
    """A rule with its first states, under a name that no other rule of the builder has."""

    def __init__(self, rule: Rule, name: str, spec: ModelSpec) -> None:
        self.rule, self.name, self._seed = rule, name, spec.seed
        weights = [variable.read_value() for variable in spec.variables.trainable]
        self.client_state, self.server_state = (
            WeightShaped(self.tensors(hook.__name__, self.first_state(hook, weights)), weights)
            for hook in (rule.client_state, rule.server_state)
        )
        self.require_plain_keys("server_state", self.server_state.template)
        self.local = list(rule.local_weights(spec.keras_model)) if self.has("local_weights") else []
        if not set(map(id, self.local)) <= set(map(id, spec.keras_model.weights)):
            raise ValueError(
                f"{type(rule).__name__}.local_weights must return variables of the model that it "
                "is given, such as a layer's weights."
            )
        # A sum and a count for each metric that its clients report. Tracing adds them.
        self.tallies: dict[str, tf.Variable] = {}
        self.counted: set[str] = set()  # Those of them that are sums, and not means.
        self.trains_aside = False  # Whether `client.train` steps all weights. Tracing finds it.

    def first_state(self, hook: Callable[[Weights], Any], weights: Weights) -> Any:
        """What `client_state` or `server_state` gives, with any plain draws from the seed."""
        name = zlib.crc32(self.name.encode())
        with raw_draws.following(lambda: stream(self._seed, Purpose.RAW_DRAWS_AT_START, name)):
            return hook(list(weights))

    def state_in(self, state: Any) -> Any:
        """This rule's part of the server's state."""
        stored = getattr(state, "rules", {}).get(self.name, ())
        return tf.nest.pack_sequence_as(self.server_state.template, tf.nest.flatten(stored))

    def has(self, hook: str) -> bool:
        return subclasses.overrides(self.rule, Rule, hook)

    def call(self, hook: str, view: Any, *arguments: Any) -> Any:
        """The hook's result, which must have the form of its last argument."""
        result = converted(getattr(self.rule, hook))(view, *arguments)
        if not arguments:
            return None
        if result is None:
            raise TypeError(
                f"{type(self.rule).__name__}.{hook} returned None. Return what it was given, "
                "changed or not."
            )
        if hook == "batch":
            return self._with_like_labels(Batch(*result), arguments[-1])
        return self.alike(f"The result of {hook}", result, arguments[-1])

    def _with_like_labels(self, batch: Batch, given: Batch) -> Batch:
        """Keras would truncate mixed class numbers without a word."""
        before, after = (
            [(y.dtype, y.shape[1:]) for y in tf.nest.flatten(b.y)] for b in (given, batch)
        )
        if len(before) != len(after) or not all(
            old[0] == new[0] and old[1].is_compatible_with(new[1])
            for old, new in zip(before, after, strict=True)
        ):
            raise ValueError(
                f"{type(self.rule).__name__}.batch changed the labels from {form_of(given.y)} to "
                f"{form_of(batch.y)}, which the model's loss and metrics cannot take. To mix "
                "labels, mix losses in a loss hook, with "
                "client.loss(outputs, batch._replace(y=others))."
            )
        return batch

    def alike(self, what: str, values: Any, wanted: Any) -> Any:
        """`values` as tensors in the containers of `wanted`, whose types and shapes they need."""
        fix = "Give it a first value in begin, client_state or server_state."
        return subclasses.in_form_of(wanted, values, f"{what} in {type(self.rule).__name__}", fix)

    def tensors(self, what: str, values: Any) -> Any:
        return subclasses.as_tensors(self.rule, what, values)

    def require_plain_keys(self, what: str, values: Any) -> Any:
        """Returns values that are to pass through TFF, which names an op after each dict's key."""
        for path, _ in tree.flatten_with_path(values):
            for key in (key for key in path if isinstance(key, str) and _UNFIT.search(key)):
                raise ValueError(
                    f"The {what} of {type(self.rule).__name__} has the name {key!r}, and TFF takes "
                    f"only letters, digits and _.-/ in one. Write {_UNFIT.sub('_', key)!r}."
                )
        return values

    def scalar(self, name: str, value: Any) -> tf.Tensor:
        self.require_plain_keys("metric", {name: 0})
        tensor = tf.cast(self.tensors(f"metric {name}", value), tf.float64)
        if tensor.shape.rank != 0:
            raise ValueError(
                f"{type(self.rule).__name__} reports {name} with shape {tensor.shape}. A metric is "
                "one number: reduce it, or report its parts under several names."
            )
        return tensor


@dataclasses.dataclass(frozen=True)
class _Reporting(Rule):
    """Gives `Selection.report` a client to look at, after all rules have had their turn."""


class RuleChain:
    """A builder's rules, bound to the model of a slicer.

    Attributes:
      bound: The rules, in order, and then any `reporter`.
      reporter: The stand-in under which a selection reports, if it does.
      client_states: The first states of the rules that keep one on clients, by name.
      server_states: Likewise on the server.
    """

    def __init__(
        self, slicer: Slicer, rules: Sequence[Rule] = (), population: CountOrIds | None = None
    ) -> None:
        if not isinstance(rules, list | tuple):
            raise TypeError(f"rules is a {type(rules).__name__}; pass a list, as in rules=[rule].")
        spec, reports = slicer.spec, bool(slicer.chooser and slicer.chooser.has("report"))
        self.seed, self.members = spec.seed, None if population is None else Members(population)
        self.trains_part = some_rule(rules, "trains_part")
        self.presence = Presence(slicer, self.members, self.trains_part)
        self.bound: list[BoundRule] = []
        self.reporter = BoundRule(_Reporting(), SELECTION, spec) if reports else None
        for rule in rules:
            _require_rule(rule)
            taken = [*_TAKEN_NAMES, *[SELECTION] * reports, *(each.name for each in self.bound)]
            names = [rule.name, *(f"{rule.name}_{n}" for n in range(2, len(rules) + 2))]
            self.bound.append(BoundRule(rule, next(n for n in names if n not in taken), spec))
        for at, rule in enumerate(rules):
            rule.check_rules(list(rules[:at]), list(rules[at + 1 :]))
        self.bound += [self.reporter] if self.reporter else []
        self._require_fit(slicer)
        self._spec, self.personal_epochs = spec, _personal_epochs(self.bound)
        self.local = Copies(spec, [variable for each in self.bound for variable in each.local])
        self.local_name = next((f"{each.name}.weights" for each in self.bound if each.local), "")
        statistics = Copies(spec, spec.changeable(spec.variables).statistics)
        # They lie among the clients' states, under these names.
        self.copies = {self.local_name: self.local} if self.local else {}
        for each in self.bound if statistics else ():
            if each.has("personal_statistics"):
                self.copies[f"{each.name}.statistics"] = statistics
        self.client_states = _filled(
            {x.name: x.client_state.template for x in self.bound} | self._copied(spec.variables)
        )
        self.server_states = _filled({x.name: x.server_state.template for x in self.bound})
        if slicer.chooser:
            slicer.chooser.rule_states = self.server_states

    def _require_fit(self, slicer: Slicer) -> None:
        for each in self.bound:
            if each.rule.trains_narrower and not any(map(slicer.narrower, slicer.tiers)):
                raise ValueError(
                    f"The rule {each.name} trains the narrower tiers' models inside a client's, "
                    "and there are none. Use build_submodel_fed_avg with tiers, such as "
                    "keep=[0.25, 1.0], and a selection such as 'static'."
                )
            if not set(map(id, each.local)).isdisjoint(map(id, slicer.by_tier)):
                raise ValueError("A layer cannot be both local and in tier_layers. Choose one.")

    @property
    def act_at_the_server(self) -> bool:
        """Whether the server has hooks to call or metrics to finish, once clients are traced."""
        return self.has("mean") or any(x.tallies or x is self.reporter for x in self.bound)

    def has(self, hook: str) -> bool:
        return any(each.has(hook) for each in self.bound)

    @property
    def is_personal(self) -> bool:
        return bool(self.local) or self.has("personal_weights") or self.has("personal_statistics")

    def evaluated_weights(self, state: Any) -> ModelWeights:
        """The weights in the server's state, as the hooks `evaluated_weights` leave them."""
        trainable, others = state.global_model_weights
        with raw_draws.following(lambda: stream(self.seed, Purpose.RAW_DRAWS_IN_CHOICE)):
            for each in (each for each in self.bound if each.has("evaluated_weights")):
                trainable = each.call("evaluated_weights", each.state_in(state), list(trainable))
        return ModelWeights(trainable, others)

    def client_states_for(self, weights: ModelWeights) -> dict[str, Any]:
        """`client_states`, for a run that starts from these weights."""
        if all(map(np.array_equal, *map(tf.nest.flatten, (weights, self._spec.variables)))):
            return self.client_states
        trainable = list(map(tf.convert_to_tensor, weights.trainable))
        states = {
            x.name: x.alike(
                "client_state",
                x.first_state(x.rule.client_state, trainable),
                x.client_state.template,
            )
            for x in self.bound
        }
        return _filled(states | self._copied(weights))

    @functools.cached_property
    def start_from_weights(self) -> list[BoundRule]:
        """The rules whose first state on the server depends on the weights."""

        def depends(each: BoundRule) -> bool:
            others = [variable + 1 for variable in self._spec.variables.trainable]
            states = each.first_state(each.rule.server_state, others), each.server_state.template
            return not all(map(np.array_equal, *map(tf.nest.flatten, states)))

        return [each for each in self.bound if each.name in self.server_states and depends(each)]

    def restarted(self, state: Any) -> Any:
        """Before round 1, the state with those rules' states made anew from its weights."""
        weights, states = state.global_model_weights.trainable, dict(state.rules)
        for each in self.start_from_weights:
            old, first = states[each.name], each.first_state(each.rule.server_state, weights)
            new = tf.nest.pack_sequence_as(old, tf.nest.flatten(each.tensors("state", first)))
            states[each.name] = chosen(tf.equal(state.next_round, 1), new, old)
        return state._replace(rules=states)

    def _copied(self, weights: ModelWeights) -> dict[str, Any]:
        return {
            name: list(map(tf.convert_to_tensor, copies.among(self._spec.changeable(weights))))
            for name, copies in self.copies.items()
        }


def some_rule(rules: Sequence[Rule], property_name: str) -> bool:
    """Whether a rule has this property. It is asked before `RuleChain` has checked them."""
    return any(isinstance(x, Rule) and getattr(x, property_name) for x in tf.nest.flatten(rules))


def _personal_epochs(rules: list[BoundRule]) -> int:
    asked = {each.rule.personal_epochs() for each in rules if each.has("personal_epochs")} - {0}
    if len(asked) > 1:
        raise ValueError(
            f"The rules tune personal models for {' and '.join(map(str, sorted(asked)))} epochs, "
            "and all get the same batches. Give one number of epochs."
        )
    return int(max(asked, default=0))


def _filled(states: dict[str, Any]) -> dict[str, Any]:
    return {name: state for name, state in sorted(states.items()) if tf.nest.flatten(state)}


def _require_rule(rule: Any) -> None:
    if not isinstance(rule, Rule):
        is_class = isinstance(rule, type) and issubclass(rule, Rule)
        fix = f"Write {rule.__name__}()." if is_class else "Subclass tff_fl.Rule."
        raise TypeError(f"rules holds {rule!r}, which is not an instance of a rule. {fix}")
    subclasses.require_sound(rule, Rule)
