"""Runs blocks of clients as Ray tasks, which Ray runs again if their worker dies."""

import concurrent.futures
import pickle
import threading
import uuid
import weakref
from typing import Any

import numpy as np
import ray

from tff_fl.runtime import passes, ray_task, steps
from tff_fl.runtime.cancellation import Cancellation
from tff_fl.runtime.schedule import ClientPass

_SECONDS_BETWEEN_CANCELS = 2


class RayWorkers:
    def __init__(self) -> None:
        self._task = ray.remote(num_cpus=1, max_retries=3)(ray_task.run_block)
        self._passes: weakref.WeakKeyDictionary[ClientPass, Any] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._closed = False

    def close(self) -> None:
        """Call it before Ray shuts down: a later `ray.cancel` would start Ray again."""
        with self._lock:
            self._closed = True

    def count(self) -> int:
        return max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def prepare(
        self, client_pass: ClientPass, shared: steps.Values, cancellation: Cancellation
    ) -> passes.Submit:
        if client_pass not in self._passes:
            self._passes[client_pass] = _publish(client_pass)
        common = client_pass.name, self._passes[client_pass], uuid.uuid4().hex, _publish(shared)
        # Only unfinished tasks: a reference keeps its result in Ray's memory.
        running: dict[int, Any] = {}

        def cancel(first: int) -> None:
            with self._lock:
                if self._closed or (task := running.get(first)) is None:
                    return
                ray.cancel(task)
            # A task that is just starting can miss it.
            again = threading.Timer(_SECONDS_BETWEEN_CANCELS, cancel, [first])
            again.daemon = True
            again.start()

        def submit(block: passes.Block) -> "concurrent.futures.Future[passes.BlockResult]":
            cancellation.check()
            outcome: concurrent.futures.Future[passes.BlockResult] = concurrent.futures.Future()
            first = block.first

            def finish(answer: "concurrent.futures.Future[bytes]") -> None:
                del running[first]
                try:
                    result = pickle.loads(answer.result())
                except Exception as error:
                    result = error
                if isinstance(result, Exception):
                    outcome.set_exception(result)
                else:
                    outcome.set_result(result)

            running[first] = task = self._task.remote(*common, pickle.dumps(block))
            task.future().add_done_callback(finish)
            cancellation.also(lambda: cancel(first))
            return outcome

        return submit


def _publish(value: object) -> Any:
    """Ray sends this to a node once. As an array, a task that ignores it pays for no copy."""
    return ray.put(np.frombuffer(pickle.dumps(value), np.uint8))
