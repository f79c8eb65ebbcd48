"""Makes plain `tf.random` calls in users' code follow the run's seed.

Those functions end in stateful ops, whose draws depend on the process and on the order in which
threads reach them. Within the scopes here, and on this thread only, each such op gives way to its
stateless twin. TensorFlow has no hook for that, so its private functions that make the ops are
wrapped. What cannot be replaced is refused.
"""

import contextlib
import functools
import inspect
import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_v2_func_graphs as control_flow
from tensorflow.python.ops import gen_random_ops

from tff_fl._internal import autograph, seeds

_STATEFUL = re.compile(
    r"Random(Uniform(Int)?|StandardNormal|Gamma|Poisson(V2)?|Shuffle|Crop)|Multinomial"
    r"|(Parameterized)?TruncatedNormal|SampleDistortedBoundingBox(V2)?"
    r"|(Uniform|LogUniform|\w+Unigram)CandidateSampler"
)
_OF_A_GENERATOR = re.compile(r"Rng\w*Skip|Stateful(?!PartitionedCall)\w+")
_FAR_AHEAD = 2**62
_OWN_STATE = "seeded_state"  # TensorFlow names that of any other generator "StateVar".


class _Source:
    """Gives a seed to each draw in the graph that is being traced, or to each eager one."""

    _ENTERS: tuple[type, ...] = (control_flow.CondBranchFuncGraph,)

    def __init__(self, key: Callable[[], tf.Tensor] | None, spares_seeded: bool = False) -> None:
        self.key, self.spares_seeded = key, spares_seeded
        self.graph = _current_graph()
        self._numbers = itertools.count()

    def next_seed(self) -> tf.Tensor:
        assert self.key is not None
        return seeds.extended(self.key(), next(self._numbers))

    def is_in_reach(self) -> bool:
        """Tells whether it may seed a draw here. A user's `tf.function` would outlive it."""
        graph = _current_graph()
        while graph not in (None, self.graph) and (
            isinstance(graph, self._ENTERS) or graph in autograph.FRESH_GRAPHS
        ):
            graph = graph.outer_graph
        return self.key is not None and graph is self.graph


class _CountingSource(_Source):
    """Counts its draws as the graph runs, so that each turn of a loop gets new ones."""

    _ENTERS = (control_flow.ControlFlowFuncGraph,)
    is_aside = has_drawn = False

    @functools.cached_property
    def counters(self) -> tf.Variable:
        """The round, the client, the draws so far, and those made aside."""
        with tf.init_scope():
            return tf.Variable(tf.zeros([4], tf.int64), trainable=False)

    def next_seed(self) -> tf.Tensor:
        assert self.key is not None
        place, self.has_drawn = 2 + self.is_aside, True
        counts = tf.identity(self.counters.assign_add(tf.one_hot(place, 4, dtype=tf.int64)))
        return seeds.extended(self.key(), counts[0], counts[1], counts[place])


class _Thread(threading.local):
    source: _Source | None = None


_thread = _Thread()


def following(
    key: Callable[[], tf.Tensor], spares_seeded: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Has draws in the block follow `key()`, a `seeds.stream`. It refuses those in a traced loop.

    With `spares_seeded`, an op keeps the seed that the user has given it or TensorFlow.
    """
    return _drawing_from(_Source(key, spares_seeded))


def computation() -> contextlib.AbstractContextManager[None]:
    """Surrounds a whole computation's trace. Its draws stay stateful until it calls `start`."""
    return _drawing_from(_CountingSource(None))


def start(seed: int, round_number: tf.Tensor | int, client_id: tf.Tensor | int = -1) -> None:
    """Has the `computation`'s further draws follow this seed, round and client, or the server."""
    if isinstance(source := _thread.source, _CountingSource):
        source.key = lambda: seeds.stream(seed, seeds.Purpose.RAW_DRAWS)
        owner = (tf.cast(each, tf.int64) for each in (round_number, client_id))
        source.counters.assign([*owner, 0, _FAR_AHEAD], read_value=False)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Keeps the `computation`'s draws in the block from changing those that come after it."""
    if not isinstance(source := _thread.source, _CountingSource):
        yield
        return
    before, source.is_aside = source.is_aside, True
    try:
        yield
    finally:
        source.is_aside = before


def own_generator() -> tf.random.Generator:
    """Returns a generator that a `computation` may use, since its maker promises to seed it."""
    state = tf.Variable(tf.zeros([3], tf.int64), trainable=False, name=_OWN_STATE)
    return tf.random.Generator(state=state, alg="philox")


def has_drawn() -> bool:
    """Whether the `computation` has a plain draw so far, or one from a generator, as dropout's."""
    source = _thread.source
    assert isinstance(source, _CountingSource)
    return source.has_drawn or any(_OF_A_GENERATOR.fullmatch(op) for op, _ in _ops(source.graph))


def follows_no_seed(op: str) -> bool:
    """Whether this kind of op gives other numbers in every process."""
    return op == "Timestamp" or bool(_STATEFUL.fullmatch(op))


def _current_graph() -> Any:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def _drawing_from(source: _Source) -> Iterator[None]:
    outer, _thread.source = _thread.source, source
    try:
        yield
    finally:
        _thread.source = outer
    if source.key is not None and source.graph is not None:
        _require_all_seeded(source.graph)


def _require_all_seeded(graph: Any) -> None:
    if any(each.name.endswith("StateVar:0") for each in getattr(graph, "_watched_variables", ())):
        raise ValueError(
            "Your code draws from a tf.random.Generator, which would give every client the same "
            "numbers in every round. Call tf.random.normal and the like, which follow the seed."
        )
    for kind, name in _ops(graph):
        if _STATEFUL.fullmatch(kind):
            raise ValueError(
                f"The op {name} ({kind}) cannot follow the seed, so the run would not repeat. Draw "
                "with tf.random's normal, truncated_normal, uniform, categorical, shuffle, gamma "
                "or poisson, outside any tf.function or SavedModel of your own. Only a model, a "
                "loss and a rule may draw in a tf.while_loop."
            )


def _ops(graph: Any) -> Iterator[tuple[str, str]]:
    """The kind and the name of each op in a graph and in its functions."""
    yield from ((op.type, op.name) for op in graph.get_operations())
    for function in graph._functions.values():
        yield from ((node.op, node.name) for node in function.cached_definition.node_def)


def _shuffled(value: Any, seed: tf.Tensor) -> tf.Tensor:
    value = tf.convert_to_tensor(value)
    if value.shape.rank == 0:
        return value
    order = tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed, dtype=tf.float64))
    return tf.ensure_shape(tf.gather(value, order), value.shape)


def _for_each(shape: Any, parameters: Any) -> tf.Tensor:
    """A stateful op draws `shape` for each parameter, and its twin takes the whole shape."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameters)], 0)


# Each takes the arguments of the function that it stands in for, by name.
_TWINS: dict[str, Callable[..., tf.Tensor]] = {
    "random_standard_normal": tf.raw_ops.StatelessRandomNormal,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormal,
    "random_uniform": tf.raw_ops.StatelessRandomUniform,
    "random_uniform_int": tf.raw_ops.StatelessRandomUniformInt,
    "multinomial": tf.raw_ops.StatelessMultinomial,
    "random_shuffle": _shuffled,
    "random_gamma": lambda shape, alpha, seed: tf.raw_ops.StatelessRandomGammaV2(
        shape=_for_each(shape, alpha), seed=seed, alpha=alpha
    ),
    "random_poisson_v2": lambda shape, rate, dtype, seed: tf.raw_ops.StatelessRandomPoisson(
        shape=_for_each(shape, rate), seed=seed, lam=rate, dtype=dtype
    ),
}


def _replaceable(stateful: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stateful)
    def draw(*args: Any, **kwargs: Any) -> Any:
        source = _thread.source
        if source is None or not source.is_in_reach():
            return stateful(*args, **kwargs)
        given = inspect.signature(stateful).bind(*args, **kwargs).arguments
        given.pop("name", None)
        if any([given.pop("seed", None), given.pop("seed2", None)]) and source.spares_seeded:
            return stateful(*args, **kwargs)
        return twin(**given, seed=source.next_seed())

    return draw


for _name, _twin in _TWINS.items():
    setattr(gen_random_ops, _name, _replaceable(getattr(gen_random_ops, _name), _twin))
