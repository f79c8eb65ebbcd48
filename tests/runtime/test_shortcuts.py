"""Fused graphs and those on one thread give what the plain ones do."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.framework import op_def_registry

import tff_fl
from tests.algorithms import problems
from tests.runtime.building import at_clients, at_server, federated, graph
from tff_fl._internal.alignment import aligned_empty
from tff_fl.runtime import compiler, context, graph_import, one_thread, schedule, settings, steps


def select_one(unwrap):
    pick = graph(
        lambda table, key: {"a": table[key], "b": -key}, tff.TensorType(np.float32, [3]), np.int32
    )
    read = graph(unwrap, tff.SequenceType(pick.type_signature.result))

    @federated(
        at_server(tff.TensorType(np.float32, [3])), at_clients(tff.TensorType(np.int32, [1]))
    )
    def select(table, keys):
        bound = tff.federated_value(np.int32(2), tff.SERVER)
        return tff.federated_map(read, tff.federated_select(keys, bound, table, pick))

    return select


def test_a_round_is_one_graph_a_client_and_equals_the_plain_steps(local, monkeypatch):
    process = tff_fl.build_submodel_fed_avg(
        problems.mlp_fn, keep=[0.5, 1.0], client_optimizer=tff.learning.optimizers.build_sgdm(0.1)
    )
    stages = schedule.schedule(compiler.flatten(process.next, []))
    (client_pass,) = [stage.client_pass for stage in stages if stage.client_pass]
    (work,), (fold,) = client_pass.steps, client_pass.folds
    assert isinstance(work, steps.CallGraph) and len(fold.accumulate.steps) == 1

    start, clients = process.initialize(), problems.cohort(dict(enumerate([5, 9, 0, 14] * 5)))
    quick = process.next(start, clients)
    monkeypatch.setattr(schedule, "fused", lambda given, needed: tuple(given))
    monkeypatch.setattr(schedule, "one_fold", tuple)
    monkeypatch.setattr(one_thread, "prepare", lambda functions: 0)
    monkeypatch.setattr(compiler.graph_import, "unwrapped_positions", lambda computation: None)
    monkeypatch.setattr(context, "_PROGRAMS", {})
    plain = process.next(start, clients)
    problems.assert_close(tf.nest.flatten(quick), tf.nest.flatten(plain))


@pytest.mark.parametrize(
    ("unwrap", "expected"),
    [
        (lambda data: tuple(map(data.get_single_element().get, "ba")), [(-2, 7.0), (0, 5.0)]),
        (lambda data: data.get_single_element()["a"] + 1, [8.0, 6.0]),
        (lambda data: data.map(lambda pair: 2 * pair["a"]).get_single_element(), [14.0, 10.0]),
    ],
)
def test_a_selection_of_one_key_gives_its_element_and_checks_the_key(local, unwrap, expected):
    select = select_one(unwrap)
    assert select([5.0, 6.0, 7.0], [[2], [0]]) == expected
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="from 0 to max_key"):
        select([5.0, 6.0, 7.0], [[0], [-1]])


@pytest.mark.parametrize("depth", [settings.THREADS_PER_GRAPH - 1, 9])
@pytest.mark.slow
def test_many_clients_deep_in_branches_never_wait_for_one_another(depth):
    def nested(data, number, level):
        if level == 0:
            return data.reduce(np.int64(0), tf.add)
        return tf.cond(number >= 0, lambda: nested(data, number, level - 1), lambda: np.int64(-1))

    @tff_fl.rounds.local_computation(tff.SequenceType(np.int64), np.int32)
    def work(data, number):
        return nested(data, number, depth)

    total = federated(
        lambda data, numbers: tff.federated_sum(tff.federated_map(work, (data, numbers))),
        at_clients(tff.SequenceType(np.int64)),
        at_clients(np.int32),
    )
    data = tf.data.Dataset.range(50).map(lambda i: tf.cond(i > 0, lambda: 2 * i, lambda: i))
    with tff_fl.runtime.local(40):
        assert total([data] * 80, [1] * 80) == 80 * 50 * 49


def test_no_result_shares_memory_with_the_callers_arrays(local):
    vector = tff.TensorType(np.float32, [2**15])
    given = graph(lambda x: x + 1, vector)(np.zeros(2**15, np.float32))
    same = graph(lambda x: x, vector)(given)
    dataset = graph(lambda x: tf.data.Dataset.from_tensors(x), vector)(given)
    given[:] = 5
    assert set(same) == set(dataset.get_single_element().numpy()) == {1}


def test_a_list_of_arrays_is_a_sequence_of_their_values(local):
    vector = tff.TensorType(np.float32, [64])
    vectors, add = tff.SequenceType(vector), graph(lambda a, b: a + b, vector, vector)
    given = aligned_empty((64,), np.float32)
    given[:] = 1
    dataset = federated(lambda data: data, vectors)([given])
    total = federated(lambda data, zero: tff.sequence_reduce(data, zero, add), vectors, vector)
    assert set(total([given, given], given)) == {3}
    given[:] = 5
    assert set(dataset.get_single_element().numpy()) == {1}


def then_second_result(first, second):
    first, second = graph(first, np.float32), graph(second, np.float32)
    return federated(
        lambda x: tff.federated_map(second, tff.federated_map(first, x)[1]), at_clients(np.float32)
    )


def test_an_assertion_holds_although_its_result_is_unused(local):
    def checked(x):
        with tf.control_dependencies([tf.Assert(x > 0, ["not positive"])]):
            positive = tf.identity(x)
        return positive, 2 * x

    both = then_second_result(checked, lambda x: x + 1)
    assert both([1.0]) == [3.0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        both([1.0, -1.0])


def test_a_graph_reads_the_file_that_the_one_before_it_wrote(local, tmp_path):
    path = tmp_path / "note"
    path.write_text("0")

    def write(x):
        with tf.control_dependencies([tf.io.write_file(str(path), tf.as_string(x + 1))]):
            written = tf.identity(x)
        return written, x

    both = then_second_result(write, lambda x: x + tf.strings.to_number(tf.io.read_file(str(path))))
    assert both([1.0]) == [3.0]


def test_a_function_for_xla_may_multiply_matrices(local):
    square = tf.function(lambda x: x @ x, jit_compile=True)
    work = tff_fl.rounds.local_computation(tff.TensorType(np.float32, [2, 2]))(lambda x: square(x))
    given = np.float32([[1, 2], [3, 4]])
    np.testing.assert_array_equal(work(given), given @ given)


TABLES = [np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(30).reshape(5, 6)]


def rows_and_columns(tables, key):
    return [tf.gather(tables[0], tf.minimum(key, 4)), tf.gather(tables[1], key, axis=1)]


def whole_batch(data):
    return data.batch(3, drop_remainder=True).get_single_element()


@pytest.mark.parametrize(
    ("select_fn", "read", "trace", "is_one_gather"),
    [
        (rows_and_columns, whole_batch, graph, True),
        (rows_and_columns, whole_batch, lambda f, *t: tff_fl.rounds.local_computation(*t)(f), True),
        (rows_and_columns, lambda data: whole_batch(data.map(lambda a, b: (-a, b))), graph, False),
        (rows_and_columns, lambda d: d.batch(2, True).get_single_element(), graph, False),
        (lambda t, key: [t[0][key], tf.gather(t[1], 5 - key, axis=1)], whole_batch, graph, False),
    ],
)
def test_many_keys_are_one_gather_where_that_is_sure(
    local, monkeypatch, select_fn, read, trace, is_one_gather
):
    types = tuple(tff.TensorType(table.dtype, table.shape) for table in TABLES)
    pick = trace(lambda tables, key: tuple(select_fn(tables, key)), types, np.int32)
    sequence = tff.SequenceType(pick.type_signature.result)
    both = trace(lambda a, n, b: (read(a), n, read(b)), sequence, np.int32, sequence)

    @federated(at_server(types), at_clients(tff.TensorType(np.int32, [3])), at_clients(np.int32))
    def select(tables, keys, numbers):
        bound = tff.federated_value(np.int32(5), tff.SERVER)
        first, second = (tff.federated_select(keys, bound, tables, pick) for _ in range(2))
        return tff.federated_map(both, (first, numbers, second))

    kinds = {type(step) for step in compiler.flatten(select, []).steps}
    assert (steps.Select not in kinds) == is_one_gather
    given = TABLES, [[5, 0, 2], [1, 1, 3]], [7, 8]
    quick = select(*given)
    for key in -1, 6:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="to max_key"):
            select(TABLES, [[0, 1, 2], [0, key, 2]], [7, 8])
    monkeypatch.setattr(compiler.stacked_select, "of_all_keys", lambda select: None)
    monkeypatch.setattr(context, "_PROGRAMS", {})
    np.testing.assert_equal(quick, select(*given))


@pytest.mark.parametrize("rows", [[], [1]])
def test_a_table_with_new_rows_is_returned_without_a_copy_and_shares_no_memory(local, rows):
    def changed(table, places):
        def update():
            return tf.tensor_scatter_nd_update(table, places[:, None], tf.gather(table, places) + 1)

        return update(), update()

    types = tff.TensorType(np.float32, [4, 64]), tff.TensorType(np.int32, [None])
    both = graph(changed, *types)
    thrice = federated(lambda a, b: (lambda x: (x[0], x[0], x[1]))(both(a, b)), *types)
    given = aligned_empty((4, 64), np.float32)
    given[:] = 0
    results = thrice(given, np.int32(rows))
    assert [result.sum() for result in results] == [64 * len(rows)] * 3
    assert not (rows and results[0].flags.owndata)
    for one, other in itertools.combinations([given, *results], 2):
        assert not np.shares_memory(one, other)


def test_a_private_table_has_only_the_attributes_that_tensorflow_defines_for_it():
    def look_up(word):
        names = tf.lookup.KeyValueTensorInitializer(["a"], [1])
        return tf.lookup.StaticHashTable(names, -1).lookup(word)

    proto = tff.framework.serialize_computation(graph(look_up, np.str_)).tensorflow
    nodes = graph_import.to_functions(proto, "f")[-1].node_def
    (table,) = (node for node in nodes if node.op == "AnonymousHashTable")
    defined = {attribute.name for attribute in op_def_registry.get(table.op).attr}
    assert {name for name in table.attr if not name.startswith("_")} == defined
