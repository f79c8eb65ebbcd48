"""Runs a `Selection` on a model's groups of units, and checks what a user's one gives."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
import tensorflow as tf

from tff_fl import selections
from tff_fl._internal import autograph, raw_draws, subclasses
from tff_fl._internal.choices import SELECTIONS
from tff_fl._internal.seeds import Purpose, stream
from tff_fl._internal.tensors import eagerly, ops_behind
from tff_fl.selections.base import ByGroup, Cohort, Selection, SelectionContext
from tff_fl.slicing import axes
from tff_fl.slicing.axes import Axis, Chain, Product, Units
from tff_fl.slicing.layout import Layout

ChoosingFunction: TypeAlias = Callable[[SelectionContext], Mapping[str, Any]]
SelectionLike: TypeAlias = str | Selection | ChoosingFunction
BUILT_IN: dict[str, Selection] = {name: getattr(selections, name.title())() for name in SELECTIONS}
_VARYING = ("round", "client_id", "weights", "state", "share", "rule_states")


@dataclasses.dataclass(frozen=True)
class _Function(Selection):
    function: ChoosingFunction

    def choose(self, context: SelectionContext) -> Mapping[str, Any]:
        is_traced = not tf.executing_eagerly()
        return (autograph.converted(self.function) if is_traced else self.function)(context)


class _RuleStates(dict[str, Any]):
    """The rules' states by name, which explains a name that it lacks."""

    def __missing__(self, name: str) -> NoReturn:
        fix = "Give the selection and the rule to build_submodel_fed_avg."
        raise KeyError(
            f"The selection reads the state of the rule {name!r}, and no such rule keeps one on "
            f"the server. {f'Use one of {list(self)}.' if self else fix}"
        )


def as_selection(given: SelectionLike) -> Selection:
    """The object that a builder's `selection` stands for."""
    if isinstance(given, type) and issubclass(given, Selection):
        raise TypeError(f"selection is a class, not an instance. Write {given.__name__}().")
    if isinstance(given, _Function):
        return given
    if isinstance(given, Selection):
        subclasses.require_sound(given, Selection)
        has = functools.partial(subclasses.overrides, given, Selection)
        if has("report") != has("observe"):
            raise TypeError(
                f"{type(given).__name__} has only one of report and observe. Clients send what "
                "report returns, and the server reads it in observe, so give it both."
            )
        return given
    if callable(given):
        return _Function(cast(ChoosingFunction, given))
    if not isinstance(given, str) or given not in BUILT_IN:
        raise ValueError(
            f"Unknown selection {given!r}. Use one of {', '.join(SELECTIONS)}, a tff_fl.Selection, "
            "or a function of a SelectionContext."
        )
    return BUILT_IN[given]


class Chooser:
    """A selection, bound to a model's layout, a seed and the tiers' sizes.

    Attributes:
      widths: The full size of each group that some tier cuts.
      first_state: What the selection keeps on the server before round 1.
      rule_states: The rules' first states on the server, for `choose` to read.
    """

    def __init__(
        self, given: SelectionLike, layout: Layout, tiers: Sequence[Mapping[str, int]], seed: int
    ) -> None:
        self.selection = as_selection(given)
        if not self.has("choose"):
            kind = type(self.selection).__name__
            raise TypeError(f"{kind} lacks the method choose(context). Add it.")
        self.tiers, self._layout, self._seed = tiers, layout, seed
        self.is_built_in = type(self.selection) in map(type, BUILT_IN.values())
        groups = sorted({group for kept in tiers for group in kept})
        self.widths = {group: axes.length(layout.groups[group]) for group in groups}
        with raw_draws.following(lambda: stream(seed, Purpose.RAW_DRAWS_AT_START)):
            first = self.selection.server_state(dict(self.widths))
        self.first_state = subclasses.as_tensors(self.selection, "server_state", first)
        self.rule_states: Mapping[str, Any] = {}

    def has(self, hook: str) -> bool:
        return subclasses.overrides(self.selection, Selection, hook)

    @property
    def keeps_state(self) -> bool:
        return bool(tf.nest.flatten(self.first_state))

    def state_from(self, flat: Any) -> Any:
        """The state in its own containers. TFF carries it flat, since groups' names have colons."""
        return tf.nest.pack_sequence_as(self.first_state, tf.nest.flatten(flat))

    def fields_read(self) -> dict[str, Any]:
        """The fields of the server's state that the choice needs, with their first values."""
        own = {"selection": tf.nest.flatten(self.first_state)} if self.keeps_state else {}
        reads_rules = self.rule_states and "rule_states" in self.reads
        return own | ({"rules": self.rule_states} if reads_rules else {})

    def context_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments for `choose`, from the values of `fields_read`."""
        forms = {
            "selection": ("state", self.first_state),
            "rules": ("rule_states", self.rule_states),
        }
        return {
            name: tf.nest.pack_sequence_as(form, _tensors_in(fields[field]))
            for field, (name, form) in forms.items()
            if field in fields
        }

    def for_cohort(self, number: Any, ids: tf.Tensor, tiers: tf.Tensor, state: Any) -> Any:
        """The shares of the clients with these ascending ids and tiers, and the next state."""
        if not (self.has("for_cohort") and self.widths):
            return (), state
        kept = {
            group: tf.gather([own.get(group, width) for own in self.tiers], tiers)
            for group, width in self.widths.items()
        }
        cohort = Cohort(self._seed, number, ids, dict(self.widths), kept, state)
        result = self._called(self.selection.for_cohort, number)(cohort)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                f"{type(self.selection).__name__}.for_cohort must return two things: tensors with "
                "a row for each client, and the next state."
            )
        shares = subclasses.as_tensors(self.selection, "result of for_cohort", result[0])
        message = ["Every tensor that for_cohort shares out needs a row for each of cohort.ids."]
        for share in () if self.is_built_in else tf.nest.flatten(shares):
            tf.Assert(tf.reduce_all(tf.equal(tf.shape(share)[:1], tf.size(ids))), message)
        return shares, self._as_state("for_cohort", result[1])

    def unit_norms(self, group: str, weights: Sequence[Any]) -> tf.Tensor:
        """Each unit's float64 L2 norm of its kernel and bias entries in the group's layers."""
        layout, run = self._layout, self._layout.groups[group]
        squares = tf.zeros([run.size], tf.float64)
        for position, number in layout.unit_axes.items():
            weight = layout.weights[position]
            if run in axes.runs(weight[number]) and (values := weights[position]) is not None:
                if values.dtype.size < tf.float32.size:
                    values = tf.cast(values, tf.float32)  # Squares overflow in half precision.
                others = [other for other in range(len(weight)) if other != number]
                along_axis = tf.cast(tf.reduce_sum(tf.square(values), others), tf.float64)
                units = _unit_at_each_position(weight[number], run)
                squares += tf.math.unsorted_segment_sum(along_axis, units, run.size)
        return tf.sqrt(squares)

    def observe(self, number: tf.Tensor, state: Any, totals: ByGroup, holders: ByGroup) -> Any:
        observed = self._called(self.selection.observe, number)(state, totals, holders)
        return self._as_state("observe", observed)

    def choose(self, tier: int, **given: Any) -> ByGroup:
        """A client's units in each group that its tier cuts.

        `given` are the context's varying fields. Without `share`, the client is alone in its round.
        """
        given = {"state": self.first_state} | given
        if not self.tiers[tier]:
            return {}
        if self.is_built_in or tf.executing_eagerly():
            return self._chosen(tier, given)
        # Under a v1 graph, as in TFF, `==` on tensors is plain False. A new thread is outside it.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            choose = functools.partial(self._chosen, tier)
            traced = thread.submit(autograph.traced, lambda x: choose(x), _specs(given)).result()
        return traced(given)

    @functools.cached_property
    def reads(self) -> frozenset[str]:
        """The varying fields of the context on which the choice depends, as its graph shows."""
        found: set[str] = set()

        def trace(given: dict[str, Any]) -> None:
            contexts = (self._context(t, given) for t, kept in enumerate(self.tiers) if kept)
            chosen = [dict(self._asked(context)) for context in contexts]
            seen = ops_behind(filter(tf.is_tensor, tf.nest.flatten(chosen)))
            found.update(n for n in given if any(x.op in seen for x in tf.nest.flatten(given[n])))
            if any(op.op_def.is_stateful for op in seen):  # It may give anything.
                found.add("round")

        if self.has("for_cohort"):  # Its shares may depend on anything.
            return frozenset(_VARYING) - ({"rule_states"} if self.is_built_in else set())
        counter, model = tf.TensorSpec([], tf.int32), self._layout.recipe.source
        specs = _specs({"state": self.first_state, "rule_states": dict(self.rule_states)})
        specs |= {"round": counter, "client_id": counter, "share": ()}
        with eagerly():
            autograph.traced(trace, specs | {"weights": _specs(list(model.weights))})
        return frozenset(found)

    def _chosen(self, tier: int, given: dict[str, Any]) -> ByGroup:
        if "share" not in given:
            alone = given["client_id"][tf.newaxis], tf.constant([tier])
            shares, state = self.for_cohort(given["round"], *alone, given["state"])
            given = given | {"state": state, "share": tf.nest.map_structure(lambda s: s[0], shares)}
        context = self._context(tier, given)
        chosen = self._asked(context)
        return dict(chosen) if self.is_built_in else _checked(chosen, context)

    def _asked(self, context: SelectionContext) -> Mapping[str, Any]:
        chosen = self._called(self.selection.choose, context.round, context.client_id)(context)
        if not isinstance(chosen, Mapping) or set(chosen) != set(context.kept):
            got = list(chosen) if isinstance(chosen, Mapping) else type(chosen).__name__
            raise ValueError(
                f"A selection must return a dict of indices for the groups {list(context.kept)}, "
                f"and returned {got}."
            )
        return chosen

    def _context(self, tier: int, given: dict[str, Any]) -> SelectionContext:
        kept = dict(sorted(self.tiers[tier].items()))
        # States that were not given do not decide the choice, though the code may look at them.
        given = given | {"rule_states": _RuleStates(given.get("rule_states", self.rule_states))}
        return SelectionContext(
            seed=self._seed,
            widths={group: self.widths[group] for group in kept},
            kept=kept,
            tiers=self.tiers,
            unit_norms=lambda weights: {group: self.unit_norms(group, weights) for group in kept},
            **given,
        )

    def _called(self, hook: Callable[..., Any], *moment: Any) -> Callable[..., Any]:
        """A hook whose plain draws follow from the seed and the `moment`."""

        def call(*arguments: Any) -> Any:
            key = functools.partial(stream, self._seed, Purpose.RAW_DRAWS_IN_CHOICE, *moment)
            with raw_draws.following(key):
                return (hook if tf.executing_eagerly() else autograph.converted(hook))(*arguments)

        return hook if self.is_built_in else call

    def _as_state(self, hook: str, state: Any) -> Any:
        what = f"The state from {type(self.selection).__name__}.{hook}"
        fix = "Give it a first value in server_state."
        return subclasses.in_form_of(self.first_state, state, what, fix)


def _tensors_in(values: Any) -> list[tf.Tensor]:
    return list(map(tf.convert_to_tensor, tf.nest.flatten(values)))


def _specs(tensors: Any) -> Any:
    return tf.nest.map_structure(
        lambda tensor: None if tensor is None else tf.TensorSpec(tensor.shape, tensor.dtype),
        tensors,
    )


def as_index_vector(group: str, indices: Any, width: int) -> tf.Tensor:
    """`indices` as a tensor, with every check that is possible before a graph runs."""
    vector = tf.convert_to_tensor(indices, dtype_hint=tf.int64 if _is_empty(indices) else None)
    if not vector.dtype.is_integer or vector.shape.rank not in (1, None):
        raise ValueError(
            f"The indices of '{group}' must be a vector of integers, and are "
            f"{vector.dtype.name} of shape {vector.shape}."
        )
    known = tf.get_static_value(vector)
    if known is not None:
        outside = known[(known < 0) | (known >= width)]
        units, times = np.unique(known, return_counts=True)
        if outside.size or (times > 1).any():
            fault = (
                f"{outside[0]} is out of range"
                if outside.size
                else f"{units[times > 1][0]} is repeated"
            )
            raise ValueError(
                f"The indices of '{group}' must be distinct and from 0 to {width - 1}, but {fault}."
            )
    return vector if vector.shape.rank == 1 else tf.ensure_shape(vector, [None])


def _is_empty(indices: Any) -> bool:
    return isinstance(indices, Sequence) and not indices


def _checked(chosen: Mapping[str, Any], context: SelectionContext) -> ByGroup:
    return {
        group: _checked_vector(group, chosen[group], context.widths[group], count)
        for group, count in context.kept.items()
    }


def _checked_vector(group: str, indices: Any, width: int, count: int) -> tf.Tensor:
    vector = tf.cast(as_index_vector(group, indices, width), tf.int64)
    demand = f"The selection must give '{group}' {count} distinct indices from 0 to {width - 1}"
    if vector.shape[0] not in (None, count):
        raise ValueError(f"{demand}, and gave {vector.shape[0]}.")
    if not tf.executing_eagerly():
        valid = tf.reduce_all(
            [
                tf.equal(tf.size(vector), count),
                tf.equal(tf.size(tf.unique(vector).y), count),
                tf.reduce_all((vector >= 0) & (vector < width)),
            ]
        )
        # Unlike an assertion, this check has a result for the indices to depend on, so no
        # pruning of the graph can drop it.
        zero = tf.debugging.check_numerics(tf.where(valid, 0.0, np.nan), demand)
        vector += tf.cast(zero, tf.int64)
    return tf.ensure_shape(tf.cast(vector, tf.int32), [count])


def _unit_at_each_position(axis: Axis, run: Units) -> np.ndarray:
    """Positions that belong to other groups get -1, which a segment sum drops."""
    if isinstance(axis, Chain):
        return np.concatenate([_unit_at_each_position(part, run) for part in axis.parts])
    if isinstance(axis, Product):
        grids = np.meshgrid(*(_unit_at_each_position(p, run) for p in axis.parts), indexing="ij")
        return np.max(grids, axis=0).ravel()
    return np.arange(axes.length(axis)) if axis is run else np.full(axes.length(axis), -1)
