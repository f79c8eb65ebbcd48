"""The builders' rounds in TFF's own code: on bare datasets, composed, and compiled."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p
from tff_fl import rules, train_layers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
SGD = {"client_optimizer": p.sgd(0.1)}
SIZES = {7: 9, 2: 5, 4: 12}
CLIENTS = p.cohort(SIZES)
DATASETS = [client.data for client in CLIENTS]
SOURCE = tff.simulation.datasets.TestClientData(
    {f"c{id}": p.examples(id, SIZES.get(id, 3)) for id in range(8)}
).preprocess(lambda dataset: dataset.batch(p.BATCH))
NAMES = [f"c{id}" for id in SIZES]


def model_with(layer):
    return lambda: p.classifier(p.chain(p.layers.Dense(4, "relu"), layer()))


def fed_avg(model_fn=None, **options):
    return tff_fl.build_fed_avg(model_fn or model_with(p.layers.ReLU), **SGD, **options)


def submodels(**options):
    return tff_fl.build_submodel_fed_avg(model_with(p.layers.ReLU), **SGD, **options)


def composed(process):
    compose = tff.simulation.compose_dataset_computation_with_learning_process
    return compose(SOURCE.dataset_computation, process)


@dataclasses.dataclass(frozen=True)
class Noisy(tff_fl.Rule):
    def loss(self, client, outputs, loss):
        return loss * tf.random.uniform([])


@pytest.mark.parametrize(
    "build",
    [
        lambda: fed_avg(
            model_with(lambda: p.layers.Dropout(0.0)),
            proximal_strength=0.1,
            train_layers=train_layers.Cyclic(),
        ),
        lambda: submodels(keep=0.5, selection="rolling"),
    ],
    ids=["whole", "rolling"],
)
def test_where_ids_play_no_part_datasets_and_names_give_the_clients_result(build):
    process = build()
    expected, metrics = p.train(process, CLIENTS, 2)
    largest = list(SIZES).index(metrics["largest_update_client"])
    for form, cohort, named in (process, DATASETS, largest), (composed(process), NAMES, -1):
        state, own = p.train(form, cohort, 2)
        p.assert_identical(state, expected)
        p.assert_identical(own["train"], metrics["train"])
        assert own["largest_update_client"] == named


@pytest.mark.parametrize(
    ("build", "reader"),
    [
        (lambda: fed_avg(model_with(lambda: p.layers.Dropout(0.5))), "dropout"),
        (lambda: fed_avg(rules=[Noisy()]), "another random draw"),
        (lambda: fed_avg(rules=[rules.Quantize()]), "the rule quantize"),
        (lambda: fed_avg(train_layers=train_layers.Random(0.5)), "the rule"),
        (lambda: fed_avg(aggregator=tff_fl.aggregators.Krum(), client_weighting="uniform"), "robu"),
        (lambda: submodels(keep=0.5), "the selection"),
        (lambda: submodels(keep=[0.5, 1.0]), "tiers"),
        (lambda: tff_fl.build_gossip(p.mlp_fn, mixing=np.ones((3, 3)) / 3, **SGD), "gossip"),
    ],
)
def test_where_ids_matter_the_error_shows_the_line_to_add(build, reader):
    process = build()
    with pytest.raises(TypeError, match=f"{reader}.* needs their ids") as error:
        process.next(None, DATASETS)
    names = {"tff_fl": tff_fl, "ids": SIZES, "datasets": DATASETS}
    exec(str(error.value).splitlines()[-1].strip(), names)
    assert names["clients"] == CLIENTS
    with pytest.raises(TypeError, match=r"process = tff_fl.compose_client_data\("):
        composed(process)


def test_composing_with_ids_gives_each_name_its_own_units_and_masks():
    model_fn = model_with(lambda: p.layers.Dropout(0.5))
    process = tff_fl.build_submodel_fed_avg(model_fn, keep=0.5, **SGD)
    by_name = tff_fl.compose_client_data(SOURCE, process)
    p.assert_identical(p.train(by_name, NAMES), p.train(process, CLIENTS))
    anybody = tff.simulation.datasets.ClientData.from_clients_and_tf_fn(
        NAMES, lambda _: p.client(0, *p.examples(0, 3)).data
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has no client.*nobody"):
        p.train(tff_fl.compose_client_data(anybody, process), ["nobody"])


def test_processes_with_python_around_their_round():
    scaffold = tff_fl.build_scaffold(model_with(p.layers.ReLU), population=8, **SGD)
    with pytest.raises(TypeError, match=r"(?s)keeps on clients needs their ids.*tff_fl.Client\("):
        scaffold.next(None, DATASETS)
    with pytest.raises(TypeError, match="cannot be composed"):
        tff_fl.compose_client_data(SOURCE, scaffold)
    buffered = tff_fl.build_fed_buff(model_with(p.layers.ReLU), buffer_size=3, **SGD)
    p.assert_identical(p.train(buffered, DATASETS)[0], p.train(buffered, CLIENTS)[0])


def test_evaluation_takes_datasets_unless_the_model_draws_in_it():
    evaluation = tff_fl.build_evaluation(model_with(lambda: p.layers.Dropout(0.5)))
    expected, bare = (p.train(evaluation, cohort)[1] for cohort in (CLIENTS, DATASETS))
    p.assert_identical(bare["pooled"], expected["pooled"])
    p.assert_identical(p.train(composed(evaluation), NAMES)[1]["pooled"], expected["pooled"])
    assert bare["per_client"]["num_examples"].tolist() == list(SIZES.values())
    noisy = model_with(lambda: p.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))))
    with pytest.raises(TypeError, match="random draw needs their ids"):
        tff_fl.build_evaluation(noisy).next(None, DATASETS)


@pytest.mark.parametrize(
    "build",
    [
        lambda: fed_avg(model_with(lambda: p.layers.Dropout(0.5)), proximal_strength=0.1),
        lambda: tff_fl.build_fed_sgd(p.mlp_fn, server_optimizer=p.sgd(0.1, 0.9)),
        lambda: fed_avg(
            model_with(p.layers.BatchNormalization),
            aggregator=tff.aggregators.clipping_factory(0.1, tff.aggregators.MeanFactory()),
        ),
    ],
    ids=["fed_avg", "fed_sgd", "clipped"],
)
def test_the_distribute_aggregate_form_computes_the_same_round(build):
    process, cohort = build(), CLIENTS + p.bad_clients()
    form = tff.backends.mapreduce.get_distribute_aggregate_form_for_computation(process.next)
    compiled = tff.backends.mapreduce.get_computation_for_distribute_aggregate_form(form)
    state = process.initialize()
    found, expected = (
        tff.structure.flatten(tff.structure.from_container(tuple(play(state, cohort)), True))
        for play in (compiled, process.next)
    )
    p.assert_close(found, expected)
    assert not np.allclose(found[0], p.weights_of(state)[0])


def test_the_largest_update_is_that_of_the_lowest_id_among_equals():
    process, (x, y) = tff_fl.build_fed_avg(p.mlp_fn, **SGD), p.examples(0, 6)
    start, most = p.weights_of(process.initialize()), 2**31 - 2
    norm = np.linalg.norm(np.concatenate([d.ravel() for d in p.numpy_delta(start, x, y, 0.1)]))
    small = p.client(0, 0 * x[:1], y[:1])
    for ids in [most], [most, 5, 9]:
        _, metrics = p.train(process, [*(p.client(id, x, y) for id in ids), small])
        assert metrics["largest_update_client"] == min(ids)
        assert metrics["largest_update_norm"] == pytest.approx(norm, rel=1e-5)
    for nobody in [], p.bad_clients():
        _, metrics = p.train(process, nobody)
        assert metrics["largest_update_client"] == -1 and np.isnan(metrics["largest_update_norm"])
