"""Traces users' functions: AutoGraph rewrites them and not ours, and each op's line is noted.

TFF keeps a graph without its stack traces, so an op that fails in a round is known only by name.
"""

import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx, config

from tff_fl._internal.stacks import is_keras_own

# As for Keras. Rewriting would cost seconds, and AutoGraph has no public list of exemptions.
config.CONVERSION_RULES = (config.DoNotConvert("tff_fl"), *config.CONVERSION_RULES)
# Those of `traced`. Unlike a `tf.function`'s, none is used again for another caller.
FRESH_GRAPHS: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has AutoGraph rewrite a user's function, for our code to call while it is being traced."""
    if str(getattr(function, "__module__", "")).startswith("tff_fl."):
        return function
    rewritten = tf.__internal__.autograph.tf_convert(function, ag_ctx.control_status_ctx())
    return _noting_places(rewritten, function)


def traced(function: Callable[..., Any], *specs: Any, **named_specs: Any) -> Any:
    """Traces a concrete function. `tf.function` itself would bury our errors in a stack trace."""

    def with_autograph(*args: Any, **kwargs: Any) -> Any:
        FRESH_GRAPHS.add(tf.compat.v1.get_default_graph())
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
            return converted(function)(*args, **kwargs)

    return tf.function(with_autograph, autograph=False).get_concrete_function(*specs, **named_specs)


_SCOPE = "in."
# {an op's name from its function's scope on, or that scope alone: a file and a line}
_PLACES: dict[str, tuple[str, int]] = {}


def _noting_places(call: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `call`, AutoGraph's rewrite of `function`, to note the line of each op it makes."""
    plain = inspect.unwrap(function if inspect.isroutine(function) else _called_by(function))
    if (
        not hasattr(plain, "__code__")
        or is_keras_own(plain)
        or plain.__module__.startswith("tensorflow")
    ):
        return call
    file = plain.__code__.co_filename
    scope = _SCOPE + re.sub(r"[^\w.]", "", f"{plain.__module__}.{plain.__qualname__}", flags=re.A)

    def noted(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return call(*args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        known = len(graph.get_operations())
        with tf.name_scope(scope) as prefix:
            result = call(*args, **kwargs)
        _PLACES[_from_scope(prefix).rstrip("/")] = file, plain.__code__.co_firstlineno
        for op in graph.get_operations()[known:]:
            if lines := [frame.lineno for frame in op.traceback or () if frame.filename == file]:
                _PLACES.setdefault(_from_scope(op.name), (file, lines[-1]))
        return result

    return noted


def place_of(op_name: str) -> tuple[str, int] | None:
    """Finds an op's file and line. In a branch or a loop, it is that of the `if` or the `for`."""
    parts = _from_scope(op_name).split("/")
    names = ("/".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((_PLACES[name] for name in names if name and name in _PLACES), None)


def _called_by(value: Any) -> Any:
    return value.func if isinstance(value, functools.partial) else type(value).__call__


def _from_scope(name: str) -> str:
    _, scope, rest = f"/{name}".rpartition(f"/{_SCOPE}")
    return _SCOPE + rest if scope else ""
