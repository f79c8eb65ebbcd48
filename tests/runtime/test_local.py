"""What `runtime.local()` promises beyond the stock runtime's results."""

import asyncio
import gc
import os
import signal
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.eager import context

from tests.runtime import building
from tests.runtime.building import at_clients, at_server, federated, graph, mapped
from tff_fl import runtime

f32, i32 = np.float32, np.int32


def current_context():
    return tff.framework.get_context_stack().current


def test_leaving_restores_the_context_and_ends_the_threads():
    before, threads = current_context(), set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), runtime.local():
        assert mapped(lambda x: x + 1, i32)([1, 2]) == [2, 3]
        raise ZeroDivisionError
    assert current_context() is before
    assert set(threading.enumerate()) <= threads


def test_it_opens_no_port_and_starts_no_process():
    me = psutil.Process()
    before = set(me.children()), set(me.net_connections())
    with runtime.local():
        assert mapped(lambda x: x + 1, i32)([1]) == [2]
        assert set(me.children()) <= before[0]
        assert set(me.net_connections()) <= before[1]


def test_inside_a_running_event_loop(local):
    async def cell():
        return mapped(lambda x: x + 1, i32)([1])

    assert asyncio.run(cell()) == [2]


@pytest.mark.parametrize("workers", [1, 2, 7])
def test_sums_follow_one_tree_on_any_number_of_workers(workers):
    with runtime.local(workers):
        building.assert_sums_follow_the_tree()


def test_few_clients_run_ahead_of_a_slow_one():
    started, overtaken = [], threading.Event()

    def build(_, position):
        started.append(position)
        if position == 8:
            overtaken.set()
        if position == 0:
            assert overtaken.wait(60)
            started_meanwhile.append(len(started))
        return tf.data.Dataset.from_tensors(position)

    started_meanwhile = []
    with runtime.local(workers=2):
        assert building.sum_of_datasets()(building.deferred(build, None, 16)) == sum(range(16))
    assert started_meanwhile == [9]


def test_clients_run_side_by_side_and_exactly_once():
    barrier, seen = threading.Barrier(2, timeout=30), []

    def visit(_, position):  # Outside a graph, as TensorFlow runs only one of those for each core.
        barrier.wait()
        seen.append(position)
        return tf.data.Dataset.from_tensors(position)

    work = graph(lambda data: data.get_single_element(), tff.SequenceType(i32))

    @federated(at_clients(tff.SequenceType(i32)))
    def several_uses(x):
        y = tff.federated_map(work, x)
        again = tff.federated_zip((y, tff.federated_broadcast(tff.federated_max(y))))
        return y, tff.federated_sum(y), tff.federated_sum(again)

    with runtime.local(workers=2):
        assert several_uses(building.deferred(visit, None, 6)) == (list(range(6)), 15, (15, 30))
    assert sorted(seen) == list(range(6))


def peak_growth(call):
    """The most that this process's memory grows during the call, in MB."""
    me, done = psutil.Process(), threading.Event()
    sizes = [me.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            sizes.append(me.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return result, (max(sizes) - sizes[0]) / 1e6


def test_large_values_are_freed_as_they_are_folded():
    select = graph(lambda s, key: tf.fill([1_000_000], s), f32, i32)
    rows = tff.SequenceType(select.type_signature.result)
    train = graph(lambda r, n: (r.get_single_element() * tf.cast(n, f32), n), rows, i32)

    @federated(at_server(f32), at_clients(tff.TensorType(i32, [1])))
    def one_round(state, keys):
        selected = tff.federated_select(keys, tff.federated_value(0, tff.SERVER), state, select)
        # The selection could run in the pass that counts, and would then be held for the next.
        count = tff.federated_sum(tff.federated_value(1, tff.CLIENTS))
        result = tff.federated_map(train, (selected, tff.federated_broadcast(count)))
        return tff.federated_mean(result[0]), tff.federated_sum(result[1]), result[1]

    with runtime.local(workers=2):
        (mean, total, each), growth = peak_growth(lambda: one_round(0.5, [i32([0])] * 300))
    assert (mean[-1], total, each) == (150, 300 * 300, [300] * 300)
    assert growth < 300  # Holding one value per client would take 1,200.


def test_a_dataset_beyond_the_stock_runtimes_limit(local):
    data = tf.data.Dataset.from_tensors(tf.ones([110 * 2**20], tf.uint8))
    size = graph(
        lambda d: tf.size(d.get_single_element()),
        tff.SequenceType(tff.TensorType(np.uint8, [None])),
    )
    assert size(data) == 110 * 2**20


def test_a_dataset_keeps_its_own_options(local):
    options = tf.data.Options()
    options.autotune.enabled = True
    same = graph(lambda data: data, tff.SequenceType(np.int64))
    assert same(tf.data.Dataset.range(2).with_options(options)).options().autotune.enabled


def test_results_share_no_memory(local):
    @federated(at_server(tff.TensorType(f32, [2])), at_clients(i32))
    def echo(x, _):
        constant = graph(lambda: tf.constant([7.0, 7.0]))
        copy = federated(lambda y: y, x.type_signature.member)
        return x, constant(), tff.federated_map(copy, tff.federated_broadcast(x))

    argument = f32([1, 2])
    same, constant, copies = echo(argument, [0, 0])
    argument[0] = constant[0] = copies[0][0] = -1
    assert same[0] == copies[1][0] == 1
    assert echo(argument, [0])[1][0] == 7


def test_a_graph_cannot_write_to_a_value_that_others_read(local):
    def increment(x):
        variable = tf.Variable(tf.zeros([64]))
        return tf.function(lambda: variable.assign(x).assign_add(tf.ones([64])))() + 0

    vector = tff.TensorType(f32, [64])

    @federated(at_server(vector), at_clients(i32))
    def incremented(x, _):
        return x, tff.federated_map(graph(increment, vector), tff.federated_broadcast(x))

    original, results = incremented(np.zeros(64, f32), [0] * 4)
    np.testing.assert_array_equal(original, 0)
    np.testing.assert_array_equal(results, 1)


def test_graphs_are_unloaded_with_their_computations(local):
    def loaded():
        gc.collect()
        return {n for n in context.context().list_function_names() if n.startswith("tff_fl")}

    before = loaded()
    work = mapped(lambda x: tf.function(lambda: x + 12345)(), i32)
    assert work([1]) == [12346]
    assert loaded() - before
    del work
    assert not loaded() - before


def test_an_error_surfaces_while_earlier_clients_still_run():
    surfaced, waited = threading.Event(), []

    def build(_, position):
        if position == 0:
            waited.append(surfaced.wait(60))
            return tf.data.Dataset.from_tensors(0).repeat()
        return tf.data.Dataset.from_tensors("its data is bad").map(
            lambda text: tf.strings.to_number(text, tf.int32)
        )

    with runtime.local(workers=2):
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"(?s)position 1 of the cohort.*data is bad"
        ):
            building.sum_of_datasets()(building.deferred(build, None, 4))
        surfaced.set()
    assert waited == [True]


@pytest.mark.parametrize("endless_at", ["clients", "server"])
def test_ctrl_c_ends_a_running_graph(endless_at):
    once = threading.Lock()

    def interrupt(n):
        if once.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGINT)
        return n

    def endless(n):
        n = tf.reshape(tf.numpy_function(interrupt, [n], tf.int32), [])
        return tf.while_loop(lambda i: i >= 0, lambda i: [i % 2], [n])

    with runtime.local():  # Leaving it waits for its threads.
        with pytest.raises(KeyboardInterrupt):
            mapped(endless, i32)([0] * 5) if endless_at == "clients" else graph(endless, i32)(0)
        assert mapped(lambda x: x + 1, i32)([0]) == [1]


def test_fields_are_matched_by_name(local):
    difference = graph(lambda pair: pair["a"] - pair["b"], OrderedDict(a=i32, b=i32))
    assert difference({"b": 1, "a": 5}) == 4


Swapped = namedtuple("Swapped", "y x")
BATCHES = tff.SequenceType(OrderedDict(y=i32, x=i32))


@pytest.mark.parametrize(
    ("parameter", "argument", "message"),
    [
        (i32, np.int64(1), "must be int32, and its int64"),
        (i32, 2**31, "must be int32"),
        (i32, 1.5, "must be int32, and its float"),
        (i32, None, "must be int32"),
        (tff.TensorType(f32, [2]), f32([1, 2, 3]), r"float32\[2\], but has shape \[3\]"),
        (OrderedDict(a=i32, b=i32), {"a": 1, "c": 2}, "must have the fields"),
        (OrderedDict(a=i32, b=i32), (1, 2, 3), "must have the 2 fields"),
        (at_clients(i32), 3, "a list with an entry per client"),
        (at_clients(OrderedDict(id=i32)), [(1,), ("a",)], r"argument\[client\]\.id must be int32"),
        ((at_clients(i32), at_clients(i32)), ([1], [1, 2]), "has 2 clients, but"),
        (BATCHES, np.zeros(2), "must be a tf.data.Dataset or a list"),
        (BATCHES, tf.data.Dataset.range(2), "must yield <y=int32,x=int32>, but yields int64"),
        (BATCHES, tf.data.Dataset.from_tensors(Swapped(1, 2)), "fields swapped"),
    ],
)
def test_a_bad_argument_is_named(local, parameter, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        federated(lambda x: x, parameter)(argument)


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_workers(workers):
    with pytest.raises(ValueError, match="positive integer"), runtime.local(workers):
        pass


def test_what_it_cannot_run_is_refused_by_name(local):
    queue_size = graph(lambda: tf.queue.FIFOQueue(1, tf.int32).size())
    with pytest.raises(NotImplementedError, match="FIFOQueueV2"):
        queue_size()


def test_fields_of_unknown_order_are_refused_not_guessed(local):
    make = graph(lambda: tf.data.Dataset.from_tensors(Swapped(1, 2)))
    with pytest.raises(NotImplementedError, match="alphabetical order"):
        federated(lambda: tff.sequence_sum(make()))()
