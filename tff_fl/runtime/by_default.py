"""Runs computations on `local()` where nobody chose a runtime, in place of TFF's default context.

`import tff_fl` loads this module, so it imports TFF only inside its functions.
"""

import contextlib
import contextvars
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tff_fl import runtime
from tff_fl.runtime.machine import require_worker, worker_obstacle

if TYPE_CHECKING:
    import tensorflow_federated as tff

_CALLS: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def noting_calls() -> "Iterator[list[tuple[tff.Computation, Any]]]":
    """Lists the calls of our computations within it, each with its packed argument."""
    calls: list[Any] = []
    token = _CALLS.set(calls)
    try:
        yield calls
    finally:
        _CALLS.reset(token)


def by_default_local(
    computation: "tff.Computation", prepare: Callable[[Any], Any] = lambda argument: argument
) -> "tff.Computation":
    """Has each call of one of our computations run in a block of `runtime.local_by_default`.

    The worker of TFF's default context would listen on every interface. `prepare` may change a
    call's packed argument.
    """
    import tensorflow_federated as tff

    from tff_fl._internal import private_api

    def invoke(comp: tff.Computation, arg: Any) -> Any:
        arg = prepare(arg)
        if (calls := _CALLS.get()) is not None:
            calls.append((comp, arg))
        with runtime.local_by_default():
            return tff.framework.get_context_stack().current.invoke(comp, arg)

    private_api.call_through(computation, types.SimpleNamespace(invoke=invoke))
    return computation


def do_without_worker() -> None:
    """Has TFF's default context hand its calls to `local()`, where TFF's worker cannot run.

    Programs often make that context anew, so the change is to its class. TFF has just been
    imported, perhaps by a module of ours that is still loading, so those are imported at a call.
    """
    if not worker_obstacle():
        return
    import tensorflow_federated as tff

    tffs_own = tff.framework.SyncExecutionContext.invoke

    def invoke(context: Any, comp: Any, arg: Any) -> Any:
        from tff_fl._internal import private_api

        stack = tff.framework.get_context_stack()
        if context is stack.current and private_api.no_context_was_chosen():
            with runtime.local():
                return stack.current.invoke(comp, arg)
        if private_api.starts_stock_worker(context):
            require_worker()
        return tffs_own(context, comp, arg)

    tff.framework.SyncExecutionContext.invoke = invoke
