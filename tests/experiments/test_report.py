import json
import subprocess
import sys
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest

import tff_fl
from experiments import report
from experiments.reports import plots
from experiments.reports.comparison import Experiment
from experiments.reports.recorded import read_run
from experiments.reports.tables import as_latex
from tests.algorithms import problems
from tests.experiments.binaries import ROOT, refusal
from tests.experiments.written_runs import flags_of, read_csv, table_in, with_columns, write_run
from tff_fl._internal import figures

ACCURACY = "`test_accuracy`"


@pytest.fixture
def rows(capsys):
    def of(*arguments):
        report.main([str(each) for each in arguments])
        return table_in(capsys.readouterr().out)

    return of


@pytest.fixture
def two_rates(tmp_path):
    for rate, seed, accuracies in [
        (0.1, 0, [0.5, 0.9, 0.8]),
        (0.1, 1, [0.3, 0.7, 0.9]),
        (0.2, 0, [0.2, 0.4, 0.6]),
    ]:
        flags = {"model": "2nn", "rate": rate, "seed": seed}
        write_run(tmp_path / f"runs/{rate}_{seed}", accuracies, flags=flags, every=2)
    return tmp_path / "runs"


def test_seeds_share_a_row_with_mean_deviation_rounds_and_bytes(rows, two_rates):
    first, second = rows(two_rates, "--target=0.9")
    assert first == {
        "Run": "`rate=0.1`",
        "Seeds": "2",
        "Rounds": "6",
        ACCURACY: f"85.00 ± {np.std([80, 90], ddof=1):.2f}%",
        "Rounds to target": f"5.0 ± {np.std([4, 6], ddof=1):.1f} to 90%",
        "Bytes down": "6.0 kB",
        "Bytes up": "3.0 kB",
    }
    assert (second[ACCURACY], second["Rounds to target"]) == ("60.00%", "90% not reached")


def test_last_rounds_average_and_a_loss_counts_downwards(rows, two_rates):
    assert rows(two_rates, "--last_rounds=4")[1][ACCURACY] == "50.00% (mean of 2 evaluations)"
    first, second = rows(two_rates, "--metric=test_loss", "--target=0.65")
    assert (second["`test_loss`"], second["Rounds to target"]) == ("0.4", "4 to 0.65")
    assert first["Rounds to target"].startswith("3.0 ±")


def test_the_plots_show_the_mean_against_rounds_and_bytes(rows, two_rates, tmp_path, monkeypatch):
    drawn, save = [], matplotlib.figure.Figure.savefig
    monkeypatch.setattr(
        matplotlib.figure.Figure,
        "savefig",
        lambda f, *a, **k: (drawn.append(f), save(f, *a, **k)),
    )
    printed = rows(two_rates, f"--output_dir={tmp_path}/out")
    assert table_in((tmp_path / "out/report.md").read_text()) == printed
    assert (tmp_path / "out/report.png").read_bytes().startswith(b"\x89PNG")
    by_round, by_bytes = (axes.lines[0].get_xydata() for axes in drawn[0].axes)
    np.testing.assert_allclose(by_round, [[2, 0.4], [4, 0.8], [6, 0.85]])
    np.testing.assert_allclose(by_bytes, [[3000, 0.4], [6000, 0.8], [9000, 0.85]])


def test_no_mean_leaves_out_a_seed_that_failed(rows, tmp_path):
    for seed, last in enumerate([0.9, 0.8, float("nan")]):
        write_run(tmp_path / str(seed), [0.5, last], flags={"model": "2nn", "seed": seed})
    (row,) = rows(tmp_path, "--target=0.8")
    assert row[ACCURACY] == "no finite figure for 1 of 3 seeds"
    assert row["Rounds to target"] == "80% reached by 2 of 3 seeds"


def test_a_seed_that_diverged_before_its_first_evaluation_has_a_row(rows, tmp_path):
    write_run(tmp_path / "a", [0.5], flags={"model": "2nn"})
    lost = write_run(tmp_path / "b", [], flags={"model": "2nn", "seed": 1}, total=9)
    header = "round,train_examples,test_loss,bytes_down,bytes_up"
    (lost / "metrics.csv").write_text(f"{header}\n1,50,,8,8\n2,0,,8,8\n")
    assert [row["Rounds"] for row in rows(tmp_path, f"--output_dir={tmp_path}/out")] == [
        "1",
        "2 (diverged)",
    ]


def test_seeds_that_were_evaluated_unequally_often_are_measured_alike(rows, tmp_path):
    for seed, every in enumerate([1, 2]):
        flags = {"model": "2nn", "seed": seed, "rounds_per_eval": every}
        write_run(tmp_path / str(seed), [0.9] * (4 // every), flags=flags, every=every)
    assert rows(tmp_path, "--target=0.8")[0]["Rounds to target"] == "2.0 ± 0.0 to 80%"


def test_an_unfinished_run_is_marked_and_kept_out_of_the_mean(rows, tmp_path):
    write_run(tmp_path / "a", [0.5, 0.6, 0.7], flags={"model": "2nn"})
    running = write_run(tmp_path / "b", [0.1], flags={"model": "2nn", "seed": 1}, total=3)
    with (running / "metrics.csv").open("a") as file:
        file.write("2,1.0,0.4,0.")
    write_run(tmp_path / "c", [], flags={"model": "2nn", "seed": 2}, total=3)
    found = [(row["Rounds"], row[ACCURACY]) for row in rows(tmp_path)]
    assert found == [("3", "70.00%"), ("1 (unfinished)", "10.00%")]


def test_a_label_names_a_shrunk_model(rows, tmp_path):
    write_run(tmp_path / "a", [0.5], flags={"algorithm": "submodel", "keep": 0.5})
    write_run(tmp_path / "b", [0.5], flags={"algorithm": "fed_avg", "shrink_model": 0.5})
    labels = [row["Run"] for row in rows(tmp_path)]
    assert labels == ["`algorithm=submodel`", "`algorithm=fed_avg shrink_model=0.5`"]


def test_keyed_runs_are_not_taken_for_seeds_of_fed_avg(rows, tmp_path):
    write_run(tmp_path / "fed_avg", [0.5], flags={"max_keys": 30})
    record = write_run(tmp_path / "keyed", [0.7], flags={"max_keys": 30, "seed": 1}) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"algorithm": {"max_keys": 30}}))
    assert [row[ACCURACY] for row in rows(tmp_path)] == ["50.00%", "70.00%"]


def amend(folder, name, **parts):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | parts))


def test_seeds_that_stopped_early_share_a_row_that_says_so(rows, tmp_path):
    for seed, accuracies in enumerate([[0.5, 0.6], [0.5, 0.6, 0.7, 0.8], [0.5, 0.6, 0.7]]):
        run = write_run(tmp_path / str(seed), accuracies, flags={"a": 1, "seed": seed}, total=4)
        summary = {} if seed == 1 else {"stopped": "no gain"}
        (run / "summary.json").write_text(json.dumps(summary))
    (row,) = rows(tmp_path, f"--output_dir={tmp_path}/out")
    assert (row["Rounds"], row[ACCURACY]) == ("2 to 4 (2 of 3 stopped early)", "70.00 ± 10.00%")


def test_a_label_names_the_rules(rows, tmp_path):
    write_run(tmp_path / "a", [0.5], flags={"model": "2nn"})
    write_run(tmp_path / "b", [0.5], flags={"model": "2nn", "rule": "proximal,strength=0.1"})
    assert [row["Run"] for row in rows(tmp_path)] == ["`rule=none`", "`rule=proximal,strength=0.1`"]


def test_among_runs_of_the_same_rules_a_label_names_the_field(rows, tmp_path):
    for size in "1e+20", "2":
        rule = f"proximal,strength=0.1+mine:SignMask,size={size},depth=1"
        write_run(tmp_path / size, [0.5], flags={"rule": rule})
    assert [row["Run"] for row in rows(tmp_path)] == [
        "`sign_mask.size=1e+20`",
        "`sign_mask.size=2`",
    ]


@pytest.mark.parametrize(("name", "more"), [("test_auc", []), ("test_hits", ["--mode=max"])])
def test_a_target_is_reached_from_below_where_more_is_better(rows, tmp_path, name, more):
    table = write_run(tmp_path / "a", [0.25, 0.75]) / "metrics.csv"
    table.write_text(table.read_text().replace("test_accuracy", name))
    (row,) = rows(tmp_path, f"--metric={name}", "--target=0.5", *more)
    assert row["Rounds to target"] == "2 to 0.5"


@pytest.mark.slow
def test_runs_made_in_python_group_by_seed(rows, tmp_path, local):
    np.savez(tmp_path / "rows.npz", **dict(zip("xy", problems.examples(0, 60), strict=True)))
    for seed, strength in enumerate([0.1, 0.1, 0.5]):
        data = tff_fl.data.load(tmp_path / "rows.npz", num_clients=3, seed=seed)
        rules = [tff_fl.rules.Proximal(strength)]
        process = tff_fl.build_fed_avg(
            problems.mlp_fn, client_optimizer=problems.sgd(0.1), rules=rules, seed=seed
        )
        tff_fl.training.run(process, data, output_dir=tmp_path / f"runs/{seed}", total_rounds=1)
    found = [(row["Run"], row["Seeds"]) for row in rows(tmp_path / "runs")]
    assert found == [("`proximal.strength=0.1`", "2"), ("`proximal.strength=0.5`", "1")]
    amend(tmp_path / "runs/1", "run.json", **dealt_from("other data"))
    assert [row["Seeds"] for row in rows(tmp_path / "runs")] == ["1", "1", "1"]


def computing(value):
    return {"behaviour": {"outputs": {"values": [value], "tolerance": 1e-3}}}


def dealt_from(digest):
    return {"provenance": {"the digest of the data before its split": digest}}


@pytest.mark.parametrize(
    ("path", "second", "seeds"),
    [
        ("a.csv", computing(1.00001), ["2"]),
        ("moved.csv", {}, ["2"]),
        ("a.csv", {"algorithm": {"seed": 1}}, ["2"]),
        ("a.csv", {"behaviour": {}, "provenance": {}}, ["2"]),  # As of the first release.
        ("b.csv", {"provenance": {}}, ["1", "1"]),
        ("a.csv", computing(1.1), ["1", "1"]),
        ("a.csv", {"model": {"dense.units": 9}}, ["1", "1"]),
        ("a.csv", dealt_from("other"), ["1", "1"]),
    ],
)
def test_only_one_model_on_one_data_set_shares_a_row(rows, tmp_path, path, second, seeds):
    for seed, data in enumerate(["a.csv", path]):
        run = write_run(tmp_path / str(seed), [0.5], flags={"data": data, "seed": seed})
        examples = {"the number of training examples": 9, "the digest of the examples": f"d{seed}"}
        amend(run, "run.json", **computing(1.0), **dealt_from("d0"), **{"data set": examples})
    amend(run, "run.json", **second)
    assert [row["Seeds"] for row in rows(tmp_path)] == seeds


@pytest.mark.parametrize(
    ("kept", "message"),
    [([1, 4], "lacks 2 of 4 rounds"), ([1, 2, 3], "from round 4"), ([1, 2, 2, 3, 4], "2 twice")],
)
def test_a_table_that_lost_or_gained_rows_is_refused(tmp_path, capsys, kept, message):
    run = write_run(tmp_path / "a", [0.1, 0.2, 0.3, 0.4])
    amend(run, "summary.json", last_round={"round": 4})
    lines = (run / "metrics.csv").read_text().splitlines(keepends=True)
    (run / "metrics.csv").write_text("".join(lines[at] for at in [0, *kept]))
    assert message in refusal(report.main, capsys, [str(run)])


def test_a_run_with_no_accuracy_and_no_bytes_shows_its_loss(rows, tmp_path):
    table = write_run(tmp_path / "a", [0.25]) / "metrics.csv"
    table.write_text(table.read_text().replace("0.25,1000,500", ",,"))
    assert rows(tmp_path) == [
        {"Run": f"`{table.parent}`", "Seeds": "1", "Rounds": "1", "`test_loss`": "0.75"}
    ]


def test_copies_and_library_runs_are_not_taken_for_seeds(rows, tmp_path):
    for name, flags in {"a": {"model": "2nn"}, "b": {"model": "2nn"}, "c": None, "d": None}.items():
        write_run(tmp_path / name, [0.5], flags=flags)
    found = [(row["Run"], row["Seeds"]) for row in rows(tmp_path, tmp_path / "a")]
    assert found == [(f"`{tmp_path / name}`", "1") for name in "abcd"]


def test_the_papers_figure_stands_only_beside_its_recipe_and_data(rows, tmp_path):
    flags = flags_of("mcmahan_2nn_iid")
    write_run(tmp_path / "a", [0.9, 0.97], flags=flags, examples=60_000)
    write_run(tmp_path / "b", [0.9, 0.97], flags=flags | {"data": "digits"}, examples=1437)
    write_run(tmp_path / "c", [0.9, 0.97], flags=flags | {"clip_norm": 1}, examples=60_000)
    write_run(tmp_path / "d", [0.9, 0.97], flags=flags | {"data": "fashion_mnist"}, examples=60_000)
    assert [(row["Rounds to target"], row["Paper"]) for row in rows(tmp_path)] == [
        ("2 to 97%", "87 rounds (second hand) to 97%"),
        *[("", "")] * 3,
    ]
    assert "Paper" not in rows(tmp_path, "--metric=test_loss")[0]


def test_names_stay_text_and_a_resaved_table_reads_the_same(rows, tmp_path):
    run = write_run(tmp_path / r"_a|b`$\x$", [0.5, 0.75])
    before = rows(run, f"--output_dir={tmp_path}/out")
    assert before[0]["Run"] == rf"`` {tmp_path}/_a\|b`$\x$ ``"
    table = run / "metrics.csv"
    table.write_text(table.read_text().strip(), "utf-8-sig")
    assert rows(run) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the folders"),
        (["absent"], "no run in absent"),
        (["a", "--target=97"], "such as 0.97"),
        (["a", "--metric=accuracy"], "one of ['test_loss', 'test_accuracy']"),
        (["a", "--metric=seconds", "--target=1"], "--mode=max"),
        (["damaged"], "in damaged is not as a run wrote it"),
        (["new"], "evaluated yet"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(Path("a"), [0.5])
    write_run(Path("new"), [], total=5)
    (write_run(Path("damaged"), [0.5]) / "metrics.csv").write_text("round;test_loss\n1;0,5\n")
    assert message in refusal(report.main, capsys, arguments)


@pytest.mark.slow
def test_it_does_not_start_tensorflow(two_rates, tmp_path):
    script = "from experiments import report; import sys; report.main(); print(list(sys.modules))"
    command = [sys.executable, "-c", script, two_rates, f"--output_dir={tmp_path}/out"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "'matplotlib'" in printed and "'tensorflow'" not in printed


def tiered_and_plain(folder):
    common = {"model": "2nn"}
    tiers = write_run(folder / "a", [0.8], flags=common | {"keep": "0.5"}) / "metrics.csv"
    header, row = tiers.read_text().split()
    tiers.write_text(f"{header},test_accuracy_keep_1.0,test_accuracy_keep_0.5\n{row},0.8,0.7\n")
    write_run(folder / "b", [0.65], flags=common | {"shrink_model": ".50"})
    write_run(folder / "c", [0.85], flags=common)
    write_run(folder / "d", [0.99], flags=common | {"data": "other.csv"})
    return folder


def test_each_tier_has_a_column_in_which_its_plain_model_stands(rows, tmp_path):
    found = rows(tiered_and_plain(tmp_path / "runs"), f"--output_dir={tmp_path}")
    assert [(row["`keep=0.5`"], row["`keep=1.0`"], row["Bytes up"]) for row in found] == [
        ("70.00%", "80.00%", "500.0 B"),
        ("65.00%", "", "500.0 B"),
        ("", "85.00%", "500.0 B"),
        ("", "", "500.0 B"),
        ("65.00%", "85.00%", "1.0 kB"),
    ]
    numbers = read_csv(tmp_path / "report.csv")
    assert [row["keep_0.5"] for row in numbers] == ["0.7", "0.65", "", "", "0.65"]
    for name in "report", "report_rounds", "report_bytes", "report_tiers":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/Type3" not in (tmp_path / f"{name}.pdf").read_bytes()


@pytest.mark.parametrize("flag", ["--horizon=6", "--shrink_model=0.5"])
def test_a_plain_run_of_another_task_or_size_stands_in_no_tiers_column(flag, rows, tmp_path):
    with (tiered_and_plain(tmp_path) / "a" / "run.flags").open("a") as file:
        file.write(f"{flag}\n")
    assert [row["`keep=0.5`"] for row in rows(tmp_path)] == ["70.00%", "", "", ""]


def test_tiers_by_depth_and_by_width_share_columns_by_number(rows, tmp_path):
    def write(name, accuracy, tiers=(), shares="0.7,0.3", **flags):
        run = write_run(tmp_path / "runs" / name, [accuracy], flags=flags | {"tier_shares": shares})
        with_columns(run, **{f"test_accuracy_keep_{tier}": figure for tier, figure in tiers})

    write("a", 0.8, [("exits_1", 0.7), ("exits_2", 0.8)], exit_after="dense_1")
    write("b", 0.6, [("1.0", 0.6), ("0.5", 0.5)], keep="1.0+0.5")
    write("c", 0.4, shorten_model="dense_1", lowest_tier=0)
    write("d", 0.3, shares="0.5,0.5", lowest_tier=1)
    write("e", 0.2, train_layers="cyclic")
    found = rows(*sorted((tmp_path / "runs").iterdir()), f"--output_dir={tmp_path}")
    assert [(row["Tier 0"], row["Tier 1"]) for row in found] == [
        ("70.00%", "80.00%"),
        ("60.00%", "50.00%"),
        ("40.00%", ""),
        ("", ""),
        ("", ""),
    ]
    assert [row["tier_0"] for row in read_csv(tmp_path / "report.csv")][:3] == ["0.7", "0.6", "0.4"]


@pytest.mark.parametrize("flag", ["--shorten_model=dense_1", "--train_layers=cyclic"])
def test_a_part_of_the_layers_is_not_the_plain_whole_model(flag, rows, tmp_path):
    with (tiered_and_plain(tmp_path) / "c" / "run.flags").open("a") as file:
        file.write(f"{flag}\n")
    assert "85.00%" not in [row["`keep=1.0`"] for row in rows(tmp_path)]


def test_labels_stay_text_in_every_table(rows, two_rates, tmp_path, capsys):
    labels = ["=1+1", r"[a] 5% & $\bad_{|"]
    found = rows(two_rates, *(f"--label={x}" for x in labels), f"--output_dir={tmp_path}")
    assert [row["Run"] for row in found] == ["`=1+1`", r"`[a] 5% & $\bad_{\|`"]
    assert [row["run"] for row in read_csv(tmp_path / "report.csv")] == [f"'{x}" for x in labels]
    escaped = r"{[}a] 5\% \& \$\textbackslash{}bad\_\{\textbar{} & 1 &"
    assert escaped in (tmp_path / "report.tex").read_text()
    assert "Give 2 different --label" in refusal(report.main, capsys, [str(two_rates), "--label=a"])


def test_equal_curves_differ_in_grey_and_every_tick_is_labelled(tmp_path):
    with figures.drawing([tmp_path / "figure.png"], 2) as figure:
        for number in range(8):
            for axes, x in zip(figure.axes, ([1, 2], [3e6, 7e7]), strict=True):
                axes.plot(x, [0, 1], **figures.curve_style(number, 8, 2))
        figures.count_rounds(figure.axes[0])
        figures.measure_along_x(figure.axes[1], "Bytes", "B")

    def shown(axes):
        low, high = axes.get_xlim()
        ticks = axes.get_xticklabels(which="both")
        return [tick.get_text() for tick in ticks if low <= tick.get_position()[0] <= high]

    assert list(map(shown, figure.axes)) == [["1", "2"], ["3 MB", "10 MB", "30 MB"]]
    assert len({line.get_marker() for line in figure.axes[0].lines}) == 8


def along_bytes(*folders):
    """The x of each curve in the figure against bytes."""
    experiments = [Experiment(each.name, [read_run(each)], "test_accuracy") for each in folders]
    panel = plots.panels_for(experiments)["bytes"]
    lines = panel(matplotlib.figure.Figure().subplots(), experiments)
    return {label: list(line.get_xdata()) for label, line in lines.items()}


def test_frozen_weights_are_left_out_of_the_download(rows, tmp_path):
    run = write_run(tmp_path / "a", [0.5, 0.6], flags={"adapter_rank": 2})
    with_columns(run, bytes_down_without_frozen=100)
    (row,) = rows(run, f"--output_dir={tmp_path}/out")
    assert (row["Bytes down"], row["Bytes down with frozen"]) == ("200.0 B", "2.0 kB")
    assert float(read_csv(tmp_path / "out/report.csv")[0]["bytes_down"]) == 200
    assert along_bytes(run) == {"a": [600, 1200]}


def test_costs_that_a_run_lacks_are_never_shown_as_a_number(rows, tmp_path):
    runs = [write_run(tmp_path / "runs" / n, [0.5, 0.6], flags={"kind": n}) for n in "abcde"]
    with_columns(runs[1], bytes_up=None)
    with_columns(runs[2], bytes_up=[500, None])  # Counted only before it was resumed.
    with_columns(runs[3], without=["train_loss", "bytes_down", "bytes_up", "seconds"])
    amend(
        runs[4], "summary.json", warnings=["bytes_up does not count the aggregator's compression"]
    )
    found = [(row["Bytes down"], row["Bytes up"]) for row in rows(tmp_path / "runs")]
    assert found == [("2.0 kB", "1.0 kB"), *[("2.0 kB", "")] * 2, ("", ""), ("2.0 kB", "")]
    assert along_bytes(runs[0], runs[1], runs[3]) == {"a": [1500, 3000]}


@pytest.mark.parametrize(
    ("flags", "suffixes", "format", "shown"),
    [
        ({"selection": "static"}, ["_keep_0.5", "_keep_0.25"], 1, "90.00%"),
        ({"selection": "static"}, ["_keep_dense_16", "_keep_dense_4"], 1, "90.00%"),
        ({"selection": "static"}, ["_keep_0.5", "_keep_1.0"], 1, "50.00%"),
        ({"selection": "static"}, ["_keep_0.5"], 2, "50.00%"),
        ({"selection": "random"}, ["_keep_0.5"], 1, "50.00%"),
        ({"local_layers": "logits"}, ["_personal"], 1, "90.00%"),
        ({"local_layers": "logits"}, [], 1, "no finite figure"),
    ],
)
def test_a_stored_run_shows_its_trained_model(rows, tmp_path, flags, suffixes, format, shown):
    run = write_run(tmp_path / "a", [0.5], flags=flags)
    amend(run, "run.json", tff_fl_format=format)
    for suffix, accuracy in zip(suffixes, [0.9, 0.8], strict=False):
        with_columns(run, **{f"test_loss{suffix}": 0.1, f"test_accuracy{suffix}": accuracy})
    assert rows(run)[0][ACCURACY] == shown


def test_greek_letters_and_signs_become_math_in_latex():
    assert as_latex("ε=2, Δ≥10⁻⁵, é") == r"$\varepsilon$=2, $\Delta$$\geq$10$^{-}$$^{5}$, é"
    with pytest.warns(UserWarning, match="pdflatex cannot set 病"):
        assert as_latex("病") == "病"
