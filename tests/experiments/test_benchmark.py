"""That the benchmark's contenders do the same work, and its plumbing. No test asserts a time."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tff_fl
from experiments import benchmark
from experiments.timing import floor, race, suites, workload
from experiments.timing.contender import Contender
from experiments.timing.rounds import rounds


@pytest.mark.slow
def test_the_floor_trains_a_client_as_our_fed_avg_does():
    with rounds(Contender("2nn", clients=1)) as one_round:
        before, after = (one_round().state.global_model_weights.trainable for _ in range(2))
    model = tff_fl.models.two_nn(workload.IMAGE_SHAPE, workload.CLASSES)
    train = floor.trainer(model, [tf.constant(weight) for weight in before])
    train(*map(tf.constant, workload.client_arrays()[0]))
    for start, ours, bare in zip(before, after, model.get_weights(), strict=True):
        assert np.abs(ours - start).max() > 1e-3
        np.testing.assert_allclose(ours, bare, atol=1e-5)


@pytest.mark.slow
def test_a_submodel_and_its_narrow_rival_train_as_much():
    metrics = {}
    for algorithm in "submodel", "fed_avg":
        with rounds(Contender("2nn", algorithm, keep=0.5)) as one_round:
            metrics[algorithm] = one_round().metrics
        assert metrics[algorithm]["train"]["num_examples"] == 2000
    narrow_weights = 785 * 100 + 101 * 100 + 101 * 62
    assert metrics["fed_avg"]["bytes_up"] == 10 * 4 * (narrow_weights + 1)
    assert metrics["submodel"]["bytes_up"] == 10 * 4 * (narrow_weights + 1 + 200)


@pytest.mark.slow
def test_a_suite_prints_its_table_and_leaves_no_contender(capsys):
    known = psutil.Process().children()
    benchmark.main(["--suite=cohorts", "--models=2nn", "--cohorts=10,20", "--rounds=3"])
    title, _, heading, _, *lines = capsys.readouterr().out.strip().splitlines()
    names, *cells = (line.strip("| ").split(" | ") for line in [heading, *lines])
    rows = [dict(zip(names, row, strict=True)) for row in cells]
    assert title == "2nn"
    assert [(row["Clients"], row["Rounds"]) for row in rows] == [("10", "3"), ("20", "2")]
    assert all(100 < int(row["Peak (MB)"]) < 10_000 for row in rows)
    new = [process for process in psutil.Process().children() if process not in known]
    assert not [process for process in new if "spawn_main" in " ".join(process.cmdline())]


def test_ratios_compare_the_right_contenders(monkeypatch):
    def seconds(contender):
        if contender.runtime == "stock":
            return {"default": 8, "onednn": 4}[contender.settings]
        return {"tff_fed_avg": 2, "fed_avg": 1, "floor": 0.5, "submodel": 3}[contender.algorithm]

    def made_up(contenders, turns):
        return [race.Timing(9, [0.1, seconds(each), 99], 10**6) for each in contenders]

    monkeypatch.setattr(suites, "race", made_up)
    table = suites.runtimes("2nn", 3)
    assert [float(row["Speed-up over stock"]) for row in table] == [1, 2, 4, 8, 16]
    assert [float(row["Times the floor"]) for row in table] == [16, 8, 4, 2, 1]
    assert [row["Ratio"] for row in suites.submodel("2nn", 3, [0.8, 0.5])] == ["3.00", "3.00"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--models=resnet"], "--models is 'resnet'; list 2nn or cnn"),
        (["--suite=submodel", "--keep=80"], "--keep is '80'; list fractions"),
        (["--suite=cohorts", "--cohorts=ten"], "--cohorts is 'ten'; list whole numbers"),
        (["--suite=binary"], "Add --data="),
        (["--data=femnist.npz"], "needs --suite=binary"),
        (["--rounds=0"], "--rounds=0"),
    ],
)
def test_a_bad_flag_ends_in_one_line(flags, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        benchmark.main(flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_help_does_not_import_tensorflow():
    command = [sys.executable, "-X", "importtime", "-m", "experiments.benchmark", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--suite" in done.stdout
    assert "tensorflow" not in done.stderr
