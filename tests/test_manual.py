"""Runs the manual's snippets and the README's commands, and parses every other command."""

import importlib
import re
import shlex
import types
from pathlib import Path

import numpy as np
import pytest

import tff_fl
from experiments.flags.options import Options
from tests.experiments.binaries import visits
from tests.training.runs import table
from tff_fl.testing.problems import Tokens

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
IN_PYTHON = ROOT / "docs" / "tutorial_python.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def snippets(page):
    """A page that links to the tutorial's set-up continues from it."""
    continues = f"({IN_PYTHON.name}#1-set-up)" in page.read_text()
    return blocks(IN_PYTHON, "python")[:continues] + blocks(page, "python")


def commands(page):
    """Each as the binary's module and its arguments."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in lines:
        if found := re.match(r"(?:tff-fl-|python -m experiments\.)(\w+)(.*)", line):
            module = importlib.import_module(f"experiments.{found[1]}")
            yield module, shlex.split(found[2], comments=True)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visits().rename(columns={"client": "clinic", "label": "outcome"}).to_csv(
        "visits.csv", index=False
    )
    return tmp_path


def assert_trained(loss, clients_dropped):
    assert 0 < loss < np.inf and clients_dropped == 0


def sends_little_and_learns_alike(got):
    half, one_bit = got.half.metrics[-1], got.one_bit.metrics[-1]
    return (
        one_bit["bytes_up"] < half["bytes_up"] / 10
        and half["test_accuracy"] > 0.6
        and abs(one_bit["test_accuracy"] - half["test_accuracy"]) < 0.05
    )


def changes_a_kernel_by_the_rank(got):
    before = got.tf.keras.models.load_model("trained.keras").get_weights()[0]
    return 0 < np.linalg.matrix_rank(got.result.model.get_weights()[0] - before, tol=1e-5) <= 8


def chooses_keys(got):
    problem = Tokens()
    process = tff_fl.build_submodel_fed_avg(
        problem.model_fn, keys={"words": 1}, selection=got.InProportion(), client_optimizer=got.sgd
    )
    return process.next(process.initialize(), problem.cohort()).metrics["clients_dropped"] == 0


# What a page says or implies of the names that its snippets leave.
CLAIMS = {
    "README": lambda got: got.result.metrics[-1]["test_accuracy"] > 0.6,
    "clock": lambda got: 0 < got.result.metrics[-1]["simulated_seconds"] <= 2 * 0.01,
    "keys": lambda got: got.metrics["bytes_down"] == 6 * 22_676,
    "pretrained": changes_a_kernel_by_the_rank,
    "privacy": lambda got: 1.9 < got.privacy.epsilon(rounds=300, population=3000) <= 2,
    "recommend": lambda got: got.result.metrics[-1]["test_recall_at_20"] > 0.3,
    "robustness": lambda got: np.allclose(
        got.ClippedMean().combine(got.updates, ~np.isnan(got.updates)), [0.65, 0.4]
    ),
    "runs": lambda got: got.result.summary["stopped"] and len(got.result.metrics) < 200,
    "schema": lambda got: got.data.input_shape == (4,),
    "selections": chooses_keys,
    "slicing": lambda got: (
        {g: len(x) for g, x in got.indices.items()} == {"conv_2": 32, "dense": 410}
    ),
    "submodels": lambda got: got.narrow.get_layer("hidden").units == 16,
    "tutorial_python": sends_little_and_learns_alike,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:configure_tensorflow")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_snippets_run_and_show_sound_figures(users_folder, page, capfd):
    """A round that drops all its clients raises nothing, so the figures must be looked at."""
    names = {"__name__": "manual"}
    for block in snippets(page):
        exec(compile(block, str(page), "exec"), names)
        if "metrics" in names:
            assert_trained(names["metrics"]["train"]["loss"], names["metrics"]["clients_dropped"])
    printed = capfd.readouterr().out
    assert not re.search(r"\b(nan|inf)\b", printed, re.IGNORECASE), printed
    for run in users_folder.glob("runs/*/metrics.csv"):
        for row in table(run):
            assert_trained(float(row["train_loss"]), float(row["clients_dropped"]))
    if page.stem in CLAIMS:
        assert CLAIMS[page.stem](types.SimpleNamespace(**names)), printed
    if page == IN_PYTHON:  # Its command reports on the runs that its snippets made.
        run_briefly(page)
        rows = table(users_folder / "runs/report/report.csv")
        assert [row["run"] for row in rows] == ["Half", "Plain", "One bit"]


def run_briefly(page):
    for module, arguments in commands(page):
        briefly = {name: ["--total_rounds=1"] for name in ("emnist", "text", "recommend")}
        briefly["sweep"] = ["--total_rounds=1", "--seeds=0"]
        module.main([*arguments, *briefly.get(module.__name__.rpartition(".")[2], [])])


@pytest.mark.slow
def test_the_readmes_commands_run(users_folder):
    run_briefly(README)
    submodel, whole = (
        float(row["bytes_down"]) for row in table(users_folder / "runs/report/report.csv")
    )
    assert submodel < whole / 2


@pytest.mark.slow
def test_the_tutorial_ends_in_a_table_of_both_methods(users_folder):
    tutorial = ROOT / "docs" / "tutorial.md"
    Path("my_rules.py").write_text(blocks(tutorial, "python")[0])
    run_briefly(tutorial)
    rows = table(users_folder / "runs/report/report.csv")
    assert [row["run"] for row in rows] == ["Signed steps", "SGD"]


def test_every_training_command_parses():
    training = [
        (module, arguments)
        for page in PAGES
        for module, arguments in commands(page)
        if module.__name__.endswith(("emnist", "timeseries", "text"))
        and not any("$" in argument for argument in arguments)
    ]
    assert len(training) > 5
    for module, arguments in training:
        assert not Options(module.GROUPS, arguments).positional, arguments


def test_each_quoted_error_is_a_message_of_the_source():
    files = [path for name in ("tff_fl", "experiments") for path in (ROOT / name).rglob("*.py")]
    source = "".join(path.read_text("utf-8") for path in files)
    source = re.sub(r'"\n *f?"', "", source)  # Joins the lines of each message.
    quotes = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/errors.md").read_text("utf-8"), re.M)
    assert len(quotes) > 20
    for quote in quotes:
        pattern = r"\{[^}]*\}".join(map(re.escape, quote.split("…")))
        assert re.search(pattern, source), quote


def test_the_readme_lists_every_page():
    for page in (ROOT / "docs").glob("*.md"):
        assert f"(docs/{page.name})" in README.read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
