"""Runs blocks of clients on threads of this process. TensorFlow releases Python's lock."""

import concurrent.futures
import contextlib
from collections.abc import Iterator

from tff_fl.runtime import passes, steps
from tff_fl.runtime.cancellation import Cancellation
from tff_fl.runtime.schedule import ClientPass


class ThreadWorkers:
    def __init__(self, threads: concurrent.futures.Executor, count: int) -> None:
        self._threads = threads
        self._count = count

    def count(self) -> int:
        return self._count

    def prepare(
        self, client_pass: ClientPass, shared: steps.Values, cancellation: Cancellation
    ) -> passes.Submit:
        return lambda block: self._threads.submit(
            passes.run_block, client_pass, shared, block, cancellation.child()
        )


@contextlib.contextmanager
def start(count: int) -> Iterator[ThreadWorkers]:
    with concurrent.futures.ThreadPoolExecutor(count, "tff_fl_client") as threads:
        yield ThreadWorkers(threads, count)
