import dataclasses
import functools
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_fl
from experiments import emnist
from experiments.flags.algorithm_flags import parse_keep
from experiments.flags.options import Options
from experiments.publish.page import ROOT, Outcome, has_curves, page
from experiments.publish.tables import Results
from experiments.reports.baseline import all_baselines
from experiments.reports.comparison import ByTier
from experiments.reports.recorded import BYTES, read_run
from experiments.tasks.models import ModelFlags
from tests.experiments.binaries import flags as as_flags
from tests.experiments.written_runs import flags_of, read_csv, with_columns, write_run

RESULTS, DOCS = Results(ROOT / "experiments" / "results"), ROOT / "docs"
BASELINES = {baseline.name: baseline for baseline in all_baselines()}
# One baseline of each shape trains. The others differ from them only in their flags' values.
TRAINED = """
best_2nn_10 cifar_tiers clock_auto clock_fed_buff compression_top_k drift_power_of_choice
drift_scaffold ecover_plain mcmahan_2nn_sgd_non_iid mcmahan_cnn_iid personal_alone
personal_local_head private_2_submodel reddi_fed_yogi robust_median tiers_middle
""".split()  # noqa: SIM905
PRETRAINED = [name for name in BASELINES if name.startswith("adapters")]
# These train a small model with the same layer names, since theirs takes a minute to trace.
STOOD_IN = ["minilm_exits", "resnet_both", "resnet_layers", "resnet_short_1"]
# The other binaries' tests train their own.
OF_EMNIST = {name: each for name, each in BASELINES.items() if "Binary" not in each.facts}
CLIENTS = 9
# At 62 classes, from the papers.
PARAMETERS = {"2nn": 209_662, "cnn": 1_690_046, "cnn_dropout": 1_206_590}
PARAMETERS |= {"cnn_wide_torch": 13_048_638, "cnn_batch_norm": 164_830}
PARAMETERS |= {"2nn_centred": PARAMETERS["2nn"], "cnn_centred_keras": PARAMETERS["cnn"]}
RELATIVE_SIZE = {
    "select_2nn_10": 0.11,
    "select_2nn_50": 0.30,
    "select_2nn_100": 0.53,
    "select_cnn_4": 0.08,
    "select_cnn_8": 0.14,
    "select_cnn_16": 0.26,
    "select_cnn_32": 0.51,
}


def two_nn_size(first, second):
    return (785 * first + (first + 1) * second + (second + 1) * 62) / PARAMETERS["2nn"]


RELATIVE_SIZE["tiers_smallest"] = RELATIVE_SIZE["tiers_blocks"] = two_nn_size(50, 50)
RELATIVE_SIZE["tiers_middle"] = two_nn_size(100, 100)
for selection in "static", "rolling", "random":
    RELATIVE_SIZE[f"tiers_{selection}"] = np.mean([two_nn_size(w, w) for w in (50, 100, 200)])
for units, block in {10: (23, 50), 50: (66, 66)}.items():
    RELATIVE_SIZE[f"small_2nn_{units}"] = two_nn_size(units, 200)
    for name in "best", "reshaped":
        RELATIVE_SIZE[f"{name}_2nn_{units}"] = two_nn_size(*block)
for name in BASELINES:
    if name.startswith(("compression", "robust")):
        RELATIVE_SIZE[name] = RELATIVE_SIZE["tiers_smallest" if "krum" in name else "tiers_static"]
    elif name.startswith("private") and not name.endswith("fed_avg"):
        RELATIVE_SIZE[name] = two_nn_size(100, 100)
RELATIVE_SIZE["clock_small"] = (26 * 8 + 201 * 16 + 785 * 128 + 129 * 62) / PARAMETERS["cnn"]
RELATIVE_SIZE["clock_small_oort"] = RELATIVE_SIZE["clock_small"]
RELATIVE_SIZE["best_cnn"] = RELATIVE_SIZE["small_cnn"] = RELATIVE_SIZE["clock_small"]
# Where a client is sent more or less than the model that it trains.
SENT = {"drift_scaffold": 2, "personal_local_head": 1 - 201 * 62 / PARAMETERS["2nn"]}
SENT["personal_alone"] = 0


def wide_cnn_size(keep):
    a, b, c = (round(keep * width) for width in (64, 128, 2048))
    weights = 10 * a + (9 * a + 1) * b + (49 * b + 1) * c + (c + 1) * 62
    return weights / PARAMETERS["cnn_wide_torch"]


def normalised_cnn_size(w):
    return (9 * (w + 10 * w**2) + 4 * 7 * w + (36 * w + 1) * 62) / PARAMETERS["cnn_batch_norm"]


RELATIVE_SIZE["ecover_plain"] = wide_cnn_size(0.1)
for selection in "static", "rolling", "pool", "tiers":
    sizes = map(wide_cnn_size, (0.1, 0.25, 0.5, 0.75, 1.0))
    RELATIVE_SIZE[f"ecover_{selection}"] = np.mean(list(sizes))
RELATIVE_SIZE |= {f"cifar_plain_{width}": normalised_cnn_size(width) for width in (8, 16)}
RELATIVE_SIZE["longer_plain_cnn"] = RELATIVE_SIZE["cifar_plain_16"]
RELATIVE_SIZE["cifar_tiers"] = np.mean(list(map(normalised_cnn_size, (8, 16, 32))))


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("data") / "writers.npz", np.arange(248)
    ink = np.random.default_rng(0).random((len(rows), 28, 28)) < 0.1
    np.savez(
        path,
        pixels=np.uint8(255) * ink,
        label=rows % 62,
        client_index=rows % CLIENTS,
        client_ids=list("abcdefghi"),
        is_test=rows >= 232,
    )
    return path


def shape_of(baseline):
    """Which flags it gives, and its model and algorithm."""
    return baseline.given | {f"{name}={baseline.flags[name]}" for name in ("model", "algorithm")}


def test_every_flag_model_and_algorithm_of_a_baseline_is_in_one_that_trains():
    trained = set().union(*(shape_of(BASELINES[name]) for name in TRAINED + PRETRAINED + STOOD_IN))
    for name, baseline in OF_EMNIST.items():
        assert shape_of(baseline) <= trained, f"Add {name} to TRAINED."


@functools.cache
def clients_weights(model, shrink_model, keep):
    flags = [f"--shrink_model={shrink_model}"] if shrink_model else []
    build = ModelFlags(Options(emnist.GROUPS, flags), emnist.MODELS).factory
    whole = build(model, input_shape=(28, 28, 1), num_classes=62)()
    return (
        tff_fl.plan_submodel(whole, parse_keep(keep)).submodel() if keep else whole
    ).count_params()


@pytest.mark.slow
def test_the_clients_of_every_baseline_hold_a_model_of_the_expected_size():
    found = {}
    for name, baseline in OF_EMNIST.items():
        model, shrink, keeps = map(baseline.flags.get, ("model", "shrink_model", "keep"))
        if model in PARAMETERS and keeps != "auto":
            sizes = [clients_weights(model, shrink, keep) for keep in (keeps or "").split("+")]
            found[name] = np.mean(sizes) / PARAMETERS[model]
    assert found == pytest.approx({name: RELATIVE_SIZE.get(name, 1) for name in found}, abs=0.006)


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.slow
def test_a_baseline_trains_in_the_binary_and_differs_only_as_asked(name, small_data, tmp_path):
    baseline = BASELINES[name]
    has_clock = "devices" in baseline.flags
    # With all clients in a round, every tier counts alike in its bytes.
    is_sampled = has_clock or {"lowest_tier", "clients_per_tier", "sampling"} & baseline.given
    cohort = 3 if is_sampled else CLIENTS
    small = {"num_clients": CLIENTS, "clients_per_round": cohort, "clients_per_tier": "1,1,1"}
    small |= {"clients_invited": 4, "buffer_size": 2, "test_clients": 2, "devices": "built_in"}
    small = {flag: value for flag, value in small.items() if flag in baseline.given}
    if "target_epsilon" in baseline.given:
        small["schema"] = small_data.with_name("public.json")
        dataclasses.replace(tff_fl.data.load(small_data).schema, public=True).write(small["schema"])
    command = [f"--flagfile={name}.flags", *baseline.facts.get("Recorded with", "").split()]
    emnist.main(command + as_flags(**small, data=small_data, total_rounds=2, output_dir=tmp_path))

    run, last = read_run(tmp_path), read_csv(tmp_path / "metrics.csv")[-1]
    assert run.finished and run.rounds == 2
    by_rounds = {flag for flag, text in baseline.flags.items() if "total_rounds=" in text}
    changed = {*small, *by_rounds, *baseline.flags.keys() & {"target_rounds"}}
    found = [text.split()[0] for text in baseline.differences(run)]
    assert found == [*(f"--{flag}" for flag in sorted(changed)), "its"]

    start, end = (np.load(path) for path in sorted(tmp_path.glob("checkpoints/round_*")))
    weights = [key for key in start if "global_model_weights/trainable/" in key]
    assert weights and all(np.isfinite(end[key]).all() for key in weights)
    moved = [(start[key] != end[key]).any() for key in weights]
    assert moved[-1] == (name not in ("personal_alone", "personal_local_head"))
    assert any(moved) == (name != "personal_alone")
    if has_clock:
        assert run.evaluations[BYTES].all(axis=None) and float(last["simulated_seconds"]) > 0
    elif "epsilon" in last:  # Its bytes are withheld.
        assert float(last["epsilon"]) == pytest.approx(float(run.flags["target_epsilon"]), 0.02)
    else:
        assert last["clients_dropped"] == "0"
        size = int(last["bytes_down"]) / cohort / 4 / PARAMETERS[run.flags["model"]]
        assert size == pytest.approx((RELATIVE_SIZE | SENT).get(name, 1), abs=0.006)


@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.slow
def test_a_pretrained_baseline_sends_up_what_it_trains(name, small_data, tmp_path, monkeypatch):
    """A small model with the example's layer names stands in for the download."""
    monkeypatch.chdir(tmp_path)
    layers = tf.keras.layers
    parts = [
        layers.Conv2D(20, 5, 12, use_bias=False),
        layers.BatchNormalization(),
        layers.Flatten(),
    ]
    base = tf.keras.Sequential([layers.Input((28, 28, 1)), *parts], name="base")
    images = layers.Input((28, 28, 1))
    tf.keras.Model(images, layers.Dense(62, name="logits")(base(images))).save("resnet18.keras")
    small = [f"--data={small_data}", "--num_clients=3", "--clients_per_round=3", "--total_rounds=1"]
    emnist.main([f"--flagfile={name}.flags", *small, "--output_dir=run"])

    run, head, per_rank = read_run(tmp_path / "run"), 81 * 62, 25 + 20
    in_base = {"head": 0, "rank_2": 3 * 2 * per_rank, "full": 3 * 25 * 20}
    in_base["tiers"] = (2 + 4 + 16) * (per_rank + 1)  # With each unit's index.
    numbers = 3 * (head + 1) + in_base[name.partition("_")[2]]  # With each client's weight.
    assert run.evaluations["bytes_up"][1] == 4 * numbers
    assert [text.split()[0] for text in BASELINES[name].differences(run)] == [
        "--clients_per_round",
        "--num_clients",
        "its",
    ]


@pytest.mark.parametrize("name", STOOD_IN)
@pytest.mark.slow
def test_a_deep_baseline_trains_a_small_model_of_its_layers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers, baseline, rows = tf.keras.layers, BASELINES[name], np.arange(90)
    x = np.random.default_rng(0).integers(1, 256, (90, 8, 8, 3), np.uint8)
    small = {"model": "tests.experiments.own_code:two_stages", "num_clients": 6}
    if name.startswith("minilm"):
        x, small = np.int32(x[:, 0, 0]), {"test_clients": 2}
        blocks = [layers.Dense(6, "relu", name=f"block_{number}") for number in (2, 3)]
        stack = [layers.Embedding(256, 6), *blocks, layers.GlobalAveragePooling1D()]
        base = tf.keras.Sequential([layers.Input([3], dtype=tf.int32), *stack], name="base")
        tokens = layers.Input([3], dtype=tf.int32)
        tf.keras.Model(tokens, layers.Dense(3, name="logits")(base(tokens))).save("minilm.keras")
    np.savez("data.npz", x=x, label=rows % 3, client=rows // 15)
    small |= {"clients_per_round": 3, "rounds_per_eval": 1}
    small |= {"clients_per_tier": "1,1,1"} if "clients_per_tier" in baseline.given else {}
    small |= {"tier_shares": "0.34,0.33,0.33"} if "resnet" in name and "layers" not in name else {}
    flags = as_flags(**small, data="data.npz", total_rounds=1, output_dir="run")
    emnist.main([f"--flagfile={name}.flags", *flags])

    run = read_run(tmp_path / "run")
    assert run.finished and read_csv(run.folder / "metrics.csv")[-1]["clients_dropped"] == "0"
    assert (run.evaluations[[*BYTES, "operations", "client_memory"]] > 0).all(axis=None)
    by_rounds = {flag for flag, text in baseline.flags.items() if "total_rounds=" in text}
    changed = sorted({*small, *by_rounds} - {"rounds_per_eval"})
    found = [text.split()[0] for text in baseline.differences(run)]
    assert found == [*(f"--{flag}" for flag in changed), "its"]


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_says_what_it_is_and_how_far_it_was_run(name):
    baseline = BASELINES[name]
    assert baseline.path.read_text().startswith("# ")
    assert baseline.facts["Status"] == Outcome(baseline, RESULTS).status()
    if published := baseline.facts.get("Published"):
        unit = " rounds" if "Target" in baseline.facts else "%"
        assert re.fullmatch(rf"[\d.]+{unit} \((read|second hand)\)", published)


def test_tuned_baselines_have_the_rates_that_their_sweeps_chose():
    tuned = [baseline for baseline in BASELINES.values() if RESULTS.sweep(baseline)]
    assert tuned
    for baseline in tuned:
        (row,) = (row for row in RESULTS.sweep(baseline) if row["chosen"] == "yes")
        chosen, flags = dict(each.split("=") for each in row["setting"].split()), baseline.flags
        rates = [name for name in chosen if name in flags]
        assert rates and all(float(chosen[name]) == float(flags[name]) for name in rates)


@pytest.mark.parametrize("units", [10, 50])
def test_blocks_and_their_rival_had_the_same_budget(units):
    best, small = (BASELINES[f"{side}_2nn_{units}"] for side in ("best", "small"))
    free = {"algorithm", "client_learning_rate"}
    for flag in (best.flags.keys() & small.flags.keys()) - free:
        assert best.flags[flag] == small.flags[flag], flag
    ours, theirs = (RESULTS.runs(side)[0].evaluations for side in (best, small))
    assert (ours[BYTES] <= theirs[BYTES]).all(axis=None)
    ours, theirs = map(RESULTS.sweep, (best, small))
    assert len(ours) == len(theirs) > 1


@pytest.mark.parametrize(
    "name", [name for name in BASELINES if re.match("(topics|words)_keys", name)]
)
def test_keys_and_their_rival_had_the_same_bytes_and_tuning(name):
    sides = [BASELINES[each] for each in (name, name.replace("keys", "plain"))]
    ours, theirs = (RESULTS.runs(side)[0].evaluations["bytes_down"].iloc[-1] for side in sides)
    assert ours == pytest.approx(theirs, rel=0.01)
    ours, theirs = map(RESULTS.sweep, sides)
    assert len(ours) == len(theirs) > 1


def test_the_results_page_is_current():
    text = (DOCS / "results.md").read_text("utf-8")
    assert text == page(RESULTS), "Run: python -m experiments.publish"
    assert all((DOCS / figure).exists() for figure in re.findall(r"\((figures/.*?)\)", text))


def test_the_readmes_headline_figures_are_those_of_the_results():
    results = (DOCS / "results.md").read_text("utf-8")
    pairs = [("topics_keys", "topics_plain"), ("places_keys", "places_plain")]
    pairs += [("best_2nn_10", "reshaped_2nn_10")]
    rows = re.findall(r"^\| \[.*docs/results.md.*", (ROOT / "README.md").read_text("utf-8"), re.M)
    for row, names in zip(rows, pairs, strict=True):
        for figure, name in zip(re.findall(r"([\d.]+)%", row), names, strict=True):
            shown = re.search(rf"^\| `{name}` \|.*?\|.*?\| ([\d.]+)", results, re.M)
            assert float(figure) == pytest.approx(float(shown[1]), abs=0.051), name


def collect(run, folder):
    Results(folder).add(run)


def collected(tmp_path, name, accuracies, every, **changes):
    examples = 60_000 if name.startswith("mcmahan") else 730_125
    flags = flags_of(name) | {"data": "/home/data"} | changes
    run = write_run(tmp_path / "run", accuracies, flags=flags, every=every, examples=examples)
    try:
        collect(run, tmp_path / "results")
    finally:
        shutil.rmtree(run)
    return Outcome(BASELINES[name], Results(tmp_path / "results"))


@pytest.mark.parametrize(
    ("name", "accuracies", "every", "status"),
    [
        ("select_2nn_200", [0.5, 0.73], 1000, "run to its end"),
        ("select_2nn_200", [0.75], 1000, "not run to its end; stopped after 1,000 of"),
        ("mcmahan_2nn_iid", [0.9, 0.97], 65, "not run to its end; stopped past its target"),
        ("mcmahan_2nn_iid", [0.9, 0.96], 75, "run to its end"),
    ],
)
def test_a_collected_run_says_how_far_it_got(name, accuracies, every, status, tmp_path):
    assert collected(tmp_path, name, accuracies, every).status().startswith(status)


def test_runs_have_a_figure_from_their_second_evaluation_on(tmp_path):
    not_run = Outcome(BASELINES["select_2nn_10"], Results(tmp_path / "results"))
    assert not has_curves([not_run, collected(tmp_path, "select_2nn_50", [0.25], every=1000)])
    assert has_curves([not_run, collected(tmp_path, "select_2nn_50", [0.25, 0.5], every=1000)])


def test_collecting_keeps_the_bytes_and_drops_paths_and_seconds(tmp_path):
    row = collected(tmp_path, "select_2nn_50", [0.25, 0.5], every=1000).row(ByTier([]))
    assert (row["Accuracy"], row["Bytes down"], row["Bytes up"]) == ("50.00%", "2.0 MB", "1.0 MB")
    stored = "".join(path.read_text() for path in tmp_path.glob("results/*"))
    assert stored and "/" not in stored and "seconds" not in stored


def test_a_variant_is_collected_into_a_column_of_its_own(tmp_path):
    baseline = BASELINES["robust_krum"]
    for at, each in enumerate([baseline, *baseline.variants[:2]], 1):
        run = write_run(tmp_path / f"{at}", [at / 10], flags=each.flags, every=60, examples=60_000)
        collect(run, tmp_path / "results")
    row = Outcome(baseline, Results(tmp_path / "results")).row(ByTier([]))
    columns = ["Accuracy", "With flipped labels", "With flipped signs", "With forged means"]
    assert [row[name] for name in columns] == ["10.00%", "20.00%", "30.00%", "not run"]

    flags = baseline.variants[1].flags | {"seed": 1}
    run = write_run(tmp_path / "lost", [], flags=flags, total=60, examples=60_000)
    header = "round,train_examples,test_loss,bytes_down,bytes_up"
    (run / "metrics.csv").write_text(f"{header}\n1,50,,8,8\n2,0,,8,8\n")
    collect(run, tmp_path / "results")
    row = Outcome(baseline, Results(tmp_path / "results")).row(ByTier([]))
    assert row["With flipped signs"] == "1 of 2 seeds diverged; the rest 30.00%"

    run = write_run(tmp_path / "again", [0.3], flags=flags, every=60, examples=60_000)
    collect(run, tmp_path / "results")
    row = Outcome(baseline, Results(tmp_path / "results")).row(ByTier([]))
    assert row["With flipped signs"] == "30.00 ± 0.00%"


def test_a_variant_shows_its_rounds_to_the_target_or_else_its_accuracy(tmp_path):
    baseline = BASELINES["mcmahan_cnn_iid"]
    for each, last in zip(baseline.variants, [0.995, 0.98], strict=True):
        accuracies = [0.5] * 9 + [last] * 27
        run = write_run(tmp_path / f"{last}", accuracies, flags=each.flags, examples=60_000)
        collect(run, tmp_path / "results")
    row = Outcome(baseline, Results(tmp_path / "results")).row(ByTier([]))
    assert [row[each.variant] for each in baseline.variants] == ["10 to 99%", "98.00%"]


def test_a_plain_baseline_must_have_its_tiers_share_of_the_data(tmp_path):
    flags = flags_of("cifar_plain_32")
    collect(write_run(tmp_path / "few", [0.5], flags=flags, every=250, examples=6_000), tmp_path)
    run = write_run(tmp_path / "all", [0.5], flags=flags, every=250, examples=50_000)
    with pytest.raises(ValueError, match="is not the run of a baseline"):
        collect(run, tmp_path)


def test_collecting_refuses_another_recipe_and_keeps_the_longer_run(tmp_path):
    with pytest.raises(
        ValueError, match="nearest is select_2nn_50, but --rescale is sqrt, not none"
    ):
        collected(tmp_path, "select_2nn_50", [0.5], every=10, rescale="sqrt")
    with pytest.raises(ValueError, match="Run it with --rounds_per_eval=1"):
        collected(tmp_path, "mcmahan_cnn_iid", [0.99], every=10, rounds_per_eval=10)
    collected(tmp_path, "select_2nn_50", [0.5], every=10)
    with pytest.raises(ValueError, match="holds a longer run"):
        collected(tmp_path, "select_2nn_50", [0.5], every=5)
    with pytest.raises(ValueError, match="differ in length"):
        collected(tmp_path, "select_2nn_50", [0.5], every=5, seed=1)


def test_a_published_run_keeps_every_models_figures_and_its_costs(tmp_path):
    baseline = BASELINES["tiers_static"]
    run = write_run(tmp_path / "run", [0.5, 0.6], flags=baseline.flags, every=2, examples=730_125)
    figures = {"test_accuracy_keep_0.5": 0.25, "test_loss_keep_0.5": "nan", "simulated_seconds": 7}
    with_columns(run, bytes_down_without_frozen=100, bytes_up=None, operations=9, **figures)
    collect(run, tmp_path / "results")
    (kept,), ran = Results(tmp_path / "results").runs(baseline), read_run(run)
    expected = ran.evaluations.drop(columns=["train_loss", "seconds"])
    pd.testing.assert_frame_equal(kept.evaluations, expected, check_like=True)
    assert kept.flags | {"output_dir": str(run)} == ran.flags


def test_a_published_sweep_replaces_the_earlier_one(tmp_path):
    (sweep := tmp_path / "full_2nn").mkdir()
    for rate in 0.1, 0.3:
        header = "client_learning_rate,rescale,seeds,diverged,validation_accuracy,chosen"
        (sweep / "sweep.csv").write_text(f"{header}\n{rate},sqrt,1,0,0.5,yes\n1.0,none,1,1,,no\n")
        collect(sweep, tmp_path / "results")
    row = Outcome(BASELINES["full_2nn"], Results(tmp_path / "results")).tuning_row()
    assert row["On validation clients"] == "**0.3 and sqrt: 50.0%**; 1 and none: diverged"


@pytest.mark.parametrize(
    ("column", "score"), [("rounds", "1,440 rounds"), ("simulated_seconds", "1,440 s")]
)
def test_a_published_sweep_shows_how_soon_it_reached_its_target(column, score, tmp_path):
    (sweep := tmp_path / "full_2nn").mkdir()
    header = f"client_learning_rate,seeds,diverged,reached,{column}_to_target,chosen"
    (sweep / "sweep.csv").write_text(f"{header}\n0.1,1,0,1,1440.0,yes\n0.3,1,0,0,,no\n")
    collect(sweep, tmp_path / "results")
    row = Outcome(BASELINES["full_2nn"], Results(tmp_path / "results")).tuning_row()
    assert row["On validation clients"] == f"**0.1: {score}**; 0.3: not reached"
