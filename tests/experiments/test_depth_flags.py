"""Exits and trained layers from the command line, and the report of their costs."""

import numpy as np
import pytest
import tensorflow as tf

from experiments import emnist, report
from experiments.flags.options import Options
from experiments.tasks.models import ModelFlags
from tests.experiments.binaries import refusal
from tests.training.runs import table
from tff_fl import models


@pytest.mark.slow
def test_exits_and_trained_layers_lower_their_own_costs_in_a_report(tmp_path, capsys):
    runs = {
        "whole": ["--algorithm=fed_avg"],
        "exits": ["--exit_after=dense_1", "--exit_head=mlp", "--tier_shares=0.5,0.5"],
        "last": ["--train_layers=last,count=1,2"],
    }
    common = ["--model=mlp", "--total_rounds=1", "--count_operations"]
    for name, flags in runs.items():
        emnist.main([*common, *flags, f"--output_dir={tmp_path / name}"])
    whole, exits, last = (table(tmp_path / name / "metrics.csv")[-1] for name in runs)
    assert 0 < float(exits["test_accuracy_keep_exits_1"]) != float(exits["test_accuracy"])
    for cost in "bytes_up", "operations", "client_memory":
        assert int(last[cost]) < int(whole[cost]) < int(exits[cost])

    report.main([*(str(tmp_path / name) for name in runs), f"--output_dir={tmp_path / 'report'}"])
    assert "Client memory" in capsys.readouterr().out
    memory = [float(row["client_memory"]) for row in table(tmp_path / "report" / "report.csv")]
    assert sorted(memory) == [int(row["client_memory"]) for row in (last, whole, exits)]
    for name in "download", "upload", "operations", "memory":
        assert (tmp_path / "report" / f"report_{name}.pdf").exists()


@pytest.mark.slow
def test_a_shortened_model_is_what_a_run_trains_sends_and_saves(tmp_path):
    flags = ["--model=mlp", "--shorten_model=dense_1", "--algorithm=fed_avg", "--total_rounds=1"]
    emnist.main([*flags, "--clients_per_round=3", f"--output_dir={tmp_path}"])
    saved = tf.keras.models.load_model(tmp_path / "model.keras")
    units = models.mlp((64,), 10).get_layer("dense_1").units
    assert [w.shape for w in saved.weights] == [(64, units), (units,), (units, 10), (10,)]
    assert int(table(tmp_path / "metrics.csv")[-1]["bytes_down"]) == 3 * 4 * (
        saved.count_params() + 1
    )


def built(*flags):
    read = ModelFlags(Options(emnist.GROUPS, ["--model=mlp", *flags]), {"mlp": "mlp"})
    read.find_files()
    return read.factory("mlp", input_shape=(5,), num_classes=3)()


def test_a_shortened_model_keeps_the_given_weights_of_its_layers(tmp_path):
    (whole := models.mlp((5,), 3)).save(path := tmp_path / "whole.keras")
    short = built("--shorten_model=dense_1", f"--initial_weights={path}", "--freeze=dense_1")
    np.testing.assert_array_equal(short.non_trainable_weights[0], whole.weights[0])
    assert [w.shape[-1] for w in short.trainable_weights] == [3, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shorten_model=logits"], "--shorten_model=logits.*last layer"),
        (["--shorten_model=dense"], "--shorten_model=dense.*one of.*dense_1"),
        (["--shorten_model="], "must name the layer"),
        (["--shorten_model=dense_1", "--exit_after=dense_1"], "only earlier ones"),
        (["--shorten_model=dense_1", "--exit_after=dense_2"], "no layer 'dense_2'"),
        (["--shorten_model=dense_1", "--freeze=dense_2"], "--freeze names only layers that"),
    ],
)
def test_what_makes_no_sense_for_a_shortened_model_is_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        built(*flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--exit_after=dense_1", "--algorithm=fed_avg"],
            "--exit_after needs --algorithm=submodel",
        ),
        (["--exit_after=dense_1", *["--keep=0.5"] * 3], "--exit_after gives 2 tiers"),
        (["--exit_head=mlp"], "--exit_head has no effect"),
        (["--train_layers=first"], "one of cyclic, last, random"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, capsys, flags, message):
    arguments = [*flags, "--model=mlp", f"--output_dir={tmp_path}"]
    assert message in refusal(emnist.main, capsys, arguments)
