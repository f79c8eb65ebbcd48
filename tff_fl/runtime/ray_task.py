"""What a Ray worker runs. Its arguments are pickles, as TensorFlow must be configured first."""

import concurrent.futures
import pickle
from typing import Any

import cachetools  # type: ignore[import-untyped]

from tff_fl.runtime.settings import configure_tensorflow

_PASSES = cachetools.LRUCache(16)
_SHARED = cachetools.LRUCache(1)
_THREAD = concurrent.futures.ThreadPoolExecutor(1, "tff_fl_client")


def run_block(pass_name: str, client_pass: Any, call_name: str, shared: Any, block: bytes) -> bytes:
    """Returns the pickled result, or the client's error, which Ray would wrap in a traceback.

    `client_pass` and `shared` are views of the node's shared memory, each read only once.
    """
    # Ray cancels by interrupting this thread, which an import could swallow or be broken by.
    arguments = _THREAD.submit(_load, pass_name, client_pass, call_name, shared, block).result()
    import tensorflow as tf

    from tff_fl.runtime import cancellation, passes

    try:
        result = cancellation.interruptibly(
            _THREAD, lambda stop: passes.run_block(*arguments, stop)
        )
    except (tf.errors.OpError, ValueError, NotImplementedError) as error:
        return pickle.dumps(error)
    return pickle.dumps(result)


def _load(
    pass_name: str, client_pass: Any, call_name: str, shared: Any, block: bytes
) -> tuple[Any, Any, Any]:
    if not _PASSES:
        configure_tensorflow()
    if pass_name not in _PASSES:
        _PASSES[pass_name] = pickle.loads(client_pass)
    if call_name not in _SHARED:
        _SHARED.clear()
        _SHARED[call_name] = pickle.loads(shared)
    return _PASSES[pass_name], _SHARED[call_name], pickle.loads(block)
