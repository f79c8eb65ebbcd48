"""The lifetime of the stock runtime's worker."""

import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from tests.runtime import building
from tff_fl import runtime

pytestmark = pytest.mark.slow


def new_workers(parent, known=()):
    return [p for p in parent.children() if p not in known and p.name() == "worker_binary"]


def test_the_worker_ends_however_the_block_does():
    known = psutil.Process().children()
    with pytest.raises(ZeroDivisionError), runtime.stock():
        assert building.mapped(lambda x: x + 1, np.int32)([1]) == [2]
        (worker,) = new_workers(psutil.Process(), known)
        raise ZeroDivisionError
    assert not worker.is_running()


def test_a_worker_that_dies_in_a_call_gives_an_error():
    known, work = psutil.Process().children(), building.endless_or_failing()
    with runtime.stock():
        assert work([0]) == [0]
        (worker,) = new_workers(psutil.Process(), known)
        threading.Timer(0.3, worker.kill).start()
        with pytest.raises(RuntimeError, match="worker process ended with status -9"):
            work([1])


SCRIPT = """
import tff_fl
with tff_fl.runtime.stock():
    import tensorflow_federated as tff
    print(tff.tensorflow.computation(lambda: 7)(), flush=True)
    input()
"""


def test_the_worker_ends_when_python_is_killed():
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdin=pipe, stdout=pipe) as script:
        assert script.stdout.readline() == b"7\n"
        (worker,) = new_workers(psutil.Process(script.pid))
        script.kill()
        assert script.stdout.read() == b""

    def is_alive():
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive()
