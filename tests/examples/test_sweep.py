"""A sweep finds the examples' rules by their specs, and sets their fields."""

import json

import pytest
import tensorflow as tf

from experiments import sweep
from tests.algorithms import problems as p
from tests.training.runs import table

RULES = [
    "--rule=examples.logit_adjustment:LogitAdjustment",
    "--rule=examples.distillation:Distillation",
    "--rule=examples.sharpness_aware:SharpnessAware",
    "--rule=examples.extrapolation:Extrapolation",
    "--grid=logit_adjustment.strength=0.75",
    "--grid=distillation.temperature=3.5",
    "--grid=extrapolation.epsilon=0.125",
]


def normalised(input_shape, num_classes):
    hidden = p.layers.Flatten(), p.layers.Dense(8, "relu"), p.layers.BatchNormalization()
    return tf.keras.Sequential([p.layers.Input(input_shape), *hidden, p.layers.Dense(num_classes)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builder", "radii"),
    [(["--algorithm=fed_avg"], ["0.01", "0.5"]), (["--keep=0.5", "--keep=1.0"], ["0.5"])],
    ids=["fed_avg", "tiers"],
)
def test_a_sweep_sets_a_field_of_each_rule(builder, radii, tmp_path):
    small = ["--model=tests.examples.test_sweep:normalised", "--total_rounds=1", "--seeds=0"]
    grid = [f"--grid=sharpness_aware.radius={','.join(radii)}", "--validation_fraction=0.2"]
    sweep.main([*RULES, *grid, *builder, *small, f"--output_dir={tmp_path}"])
    losses = set()
    for radius in radii:
        (run,) = tmp_path.glob(f"*radius={radius}*")
        specs = json.loads((run / "run.json").read_text())["setting"]["--rule"]
        fields = [spec.rpartition(",")[2] for spec in specs]
        assert fields == ["strength=0.75", "temperature=3.5", f"radius={radius}", "epsilon=0.125"]
        (row,) = table(run / "metrics.csv")
        assert float(row["distillation_divergence"]) > 0 and float(row["extrapolation_step"]) >= 1
        assert row["clients_dropped"] == "0"
        losses.add(row["validation_loss"])
    assert len(losses) == len(radii)
