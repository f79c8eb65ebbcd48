"""One suite for the three runtimes: against NumPy, or else against the stock runtime."""

import functools
from collections import OrderedDict
from typing import NamedTuple

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.runtime import building, generated
from tests.runtime.building import at_clients, at_server, federated, graph, mapped
from tests.runtime.comparing import assert_same

f32, i32, i64 = np.float32, np.int32, np.int64
RAY, STOCK = (pytest.param(name, marks=pytest.mark.slow) for name in ("ray", "stock"))


@pytest.fixture(scope="module", autouse=True, params=["local", RAY, STOCK])
def runtime(request):
    with getattr(tff_fl.runtime, request.param)():
        yield request.param


# For what the stock runtime refuses or gets wrong, and for comparisons with it. Pytest groups tests
# by position in these lists, so with equal positions each runtime starts once.
ours_only = pytest.mark.parametrize("runtime", ["local", RAY], indirect=True)


class Pair(NamedTuple):
    second: object
    first: object


@attrs.define
class Record:
    name: object
    parts: object


def test_sum_mean_min_and_max():
    @federated(at_clients(tff.TensorType(f32, [2])), at_clients(f32))
    def statistics(x, weight):
        return OrderedDict(
            sum=tff.federated_sum(x),
            mean=tff.federated_mean(x),
            weighted=tff.federated_mean(x, weight),
            min=tff.federated_min(x),
            max=tff.federated_max(x),
        )

    rng = np.random.default_rng(0)
    for size in 3, 1, 131, 2:
        x, weight = rng.normal(size=(size, 2)).astype(f32), rng.random(size, f32)
        expected = OrderedDict(
            sum=x.sum(0),
            mean=x.mean(0),
            weighted=np.average(x, 0, weight),
            min=x.min(0),
            max=x.max(0),
        )
        assert_same(statistics(list(x), list(weight)), expected, 1e-5)


def test_broadcast_zip_value_and_eval():
    seven = graph(lambda: tf.constant(7))

    @federated(at_server(i32), at_clients(i32))
    def placed(s, x):
        return (
            tff.federated_broadcast(s),
            tff.federated_zip((tff.federated_broadcast(s), x)),
            tff.federated_zip(OrderedDict(b=s, a=tff.federated_eval(seven, tff.SERVER))),
            tff.federated_eval(seven, tff.CLIENTS),
            tff.federated_sum(tff.federated_value(2.5, tff.CLIENTS)),
        )

    zipped = [(i32(5), i32(1)), (i32(5), i32(2))]
    expected = (i32(5), zipped, OrderedDict(b=i32(5), a=i32(7)), [i32(7)] * 2, f32(5))
    assert_same(placed(5, [1, 2]), expected)


def test_no_clients():
    total = federated(lambda x: tff.federated_sum(x), at_clients(f32))
    assert_same(total([]), f32(0))
    count = federated(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
    assert_same(count(), i32(0))


@ours_only
def test_no_clients_give_an_empty_list():
    assert mapped(lambda x: x + 1, i32)([]) == []


@pytest.mark.parametrize("size", [0, 1, 5, 150])
def test_aggregate_keeps_the_order_of_clients(size):
    vector = tff.TensorType(i32, [None])
    append = graph(lambda xs, x: tf.concat([xs, [x]], 0), vector, i32)
    join = graph(lambda a, b: tf.concat([a, b], 0), vector, vector)
    report = graph(lambda xs: -xs, vector)

    @federated(at_clients(i32))
    def collect(x):
        return tff.federated_aggregate(x, graph(lambda: tf.zeros([0], i32))(), append, join, report)

    assert_same(collect(list(range(size))), -np.arange(size, dtype=i32))


@ours_only
def test_sums_follow_one_tree():
    building.assert_sums_follow_the_tree()


@ours_only
@pytest.mark.parametrize("position", [0, 5, 16, 39])
def test_a_failure_to_accumulate_names_its_client(position):
    add = graph(lambda a, b: a + b, f32, f32)
    checked = graph(lambda a, b: a + tf.debugging.check_numerics(b, "bad"), f32, f32)
    total = federated(
        lambda x: tff.federated_aggregate(x, 0.0, checked, add, graph(lambda a: a, f32)),
        at_clients(f32),
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"position {position} of"):
        total([f32(np.nan if at == position else 1) for at in range(40)])


def test_a_zero_that_is_not_neutral_counts_once():
    add = graph(lambda a, b: a + b, i32, i32)

    @federated(i32, at_clients(i32))
    def total(start, x):
        return tff.federated_aggregate(x, start, add, add, graph(lambda a: a, i32))

    for start in 0, 100:
        assert_same(total(start, list(range(70))), i32(start + 70 * 69 // 2))


def test_clients_read_an_aggregate_of_their_own_random_values():
    draw = graph(lambda _: tf.random.normal([], dtype=tf.float64), i32)
    subtract = graph(lambda a, b: a - b, np.float64, np.float64)

    @federated(at_clients(i32))
    def centred(x):
        drawn = tff.federated_map(draw, x)
        mean = tff.federated_broadcast(tff.federated_mean(drawn))
        return drawn, tff.federated_map(subtract, (drawn, mean)), tff.federated_sum(drawn)

    drawn, deviations, total = centred([0] * 6)
    np.testing.assert_allclose(deviations, drawn - np.mean(drawn), atol=1e-12)
    np.testing.assert_allclose(total, np.sum(drawn), atol=1e-12)


def test_noise_is_fresh_for_each_call_and_client():
    noise = graph(lambda: tf.random.normal([], dtype=tf.float64))

    @federated(at_server(i32), at_clients(i32))
    def draws(s, _):
        from_broadcast = tff.federated_map(
            federated(lambda _: noise(), i32), tff.federated_broadcast(s)
        )
        return from_broadcast, tff.federated_eval(noise, tff.CLIENTS), [noise(), noise()]

    numbers = tf.nest.flatten([draws(0, [0] * 8) for _ in range(3)])
    assert len(set(numbers)) == 3 * (8 + 8 + 2)


def test_select_with_unknown_dimensions(runtime):
    table = tff.TensorType(f32, [None])
    prefix = graph(lambda values, key: Pair(values[:key], key), table, i32)

    @graph(tff.SequenceType(prefix.type_signature.result))
    def join(rows):
        start = tf.compat.v1.placeholder_with_default(tf.zeros([0]), [None])
        return rows.reduce(start, lambda a, b: tf.concat([a, b.second, [float(b.first)]], 0))

    @federated(at_server(table), at_clients(tff.TensorType(i32, [3])))
    def fetch(values, keys):
        limit = tff.federated_value(3, tff.SERVER)
        return tff.federated_map(join, tff.federated_select(keys, limit, values, prefix))

    values, keys = f32([0.5, 1.5, 2.5]), i32([[3, 3, 3], [0, 0, 0], [3, 0, 1]])
    if runtime == "stock":  # It needs one shape within a client.
        keys = keys[:2]
    expected = [f32([x for key in row for x in (*values[:key], key)]) for row in keys]
    assert_same(fetch(values, list(keys)), expected)


@ours_only
@pytest.mark.parametrize("key", [-1, 4])
def test_select_checks_its_keys(key):
    @federated(at_clients(tff.TensorType(i32, [1])))
    def fetch(keys):
        three = tff.federated_value(3, tff.SERVER)
        return tff.federated_select(keys, three, three, graph(lambda a, b: a + b, i32, i32))

    with pytest.raises(ValueError, match=f"position 1 .* key {key}; .* max_key, 3"):
        fetch([i32([3]), i32([key])])


def test_sequence_map_and_reduce():
    square, step = graph(lambda x: x * x, i32), graph(lambda total, x: 2 * total + x, i32, i32)
    fold = federated(
        lambda x: tff.sequence_reduce(tff.sequence_map(square, x), 1, step), tff.SequenceType(i32)
    )
    assert_same(fold([1, 2, 3]), i32(8 + 4 * 1 + 2 * 4 + 9))
    assert_same(fold([]), i32(1))


@ours_only
@pytest.mark.parametrize("as_list", [False, True])
def test_sequence_map_and_reduce_with_unsorted_names(as_list):
    element = tff.to_type(OrderedDict(y=i32, x=i32))
    shift = graph(lambda e: OrderedDict(y=e["y"] + 1, x=e["x"]), element)
    step = graph(lambda total, e: 2 * total + 10 * e["y"] - e["x"], i32, element)

    @federated(tff.SequenceType(element))
    def fold(sequence):
        return tff.sequence_reduce(tff.sequence_map(shift, sequence), 0, step)

    data = tf.data.Dataset.from_tensor_slices(OrderedDict(y=[1, 2], x=[5, 7]))
    elements = [OrderedDict(y=1, x=5), OrderedDict(y=2, x=7)]
    assert_same(fold(elements if as_list else data), i32(2 * (20 - 5) + 30 - 7))


@ours_only
def test_sequence_intrinsics_at_clients():
    double = graph(lambda x: Pair(2 * x, x), i64)
    sums = federated(
        lambda x: tff.sequence_sum(tff.sequence_map(double, x)), at_clients(tff.SequenceType(i64))
    )
    assert [tuple(s) for s in sums([tf.data.Dataset.range(4), []])] == [(12, 6), (0, 0)]


def test_lists_and_datasets_of_uneven_batches(runtime):
    batches = tff.SequenceType(
        OrderedDict(y=tff.TensorType(i32, [None]), x=tff.TensorType(i32, [None]))
    )
    score = mapped(
        lambda data: data.reduce(0, lambda s, b: 2 * s + tf.reduce_sum(b["y"] - b["x"])), batches
    )
    data = tf.data.Dataset.from_tensor_slices(OrderedDict(y=[5, 6, 7], x=[1, 1, 2])).batch(2)
    sizes = (3, 3, 2) if runtime == "stock" else (1, 3, 2)  # There, only the last may differ.
    uneven = [OrderedDict(y=[n] * n, x=[0] * n) for n in sizes]
    of_uneven = i32(np.dot([4, 2, 1], np.square(sizes)))
    assert_same(score([data, uneven, [], data.take(0)]), [i32(23), of_uneven, i32(0), i32(0)])


@ours_only
def test_sequence_elements_of_unknown_rank():
    anything = tff.SequenceType(tff.TensorType(i32, None))
    total = mapped(lambda data: data.reduce(0, lambda s, x: s + tf.reduce_sum(x)), anything)
    assert_same(total([[1, [2, 3], [[4]]], []]), [i32(10), i32(0)])


def test_datasets_pass_between_graphs_and_come_back():
    make = graph(lambda n: tf.data.Dataset.range(n).map(lambda i: OrderedDict(y=i, x=-i)), i64)
    first_two = graph(lambda data: data.take(2), make.type_signature.result)

    @federated(at_clients(i64))
    def datasets(n):
        return tff.federated_map(first_two, tff.federated_map(make, n))

    expected = [tf.data.Dataset.range(n).map(lambda i: OrderedDict(y=i, x=-i)) for n in (1, 2)]
    assert_same(datasets([1, 5]), expected)


def test_a_seeded_shuffle_gives_one_order_however_often_it_is_passed():
    def shuffled():
        return tf.data.Dataset.range(8).shuffle(8, seed=3).repeat(2)

    order = mapped(lambda data: data.batch(16).get_single_element(), tff.SequenceType(i64))
    expected, data = i64(list(shuffled().as_numpy_iterator())), shuffled()
    for _ in range(2):
        assert_same(order([data, data, shuffled()]), [expected] * 3)


@ours_only
def test_cached_datasets_keep_their_own_elements():
    total = mapped(lambda data: data.reduce(i64(0), tf.add), tff.SequenceType(i64))
    cohort = [tf.data.Dataset.range(n).cache() for n in range(70)]
    for _ in range(2):
        assert total(cohort) == [n * (n - 1) // 2 for n in range(70)]


def test_containers_and_dtypes():
    @graph(tff.TensorType(np.uint8, [None, 2]), np.bool_, np.float64, np.complex64)
    def pack(pixels, flag, real, number):
        return Record(Pair([pixels, ()], {"z": flag, "a": real}), (number, tf.cast(real, tf.half)))

    pixels = np.uint8([[1, 2]])
    expected = Record(
        Pair([pixels, ()], {"z": np.True_, "a": np.float64(0.5)}),
        (np.complex64(1j), np.float16(0.5)),
    )
    assert_same(pack(pixels, True, real=0.5, number=1j), expected)


def test_struct_arguments_take_any_container():
    difference = mapped(lambda pair: pair.second - pair.first, Pair(i32, i32))
    cohort = [Pair(5, 1), (5, 2), [5, 3], OrderedDict(second=tf.constant(5), first=np.int8(4))]
    assert_same(difference(cohort), [i32(4), i32(3), i32(2), i32(1)])


def test_strings():
    words = tff.TensorType(np.str_, [None])
    shout = mapped(lambda w: (tf.strings.upper(w), tf.strings.reduce_join(w)), words)
    expected = [(np.array([b"A", b"BC"], object), b"abc"), (np.array([], object), b"")]
    assert_same(shout([["a", "bc"], np.array([], np.str_)]), expected)
    assert_same(mapped(lambda word: word + "!", np.str_)(["a", b"\xff"]), [b"a!", b"\xff!"])


@ours_only
def test_a_lambda_captures_values_from_around_it():
    subtract = graph(lambda a, b: a - b, i32, i32)

    @federated(i32, at_clients(i32))
    def shifted(offset, x):
        doubled = subtract(offset, subtract(0, offset))
        return tff.federated_map(federated(lambda y: subtract(y, doubled), i32), x)

    assert_same(shifted(10, [1, 2]), [i32(-19), i32(-18)])


def test_a_computation_as_an_argument():
    twice = federated(lambda f, x: f(f(x)), tff.FunctionType(i32, i32), i32)
    assert_same(twice(graph(lambda x: x + 1, i32), 5), i32(7))
    assert_same(twice(graph(lambda x: x * 3, i32), 5), i32(45))


def test_each_client_and_call_has_its_own_variables():
    def count_up(n):
        total = tf.Variable(100)

        @tf.function
        def add():
            for _ in tf.range(300):
                total.assign_add(n)
            # Nothing reads this reduction's result; it runs for its effect.
            tf.data.Dataset.range(3).reduce(0, lambda s, _: (total.assign_add(1), s)[1])
            return total.read_value()

        return add()

    counted = mapped(count_up, i32)
    for _ in range(2):
        assert_same(counted(list(range(12))), [i32(103 + 300 * n) for n in range(12)])


def test_lookup_tables():
    def look_up(word):
        names = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        return tf.lookup.StaticHashTable(names, -1).lookup(word)

    assert_same(mapped(look_up, np.str_)(["b", "c", "a"]), [i32(2), i32(-1), i32(1)])


@ours_only
def test_each_client_has_its_own_mutable_table():
    def insert(key):
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
        with tf.control_dependencies([table.insert(key, key)]):
            return table.size()

    assert mapped(insert, i64)(list(range(6))) == [1] * 6


def test_nested_reductions_with_a_growing_state():
    def triangle(n):
        def row(rows, i):
            total = tf.data.Dataset.range(i + 1).reduce(n, tf.add)
            return tf.concat([rows, [total]], 0)

        return tf.data.Dataset.range(n).reduce(tf.zeros([0], i64), row)

    assert_same(mapped(triangle, i64)([4, 0]), [i64([4, 5, 7, 10]), i64([])])


def test_a_failing_client_raises_and_the_runtime_goes_on():
    work = building.endless_or_failing()
    with pytest.raises(Exception, match="data is bad"):
        work([0, 2, 0])
    assert work([0, 0]) == [0, 0]


@pytest.mark.parametrize("seed", range(12))
def test_generated_computations(seed):
    program, rng = generated.draw(seed), np.random.default_rng(seed)
    server, clients = rng.integers(0, 101, 3), list(rng.integers(0, 101, (1 + seed % 5, 3)))
    expected = generated.in_numpy(program, server, clients)
    assert_same(generated.as_computation(program)(server, clients), expected)


def _sgd():
    return tff.learning.optimizers.build_sgdm(0.1)


def _tff_fed_avg(**options):
    return tff.learning.algorithms.build_weighted_fed_avg(building.model_fn, _sgd(), **options)


PROCESSES = {
    "tff_fed_avg": lambda: _tff_fed_avg(
        server_optimizer_fn=tff.learning.optimizers.build_adam(0.01)
    ),
    "tff_robust": lambda: _tff_fed_avg(model_aggregator=tff.learning.robust_aggregator()),
    "tff_dp": lambda: tff.learning.algorithms.build_unweighted_fed_avg(
        building.model_fn,
        _sgd(),
        model_aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, 3, 0.05),
    ),
    "tff_fed_sgd": lambda: tff.learning.algorithms.build_fed_sgd(building.model_fn, _sgd()),
    "tff_evaluation": lambda: tff.learning.algorithms.build_fed_eval(building.model_fn),
    "our_fed_avg": lambda: tff_fl.build_fed_avg(building.dropout_model_fn, client_optimizer=_sgd()),
    "our_submodel": lambda: tff_fl.build_submodel_fed_avg(
        building.dropout_model_fn, keep=[0.5, 1.0], client_optimizer=_sgd()
    ),
    "our_evaluation": lambda: tff_fl.build_evaluation(building.dropout_model_fn),
    "our_fed_sgd": lambda: tff_fl.build_fed_sgd(building.dropout_model_fn, server_optimizer=_sgd()),
    "our_scaffold": lambda: tff_fl.build_scaffold_round(
        building.dropout_model_fn, client_optimizer=_sgd(), population=5
    ),
    "our_gossip": lambda: tff_fl.build_gossip(
        building.dropout_model_fn, client_optimizer=_sgd(), mixing=np.eye(3) / 4 + 1 / 4
    ),
    "our_keyed": lambda: tff_fl.build_keyed_fed_avg(
        building.embedding_model_fn, client_optimizer=_sgd(), layer="words", max_keys=3
    ),
}


@functools.cache
def _process(name):
    return PROCESSES[name]()


def _two_rounds(name):
    process = _process(name)
    data = (building.token_data if name == "our_keyed" else building.client_data)([9, 4, 6, 1, 7])
    clients = data if name.startswith("tff") else list(enumerate(data))
    state = process.initialize()
    if name == "our_scaffold":
        first = process.next(state, clients[:3], [state.variate] * 3)
        return first, process.next(first.state, clients[1:4], [*first.variates[1:], state.variate])
    first = process.next(state, clients[:3])
    return first, process.next(first.state, clients[2::-1] if name == "our_gossip" else clients[1:])


@functools.cache
def _on_stock(name):
    with tff_fl.runtime.stock():
        return _two_rounds(name)


@pytest.mark.slow
@ours_only
@pytest.mark.parametrize("name", PROCESSES)
def test_processes_agree_with_the_stock_runtime(name):
    assert_same(_two_rounds(name), _on_stock(name), 1e-5)
