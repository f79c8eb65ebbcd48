"""The flags for tiers and for images, from the command line to a report."""

import numpy as np
import pytest
import tensorflow as tf

from experiments import emnist
from experiments.reports.grouping import group_by_seed
from experiments.reports.recorded import find_runs
from tests.experiments.binaries import refusal
from tests.training.runs import table

TIERS = ["--keep=0.25", "--keep=1.0"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["--tier_shares=0.5,0.5"],
            "it needs several --keep or counts of --keys, or --lowest_tier",
        ),
        ([*TIERS, "--tier_shares=0.5,0.3,0.2"], "one for each of 2 tiers"),
        (["--keys=a=1,2", "--keys=b=3", "--tier_shares=0.5,0.3,0.2"], "one for each of 2 tiers"),
        (["--keys=a=1", "--tier_shares=0.5,0.5"], "--tier_shares has no effect"),
        ([*TIERS, "--keys=a=1,2,3"], "--keep has 2 and --keys=a has 3"),
        (["--keep=auto", "--keys=a=1,2"], "one count"),
        ([*TIERS, "--tier_shares=0.5,0.5", "--tier_file=a.csv"], "and no --tier_shares"),
        ([*TIERS, "--clients_per_tier=4,3.5"], "a whole number for each tier"),
        (["--algorithm=fed_avg", "--lowest_tier=1"], "add --tier_shares"),
        (["--tier_shares=0.5,0.5", "--lowest_tier=1", "--rule=attack"], "would not hold"),
        (
            ["--tier_shares=.5,.5", "--lowest_tier=1", "--rule=tff_fl.rules:Attack"],
            "would not hold",
        ),
        (["--algorithm=fed_avg", "--tier_layers=logits"], "--tier_layers has no effect"),
        (["--algorithm=gossip", "--flip_images"], "--flip_images has no effect"),
        (["--algorithm=fed_sgd", "--running_mean=0.9"], "--running_mean has no effect"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(arguments, words, capsys):
    assert words in refusal(emnist.main, capsys, arguments)


@pytest.mark.slow
def test_a_file_of_tiers_serves_a_run_and_its_plain_baseline(tmp_path):
    rows = np.arange(80)
    pixels = np.random.default_rng(0).integers(256, size=(80, 8, 8, 3), dtype=np.uint8)
    clients = np.array(list("abbcccdddd"))[rows % 10]
    np.savez(tmp_path / "a.npz", pixels=pixels, label=rows % 3, client=clients, is_test=rows >= 70)
    (tmp_path / "tiers.csv").write_text("client,tier\na,1\nb,0\nc,1\nd,0\n")
    common = [f"--data={tmp_path}/a.npz", f"--tier_file={tmp_path}/tiers.csv", "--total_rounds=1"]
    common += ["--model=mlp", "--scale_channels", "--flip_images", "--shift_images=1"]
    ours = [*TIERS, "--clients_per_tier=0,2", "--tier_layers=logits", "--rule=nested"]
    emnist.main([*common, *ours, "--running_mean=0.9", f"--output_dir={tmp_path}/ours"])
    emnist.main(
        [*common, "--algorithm=fed_avg", "--lowest_tier=1", f"--output_dir={tmp_path}/plain"]
    )

    for name in "ours", "plain":
        [row] = table(tmp_path / name / "metrics.csv")
        assert int(row["train_examples"]) == 7 * (1 + 3)
        logits = tf.keras.models.load_model(tmp_path / name / "model.keras")(pixels[70:] / 255)
        losses = tf.keras.losses.sparse_categorical_crossentropy(rows[70:] % 3, logits, True)
        assert float(row["test_loss"]) == pytest.approx(np.mean(losses), rel=1e-4)
    emnist.main([f"--flagfile={tmp_path}/ours/run.flags", f"--output_dir={tmp_path}/ours"])
    again = [common[0], f"--model={tmp_path}/plain/model.keras", "--algorithm=fed_avg"]
    emnist.main(
        [*again, "--total_rounds=1", "--client_learning_rate=0", f"--output_dir={tmp_path}/b"]
    )
    [unchanged] = table(tmp_path / "b/metrics.csv")
    assert float(unchanged["test_loss"]) == pytest.approx(float(row["test_loss"]), rel=1e-5)


@pytest.mark.slow
def test_seeds_share_a_row_although_they_deal_other_tiers(tmp_path):
    common = ["--model=mlp", "--total_rounds=1", "--partition=dirichlet", "--tier_shares=0.7,0.3"]
    for seed in 0, 1:
        arguments = [*common, *TIERS, "--lowest_tier=1", f"--seed={seed}"]
        emnist.main([*arguments, f"--output_dir={tmp_path}/{seed}"])
    [(_, runs)] = group_by_seed(find_runs([tmp_path]))
    assert runs[0].training_examples != runs[1].training_examples
