import shutil

import numpy as np
import pytest

from experiments import emnist, report, sweep
from experiments.flags import grid
from experiments.flags.options import Options
from tests.experiments.binaries import OWN, PARTS, ROOT, refusal
from tests.experiments.written_runs import read_csv, table_in

SMALL = ["--model=mlp", "--algorithm=fed_avg", "--clients_per_round=3", "--total_rounds=2"]
HELD_OUT = "--validation_fraction=0.25"
FLAGS = {flag.name: flag for group in emnist.GROUPS.values() for flag in group}


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    """The test labels are the wrong ones, so the setting that learns is the worst on them."""
    x = np.random.default_rng(0).normal(size=(600, 4)).astype(np.float32)
    y = (x[:, 0] > 0).astype(np.int64)
    path = tmp_path_factory.mktemp("data") / "flipped.npz"
    np.savez(path, x_train=x[:480], y_train=y[:480], x_test=x[480:], y_test=1 - y[480:])
    return [*SMALL, f"--data={path}", "--num_clients=4", HELD_OUT]


@pytest.fixture(scope="module")
def swept(common, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    rates = "--grid=client_learning_rate=0,0.2"
    sweep.main([*common, rates, "--seeds=0,1", f"--output_dir={folder}"])
    return folder


def metrics(folder, rate, seed=0):
    return read_csv(folder / f"client_learning_rate={rate},seed={seed}" / "metrics.csv")


def finals(folder, rate, column):
    return [float(metrics(folder, rate, seed)[-1][column]) for seed in (0, 1)]


def untimed(rows):
    return [row | {"seconds": ""} for row in rows]


@pytest.mark.slow
def test_it_chooses_on_validation_clients_although_the_test_set_disagrees(swept):
    assert np.mean(finals(swept, 0, "test_accuracy")) > np.mean(finals(swept, 0.2, "test_accuracy"))
    rows = read_csv(swept / "sweep.csv")
    assert [(row["client_learning_rate"], row["chosen"]) for row in rows] == [
        ("0", "no"),
        ("0.2", "yes"),
    ]
    for row in rows:
        scores = finals(swept, row["client_learning_rate"], "validation_accuracy")
        assert float(row["validation_accuracy"]) == pytest.approx(np.mean(scores))
        assert float(row["deviation"]) == pytest.approx(np.std(scores, ddof=1))
        assert not any("test" in name for name in row)


@pytest.mark.slow
def test_it_chooses_what_reaches_a_value_soonest(common, tmp_path, capsys):
    command = [*common, "--grid=client_learning_rate=0,0.2", "--deadline=60", "--total_rounds=1"]
    command.append(f"--output_dir={tmp_path}")
    assert "more --total_rounds" in refusal(sweep.main, capsys, [*command, "--soonest_to=1"])
    (row,) = metrics(tmp_path, 0.2)
    sweep.main([*command, f"--soonest_to={float(row['validation_accuracy']) - 1e-6}"])
    missed, reached = read_csv(tmp_path / "sweep.csv")
    assert (missed["reached"], reached["chosen"]) == ("0", "yes")
    seconds = float(reached["simulated_seconds_to_target"])
    assert seconds == pytest.approx(float(row["simulated_seconds"]), abs=1e-8)


@pytest.mark.slow
def test_best_flags_repeats_the_chosen_run(swept, tmp_path):
    emnist.main([f"--flagfile={swept}/best.flags", "--seed=1", f"--output_dir={tmp_path}"])
    assert untimed(read_csv(tmp_path / "metrics.csv")) == untimed(metrics(swept, 0.2, seed=1))


@pytest.mark.slow
def test_the_report_reads_a_sweep(swept, capsys):
    report.main([str(swept)])
    row = next(r for r in table_in(capsys.readouterr().out) if "rate=0.2" in r["Run"])
    percent = 100 * np.array(finals(swept, 0.2, "test_accuracy"))
    assert row["`test_accuracy`"] == f"{percent.mean():.2f} ± {percent.std(ddof=1):.2f}%"


@pytest.mark.slow
def test_it_resumes_with_more_values_and_rounds_and_survives_divergence(common, swept, tmp_path):
    folder = shutil.copytree(swept, tmp_path / "moved")
    more = ["--grid=client_learning_rate=1e30,0,0.2", "--total_rounds=6"]
    sweep.main([*common, *more, "--metric=validation_loss", f"--output_dir={folder}"])
    extended = metrics(folder, 0.2)
    assert len(extended) == 6
    assert extended[0] == metrics(swept, 0.2)[0]  # With its seconds, so it was not trained again.
    rows = [(row["diverged"], row["chosen"]) for row in read_csv(folder / "sweep.csv")]
    assert rows == [("1", "no"), ("0", "no"), ("0", "yes")]


@pytest.mark.slow
def test_other_settings_do_not_take_over_its_runs(common, swept, capsys):
    before = (swept / "sweep.csv").read_text(), metrics(swept, 0)
    changed = ["--grid=client_learning_rate=0,0.2", "--client_batch_size=7"]
    line = refusal(sweep.main, capsys, [*common, *changed, f"--output_dir={swept}"])
    assert "--client_batch_size was 20 and is now 7" in line
    assert ((swept / "sweep.csv").read_text(), metrics(swept, 0)) == before


@pytest.mark.slow
def test_it_starts_afresh_when_told_to_and_without_a_choice_needs_no_validation_clients(
    common, swept, tmp_path
):
    folder = shutil.copytree(swept, tmp_path / "again")
    changed = ["--grid=client_learning_rate=0.2", "--validation_fraction=0", "--total_rounds=1"]
    sweep.main([*common, *changed, "--nochoose", "--start_afresh", f"--output_dir={folder}"])
    assert len(metrics(folder, 0.2)) == 1 and metrics(folder, 0) == metrics(swept, 0)
    (row,) = read_csv(folder / "sweep.csv")
    assert row == {"client_learning_rate": "0.2", "seeds": "1", "diverged": "0"}
    assert not (folder / "best.flags").exists()


@pytest.mark.slow
def test_ray_gives_the_same_runs(common, swept, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # Where Ray's workers find `experiments`.
    rates = "--grid=client_learning_rate=0,0.2"
    sweep.main([*common, rates, "--runtime=ray", f"--output_dir={tmp_path}"])
    for rate in 0, 0.2:
        assert untimed(metrics(tmp_path, rate)) == untimed(metrics(swept, rate))
    assert "--client_learning_rate=0.2\n" in (tmp_path / "best.flags").read_text()


@pytest.mark.slow
def test_it_survives_a_setting_that_fails_and_names_ties_and_edges(common, tmp_path, capsys):
    command = [*common, "--total_rounds=1", f"--output_dir={tmp_path}"]
    sweep.main([*command, "--grid=deadline=1e-9,1000"])
    failed, finished = read_csv(tmp_path / "sweep.csv")
    assert (failed["failed"], failed["diverged"], finished["chosen"]) == ("1", "0", "yes")
    printed = capsys.readouterr().out
    assert "deadline" in failed["cause"] and f"did not finish: {failed['cause']}" in printed
    assert "deadline=1000 lies at the edge of its grid, so a higher" in printed

    sweep.main([*command, "--grid=deadline=1000,2000"])  # Everyone meets both.
    assert [row["chosen"] for row in read_csv(tmp_path / "sweep.csv")] == ["tie", "tie"]
    assert "none is chosen" in capsys.readouterr().out and not (tmp_path / "best.flags").exists()


def test_a_mistake_in_every_setting_ends_it_after_three_runs(tmp_path, capsys):
    grid = "--grid=client_learning_rate=1,2,3,4,5", "--grid=client_batch_size=1,2"
    with pytest.raises(SystemExit):
        sweep.main([*grid, HELD_OUT, f"--data={tmp_path}/absent.csv", f"--output_dir={tmp_path}"])
    printed, errors = capsys.readouterr()
    assert printed.count(" of 10, ") == 3 and "absent.csv" in errors.splitlines()[-1]


def test_only_an_end_that_could_be_passed_is_an_edge():
    axes = ["client_learning_rate=0.1,1e-2,1", "keep=0.5,1.0", "client_momentum=0,0.9", "model=a,b"]
    settings = grid.settings_of(axes, FLAGS, 1)
    inside = {"client_learning_rate": "0.1", "keep": "1.0", "client_momentum": "0", "model": "a"}
    assert grid.edges(inside, settings) == {}
    outside = inside | {"client_learning_rate": "1e-2", "client_momentum": "0.9"}
    found = grid.edges(outside, settings)
    assert found == {"client_learning_rate": "lower", "client_momentum": "higher"}


def test_a_grid_spans_tiers_layers_switches_and_flag_files():
    axes = ["keep=0.25+1.0;dense_1=5,dense_2=7", "only_digits=true", "flagfile=tiers_static.flags"]
    settings = grid.settings_of(axes, FLAGS, seeds=1)
    common = ["--keep=0.9", "--total_rounds=3"]
    first, second = (Options(emnist.GROUPS, grid.arguments_of(s, common, FLAGS)) for s in settings)
    assert (first.take("keep"), second.take("keep")) == (["0.25", "1.0"], ["dense_1=5,dense_2=7"])
    found = [first.take(name) for name in ("only_digits", "selection", "total_rounds")]
    assert found == [True, "static", 3]


@pytest.mark.slow
def test_it_varies_a_field_and_chooses_on_a_metric_of_runs_that_stopped_early(
    common, tmp_path, capsys
):
    (tmp_path / "a.flags").write_text("--metric=sparse_top_k_categorical_accuracy,k=1,name=hits\n")
    arguments = [*common, f"--model={OWN}:logits", f"--flagfile={tmp_path}/a.flags"]
    arguments += [f"--rule={PARTS}:ScaledSteps", "--grid=scaled_steps.factor=-0.5,2"]
    arguments += [f"--callback={PARTS}:StopAfter,rounds=3", "--total_rounds=9"]
    sweep.main([*arguments, "--metric=validation_hits", "--mode=max", f"--output_dir={tmp_path}/s"])
    rows = read_csv(tmp_path / "s/sweep.csv")
    found = [(row["scaled_steps.factor"], row["diverged"], row["chosen"]) for row in rows]
    assert found == [("-0.5", "0", "no"), ("2", "0", "yes")]
    chosen = read_csv(tmp_path / "s/scaled_steps.factor=2,seed=0/metrics.csv")
    assert float(rows[1]["validation_hits"]) == float(chosen[-1]["validation_accuracy"])
    ran = (tmp_path / "s/scaled_steps.factor=2,seed=0/run.flags").read_text().splitlines()
    best = (tmp_path / "s/best.flags").read_text().splitlines()
    assert best == [line for line in ran if not line.startswith(("--seed=", "--output_dir="))]

    capsys.readouterr()
    report.main([f"{tmp_path}/s"])
    assert [(row["Run"], row["Rounds"]) for row in table_in(capsys.readouterr().out)] == [
        (f"`scaled_steps.factor={factor}`", "3 (stopped early)") for factor in (-0.5, 2.0)
    ]


@pytest.mark.parametrize(
    ("axes", "flag", "values"),
    [
        (["proximal.strength=1,2"], "rule", [["scaffold", f"proximal,strength={n}"] for n in "12"]),
        (["rule=none,scaffold"], "rule", [["none"], ["scaffold"]]),
        (["rule=a,b=1e+3+c;d"], "rule", [["a,b=1e+3", "c"], ["d"]]),
        (["rule=m:OwnRule", "own_rule.widths=1,2;"], "rule", [["m:OwnRule,widths=1,2"]]),
        (["server_schedule.warmup=3"], "server_schedule", ["cosine,warmup=3"]),
    ],
)
def test_a_grid_spans_fields_and_whole_specs(axes, flag, values):
    common = ["--rule=scaffold", "--rule=proximal,strength=9", "--server_schedule=cosine"]
    runs = (grid.arguments_of(each, common, FLAGS) for each in grid.settings_of(axes, FLAGS, 1))
    assert [Options(emnist.GROUPS, arguments).take(flag) for arguments in runs] == values


def test_every_value_gets_a_folder_of_its_own():
    values = ["../a", "..%2Fa", "a,seed=1", "é" * 300, "é" * 301]
    names = {grid.folder_name({"data": value}, 0) for value in values}
    assert len(names) == len(values)
    assert all("/" not in name and len(name.encode()) < 256 for name in names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid=keep=0.5,0.8"], "--validation_fraction=0.1, or pass --nochoose"),
        (["--grid=validation_fraction=0.1,0"], "never on the test set"),
        (["--binary=timeseries", "--grid=window=3,6"], "never on the test set"),
        (["--grid=keep=0.5,0.8", HELD_OUT, "--metric=test_accuracy"], "not measured on validation"),
        (["--grid=client_learning_rat=1,2"], "Did you mean client_learning_rate?"),
        (["--grid=client_learning_rate=1,fast", HELD_OUT], "fast"),
        (["--grid=algorithm=submodel,fed_avg", "--keep=0.5", HELD_OUT], "--keep has no effect"),
        (["--grid=keep=0.5,0.5"], "values that differ"),
        (["--grid=keep"], "values that differ"),
        (["--grid=model=2nn,typo", HELD_OUT], "--model=typo is unknown"),
        (["--grid=shrink_model=0.5,x", HELD_OUT], "--shrink_model=x cannot be read"),
        (["--grid=keep=0.5", "--grid=keep=0.8"], "twice"),
        (["--grid=proximal.strength=1,2", HELD_OUT], "--rule=proximal"),
        (["--rule=proximal", "--grid=proximal.mu=1,2", HELD_OUT], "Its fields are strength"),
        (["--rule=proximal", "--grid=proximal.strength=1,-1", HELD_OUT], "give 0 or more"),
        (["--rule=proximal", "--rule=proximal", "--grid=proximal.strength=1"], "could mean"),
        (["--grid=rule=proximal,strength=1"], "Put ; between"),
        (["--binary=timeseries", "--grid=loss=none,huber", HELD_OUT], "cannot compare them"),
        (
            [
                "--grid=keep=0.5,1",
                f"--metric={PARTS}:mean_label",
                "--metric=validation_x",
                HELD_OUT,
            ],
            "--mode=max",
        ),
        (["--task=regression", "--grid=loss=none,huber", HELD_OUT], "cannot compare them"),
        (["--metric=validation_loss", "--nochoose"], "no effect"),
        (["--soonest_to=0.8", "--nochoose"], "no effect"),
        (["--grid=keep=0.5,1", HELD_OUT, "--soonest_to=0.8", "--last_rounds=5"], "Leave out"),
        (["--rule=ditto", "--grid=ditto.strength=1,2", HELD_OUT], "cannot choose Ditto"),
        (["--grid=rule=ditto;ditto,strength=2", HELD_OUT], "cannot choose Ditto"),
        ([f"--rule={PARTS}:Tethered", "--grid=tethered.strength=1,2", HELD_OUT], "choose Ditto"),
        (["--grid=class_weights=none,even", HELD_OUT], "Give balanced"),
        (["--grid=seed=0,1"], "Use --seeds"),
        (["--seeds=0,0"], "whole numbers that differ"),
        (["--cpus_per_run=2"], "needs --runtime=ray"),
        (["--binary=other"], "emnist|timeseries"),
        (["--output_dir="], "needs --output_dir"),
        ([f"--grid={name}={','.join(map(str, range(200)))}" for name in ("keep", "delta")], "most"),
    ],
)
def test_mistakes_show_before_any_run(arguments, message, tmp_path, capsys):
    assert message in refusal(sweep.main, capsys, [f"--output_dir={tmp_path}", *arguments])
    assert not list(tmp_path.iterdir())
