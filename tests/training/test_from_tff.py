"""Runs of TFF's own learning processes, and runs on its ClientData."""

import collections
import functools
import json

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from experiments import report
from tests.algorithms import problems as p
from tests.training import runs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
algorithms, templates = tff.learning.algorithms, tff.learning.templates
START = [np.full((p.FEATURES, p.CLASSES), 0.1, np.float32), np.zeros(p.CLASSES, np.float32)]


def linear_fn(spec=p.SPEC, *hidden):
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = [tf.keras.metrics.SparseCategoricalAccuracy()]
    return tff_fl.from_keras_model(p.chain(*hidden), loss, spec, metrics=metrics)


def scheduled(last_round=50):
    def rate(number):
        return tf.where(number < last_round, 0.1 / tf.cast(number + 1, tf.float32), 0.0)

    return algorithms.build_weighted_fed_avg_with_optimizer_schedule(linear_fn, rate, p.sgd)


def of_parts():
    first = tff.tensorflow.computation(
        lambda: tff.learning.models.ModelWeights.from_model(linear_fn())
    )
    weights = first.type_signature.result
    return templates.compose_learning_process(
        first,
        templates.build_broadcast_process(weights),
        templates.build_model_delta_client_work(
            linear_fn, p.sgd(0.1), tff.learning.ClientWeighting.UNIFORM
        ),
        tff.learning.robust_aggregator().create(weights.trainable, tff.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(
            tff.learning.optimizers.build_adam(0.05), weights
        ),
    )


PROCESSES = {
    "weighted": lambda: algorithms.build_weighted_fed_avg(linear_fn, p.sgd(0.1), p.sgd(1.0, 0.9)),
    "unweighted": lambda: algorithms.build_unweighted_fed_avg(
        linear_fn, p.sgd(0.1), p.sgd(1.0, 0.9)
    ),
    "prox": lambda: algorithms.build_weighted_fed_prox(linear_fn, 0.5, p.sgd(0.1)),
    "sgd": lambda: algorithms.build_fed_sgd(linear_fn),
    "mime": lambda: algorithms.build_weighted_mime_lite(linear_fn, p.sgd(0.1, 0.9)),
    "schedule": scheduled,
    "parts": of_parts,
}
built = functools.cache(lambda name: PROCESSES[name]())


def run(process, folder, rounds, data=None, **options):
    options = {"model_fn": linear_fn, "clients_per_round": 3} | options
    return runs.run(process, data or runs.small_data(), folder, rounds, **options)


@pytest.mark.parametrize("name", PROCESSES)
def test_a_run_that_a_new_process_resumes_equals_tffs_own_loop(name, tmp_path):
    process, train = built(name), runs.small_data().train
    state, losses = run(process, tmp_path, 1).state, []
    for number in 2, 3:
        ids = train.sample(3, seed=0, round=number)
        state, metrics = process.next(state, [train.dataset(i, 20, round=number) for i in ids])
        losses.append(metrics["client_work"]["train"]["loss"])
    result = run(PROCESSES[name](), tmp_path, 3)  # Its own first weights are others.
    p.assert_identical(result.state, state)
    assert [np.float32(row["train_loss"]) for row in result.metrics[1:]] == losses
    assert result.summary["warnings"] == []


def test_tffs_fed_avg_has_the_figures_of_ours_and_no_bytes(tmp_path):
    ours = tff_fl.build_fed_avg(
        linear_fn, client_optimizer=p.sgd(0.1), server_optimizer=p.sgd(1.0, 0.9)
    )
    processes = {"ours": ours, "weighted": built("weighted"), "unweighted": built("unweighted")}
    expected, found, _ = (
        run(process, tmp_path / name, 2, initial_weights=START)
        for name, process in processes.items()
    )
    for column in "train_loss", "train_accuracy", "train_examples", "test_loss", "test_accuracy":
        assert found.metrics[-1][column] == pytest.approx(expected.metrics[-1][column], rel=1e-5)
    saved = tf.keras.models.load_model(tmp_path / "weighted/model.keras")
    p.assert_close(saved.get_weights(), expected.model.get_weights())
    for row in runs.table(tmp_path / "weighted/metrics.csv"):
        assert row["bytes_down"] == row["bytes_up"] == row["clients_dropped"] == ""
    assert found.summary["total"].keys() == {"seconds"}

    report.main([*(str(tmp_path / name) for name in processes), f"--output_dir={tmp_path}/report"])
    rows = runs.table(tmp_path / "report/report.csv")
    assert sorted(row["bytes_down"] == "" for row in rows) == [False, True, True]


def test_tensorflows_settings_are_no_part_of_a_process(tmp_path):
    run(built("sgd"), tmp_path, 1)
    placement = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(not placement)  # Each call in a graph records it.
    try:
        process = PROCESSES["sgd"]()
    finally:
        tf.config.set_soft_device_placement(placement)
    assert len(run(process, tmp_path, 2).metrics) == 2


def test_resuming_notices_another_process_or_model(tmp_path):
    def changed(name, other, message, **options):
        run(built(name), tmp_path / name, 1)
        with pytest.raises(ValueError, match=message):
            run(other, tmp_path / name, 2, **options)

    faster = algorithms.build_weighted_fed_avg(linear_fn, p.sgd(0.2), p.sgd(1.0, 0.9))
    changed("weighted", faster, "learning_rate was 0.1 and is now 0.2")
    changed("weighted", built("unweighted"), "a different algorithm")
    changed("prox", algorithms.build_weighted_fed_prox(linear_fn, 0.6, p.sgd(0.1)), "round.code")
    changed("schedule", scheduled(60), "round.code")

    def curved_fn():
        return linear_fn(p.SPEC, p.layers.Activation("tanh"))

    changed("sgd", algorithms.build_fed_sgd(curved_fn), "round.code")
    changed("sgd", built("sgd"), "a different model", model_fn=curved_fn)
    changed("sgd", built("sgd"), "model_fn that the process was built with", model_fn=p.mlp_fn)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_fn": None}, "Pass model_fn="),
        ({"deadline": 10.0}, "cannot run on the clock. Leave out"),
        ({"count_operations": True}, "Leave out count_operations"),
        ({"sampler": tff_fl.samplers.Oort()}, "needs the clients' losses"),
        ({"clients_per_tier": [1, 2]}, "needs a process with as many tiers"),
    ],
)
def test_what_cannot_work_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(built("sgd"), tmp_path, 1, **options)
    assert not list(tmp_path.iterdir())


def test_noise_has_no_epsilon_and_unseeded_draws_are_named(tmp_path):
    noise = tff.learning.dp_aggregator(0.1, 3, zeroing=False)
    process = algorithms.build_unweighted_fed_avg(linear_fn, p.sgd(0.1), model_aggregator=noise)
    result = run(process, tmp_path / "noise", 1)
    assert "epsilon" not in result.metrics[0] and "not private" in result.summary["warnings"][0]
    privacy = tff_fl.Privacy(clip_norm=1.0, noise_multiplier=1.0, clients_per_round=3)
    process.info = tff_fl.ProcessInfo("claimed", linear_fn, privacy=privacy)
    with pytest.raises(ValueError, match="epsilon might not hold"):
        run(process, tmp_path / "claimed", 1)

    def model_fn():
        return linear_fn(p.SPEC, p.layers.Dropout(0.5), p.layers.BatchNormalization())

    for rounds in 1, 2:
        process = algorithms.build_fed_sgd(model_fn)
        result = run(process, tmp_path / "dropout", rounds, model_fn=model_fn)
    draws, statistics = result.summary["warnings"][:2]
    assert "do not follow the run's seed" in draws and "BatchNorm" in statistics


def client_data(first, sizes, shift=0.0):
    """Batches as TFF's tutorials have them: mappings, with a column of int64 labels."""

    def batches(dataset):
        named = dataset.map(lambda x, y: collections.OrderedDict(y=[tf.cast(y, tf.int64)], x=x))
        return named.shuffle(50).batch(16)

    held = {f"c{at}": p.examples(first + at, size) for at, size in enumerate(sizes)}
    held["c0"][0][0, 0] += shift
    return tff.simulation.datasets.TestClientData(held).preprocess(batches)


def test_both_kinds_of_process_train_on_client_data_as_it_is(tmp_path):
    sizes = [7, 16, 11]
    pair = client_data(0, sizes), client_data(10, [5, 40])

    def model_fn():
        return linear_fn(pair[0].element_type_structure)

    # Each client takes one step, so a round is a step on all examples.
    x, y = map(np.concatenate, zip(*map(p.examples, range(3), sizes), strict=True))
    model = p.chain()
    model.set_weights(START)
    model.compile(tf.keras.optimizers.SGD(0.1), model_fn().parts.losses[0])
    model.fit(x, y, batch_size=len(y), epochs=2, verbose=0)
    tested = map(np.concatenate, zip(p.examples(10, 5), p.examples(11, 40), strict=True))
    loss = model.evaluate(*tested, verbose=0)

    ours = tff_fl.build_fed_avg(model_fn, client_optimizer=p.sgd(0.1))
    theirs = algorithms.build_weighted_fed_avg(model_fn, p.sgd(0.1))
    options = {"model_fn": model_fn, "initial_weights": START}
    for name, process in {"ours": ours, "theirs": theirs}.items():
        for rounds in 1, 2:  # Each start reads the examples in another order.
            result = run(process, tmp_path / name, rounds, pair, **options)
        p.assert_close(result.model.get_weights(), model.get_weights())
        assert result.metrics[-1]["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert [r["client"] for r in runs.table(tmp_path / "ours/client_metrics.csv")] == ["c0", "c1"]
    record = json.loads((tmp_path / "ours/run.json").read_text())
    assert record["data set"]["the number of training examples"] == sum(sizes)

    with pytest.raises(ValueError, match="a different data set"):
        run(ours, tmp_path / "ours", 3, (client_data(0, sizes, 1e-3), pair[1]), **options)
    with pytest.raises(ValueError, match="Pass client_batch_size=16"):
        run(ours, tmp_path / "other", 1, pair[1], **options)
    with pytest.raises(TypeError, match="a ClientData, or a pair"):
        run(ours, tmp_path / "other", 1, [x, y], **options)
    with pytest.raises(TypeError, match="Pass the process that it was composed of"):
        run(tff_fl.compose_client_data(pair[0], ours), tmp_path / "other", 1, pair, **options)


def test_named_batches_give_the_figures_of_pairs_with_tiers_polls_and_the_clock(tmp_path):
    def figures(name, spec):
        def model_fn():
            return linear_fn(spec, p.layers.Dense(4), p.layers.BatchNormalization())

        process = tff_fl.build_submodel_fed_avg(
            model_fn, keep=[0.5, 1.0], client_optimizer=p.sgd(0.1)
        )
        sampler = tff_fl.samplers.PowerOfChoice(candidates=4)
        run(process, tmp_path / name, 1, model_fn=None, sampler=sampler, deadline=1e6)
        return runs.outcome(tmp_path / name)

    assert figures("named", dict(zip("xy", p.SPEC, strict=True))) == figures("pairs", p.SPEC)
