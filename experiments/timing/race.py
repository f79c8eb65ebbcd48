"""Times contenders in turn, so that all meet the same noise.

Each has its own process, since TensorFlow's settings and peak memory both belong to a process.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from ..cli.command import start_tensorflow
from . import workload
from .contender import Contender

_SETTINGS = ("TF_ENABLE_ONEDNN_OPTS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


class Round(NamedTuple):
    seconds: float
    peak_bytes: int


class Timing(NamedTuple):
    first: float
    later: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.later)


def race(contenders: Sequence[Contender], turns: int) -> list[Timing]:
    """A contender with n times the usual cohort runs in every nth turn."""
    with started(contenders) as runners:
        rounds = [[run()] for run in runners]
        for turn in range(turns):
            for contender, run, own in zip(contenders, runners, rounds, strict=True):
                if turn % max(contender.clients // workload.CLIENTS, 1) == 0:
                    own.append(run())
    return [
        Timing(first.seconds, [each.seconds for each in later], later[-1].peak_bytes)
        for first, *later in rounds
    ]


@contextlib.contextmanager
def started(contenders: Sequence[Contender]) -> Iterator[list[Callable[[], Round]]]:
    """A function for each contender that runs one round, once all are built and idle."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pipes = []
        for contender in contenders:
            ours, theirs = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(contender, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            pipes.append(stack.enter_context(ours))

        def runner(contender: Contender, pipe: Connection) -> Callable[[], Round]:
            def answer() -> Round:
                try:
                    return pipe.recv()
                except EOFError:
                    raise RuntimeError(
                        f"The process of {contender} ended. With no error above, memory ran out."
                    ) from None

            def run() -> Round:
                pipe.send(None)
                return answer()

            answer()
            return run

        yield list(map(runner, contenders, pipes))


def _serve(contender: Contender, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this.
    for name in _SETTINGS:
        os.environ.pop(name, None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if contender.settings == "onednn":
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    elif contender.settings == "configured":
        start_tensorflow()
    from .rounds import rounds

    with rounds(contender) as one_round, contextlib.suppress(EOFError, BrokenPipeError):
        pipe.send(None)
        while True:
            pipe.recv()
            start = time.perf_counter()
            one_round()
            pipe.send(Round(time.perf_counter() - start, _peak_bytes()))


def _peak_bytes() -> int:
    """The sum of the peaks of this process and of the stock runtime's worker."""
    me = psutil.Process()
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in [me, *me.children()])
    return 1024 * sum(int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text))
