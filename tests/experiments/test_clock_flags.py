"""The flags of the simulated clock, from the command line to a report."""

import pytest
from matplotlib.image import imread

from experiments import emnist, report
from tests.experiments.binaries import refusal
from tests.experiments.written_runs import read_csv, table_in, write_run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--keep=auto", "--keep=0.5"], "Give no other --keep"),
        (["--keep=auto", "--deadline=1", "--tier_shares=0.5,0.5"], "--tier_shares has no effect"),
        (["--keep=auto", "--deadline=1", "--lowest_tier=1"], "--keep=auto"),
        (["--deadline=0"], "seconds above 0"),
        (["--buffer_size=2", "--algorithm=scaffold"], "--buffer_size has no effect"),
        (["--buffer_size=2", "--clip_norm=1", "--noise_multiplier=1"], "Epsilon would not hold"),
        (["--buffer_size=2", "--aggregator=median"], "does not take --aggregator"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(arguments, words, capsys):
    assert words in refusal(emnist.main, capsys, arguments)


def test_a_report_gives_the_time_to_the_target_and_plots_against_it(tmp_path, capsys):
    for seed, accuracies in enumerate([[0.5, 0.8, 0.9], [0.8, 0.7, 0.9]]):
        flags = {"seed": seed, "devices": "built_in"}
        path = write_run(tmp_path / f"runs/a{seed}", accuracies, flags=flags) / "metrics.csv"
        cells = zip(path.read_text().splitlines(), ["simulated_seconds", 10, 30, 70], strict=True)
        path.write_text("".join(f"{line},{cell}\n" for line, cell in cells))
    write_run(tmp_path / "runs/b", [0.9], flags={"model": "cnn"})
    report.main([f"{tmp_path}/runs", "--target=0.8", f"--output_dir={tmp_path}"])
    timed, plain = table_in(capsys.readouterr().out)
    assert timed["Simulated time to target"] == "20 ± 14.1 s"
    assert (timed["Simulated time"], plain["Simulated time"]) == ("70 ± 0 s", "")
    assert imread(tmp_path / "report.png").shape[1] == 3 * 495


@pytest.mark.slow
def test_the_tiers_of_auto_meet_the_deadline_that_the_clock_measures(tmp_path, capsys):
    path = tmp_path / "devices.csv"
    path.write_text("gflops,download_mbps,upload_mbps\n1e6,20,1\n1e6,900,900\n")
    arguments = ["--model=mlp", "--keep=auto", "--deadline=0.15", f"--devices={path}"]
    emnist.main([*arguments, "--buffer_size=3", "--total_rounds=2", f"--output_dir={tmp_path}/a"])
    clients = read_csv(tmp_path / "a/client_times.csv")
    assert {(c["upload_mbps"], c["tier"]) for c in clients} == {("1.0", "0"), ("900.0", "1")}
    assert 0.1 < max(float(client["seconds"]) for client in clients) <= 0.15
    assert "0 cannot" in capsys.readouterr().out
    assert "--keep=auto\n" in (tmp_path / "a/run.flags").read_text()
