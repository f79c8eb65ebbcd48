"""`runtime.ray` on a real cluster of two nodes, each with one core."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.runtime import building
from tests.runtime.building import at_clients, federated, graph, mapped
from tests.runtime.comparing import assert_same

pytestmark = pytest.mark.slow


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def cluster():
    command, pipe = [sys.executable, "-m", "tests.runtime.two_nodes"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as owner:
        address = owner.stdout.readline().strip()
        with tff_fl.runtime.ray(address):
            wait_for(lambda: ray.cluster_resources().get("CPU") == 2)
            yield psutil.Process(owner.pid)
        processes = psutil.Process(owner.pid).children(recursive=True)
    wait_for(lambda: not any(map(is_alive, processes)))


def test_two_nodes_give_the_local_runtimes_weights_exactly(cluster):
    process = tff_fl.build_submodel_fed_avg(
        building.dropout_model_fn,
        keep=0.5,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.1),
    )
    clients = list(enumerate(building.client_data([5, 9, 2] * 25)))
    state = process.initialize()
    with tff_fl.runtime.local():
        expected = process.next(state, clients)
    assert sum(node["Alive"] for node in ray.nodes()) == 2
    assert_same(process.next(state, clients), expected)


def _busy_workers(cluster):
    def is_busy(process):
        try:
            return process.cmdline()[:1] == ["ray::run_block"]
        except psutil.NoSuchProcess:
            return False

    return [process for process in cluster.children(recursive=True) if is_busy(process)]


def test_a_round_survives_the_death_of_a_worker(cluster, tmp_path):
    @tf.function
    def square_once_released(x, folder):
        tf.io.write_file(folder + "/started_" + tf.as_string(x), "")
        released = tf.constant(0)
        while released < 1:
            released = tf.size(tf.io.matching_files(folder + "/go"))
        return x * x * released

    work = graph(lambda x, folder: square_once_released(x, folder), np.int32, np.str_)
    total = federated(
        lambda x: tff.federated_sum(tff.federated_map(work, x)), at_clients((np.int32, np.str_))
    )
    busy = []

    def kill_one():
        try:
            wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
            busy.extend((worker, worker.ppid()) for worker in _busy_workers(cluster))
            busy[0][0].kill()
            wait_for(lambda: not is_alive(busy[0][0]))
        finally:
            (tmp_path / "go").touch()

    killer = threading.Thread(target=kill_one)
    killer.start()
    assert total([(i, str(tmp_path)) for i in range(10)]) == 285
    killer.join()
    assert len({node for _, node in busy}) == 2
    assert not is_alive(busy[0][0])


def test_an_error_and_ctrl_c_both_free_the_workers(cluster):
    work = building.endless_or_failing()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)position 1 .*data is bad"):
        work([1, 2, 1])
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        work([1] * 20)
    assert work([0, 0]) == [0, 0]
    wait_for(lambda: not _busy_workers(cluster))


def test_a_private_instance_stays_on_loopback(cluster):
    addresses = [
        ipaddress.ip_address(address.ip.removeprefix("::ffff:"))
        for process in cluster.children(recursive=True)
        if is_alive(process)
        for connection in process.net_connections()
        for address in (connection.laddr, connection.raddr)
        if address
    ]
    assert addresses
    assert all(address.is_loopback for address in addresses)


def test_a_dataset_that_calls_python_is_refused(cluster):
    data = tf.data.Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec([], tf.int32))
    with pytest.raises(ValueError, match="calls Python"):
        mapped(lambda d: d.reduce(0, tf.add), tff.SequenceType(np.int32))([data])


def test_a_second_connection_is_refused_and_the_first_kept(cluster):
    with pytest.raises(RuntimeError, match="already connected"), tff_fl.runtime.ray():
        pass
    assert ray.is_initialized()


@pytest.mark.parametrize("address", ["", "local", "ray://127.0.0.1:1", 6379])
def test_a_bad_address(address):
    with pytest.raises(ValueError, match="host:port"), tff_fl.runtime.ray(address):
        pass
