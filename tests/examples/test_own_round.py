"""The round of examples/own_round.py, against NumPy and under `training.run`."""

import json

import numpy as np
import pytest

import tff_fl
from examples.own_round import build_worst_first
from tests.algorithms import problems as p
from tests.training.runs import small_data, table

RATE, BAR, SEED = 0.1, 0.78, 3
SIZES = {1: 4, 2: 3, 3: 4, 4: 2, 5: 4}  # One batch each, so a loss is that of the server's model.


@pytest.fixture(scope="module")
def process():
    return build_worst_first(p.mlp_fn, client_optimizer=p.sgd(RATE), bar=BAR, seed=SEED)


def test_only_the_worst_clients_move_the_model_as_in_numpy(local, process):
    start = w1, b1, w2, b2, w3, b3 = p.weights_of(process.initialize())
    losses = {}
    for id, size in SIZES.items():
        x, y = p.examples(id, size)
        logits = np.maximum(np.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3
        losses[id] = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(size), y])
    worst = {id: size for id, size in SIZES.items() if losses[id] >= BAR * max(losses.values())}
    assert 1 < len(worst) < len(SIZES)
    deltas = [p.numpy_delta(start, *p.examples(id, size), RATE) for id, size in worst.items()]
    means = [np.average(each, 0, list(worst.values())) for each in zip(*deltas, strict=True)]

    state, metrics = p.train(process, p.cohort(SIZES) + p.bad_clients())
    p.assert_close(p.weights_of(state), [w + d for w, d in zip(start, means, strict=True)])
    assert metrics["worst_loss"] == pytest.approx(max(losses.values()), 1e-5)
    assert (metrics["clients_dropped"], metrics["train"]["num_examples"]) == (2, 17)


@pytest.mark.slow
def test_a_run_records_evaluates_and_resumes_it(local, process, tmp_path):
    def run(folder, rounds):
        options = {"output_dir": tmp_path / folder, "clients_per_round": 3, "progress": False}
        return tff_fl.training.run(process, small_data(), total_rounds=rounds, **options)

    run("resumed", 1)
    p.assert_identical(run("resumed", 2).state, run("unbroken", 2).state)
    last = table(tmp_path / "resumed" / "metrics.csv")[-1]
    assert float(last["worst_loss"]) >= float(last["train_loss"]) and float(last["test_loss"]) > 0
    record = json.dumps(json.loads((tmp_path / "resumed" / "run.json").read_text()))
    assert all(part in record for part in ('"worst_first"', f'"bar": {BAR}', f'"seed": {SEED}'))
