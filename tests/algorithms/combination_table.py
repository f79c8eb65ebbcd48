"""Makes the table of docs/combinations.md from what the builders really refuse.

`python -m tests.algorithms.combination_table` rewrites it. A process for each pair would take many
minutes, so one process tries as many pairs at once as it can. Methods that refuse nothing are left
to the draws of test_combinations.py.
"""

import dataclasses
import inspect
import itertools
import re
from pathlib import Path

import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tff_fl import aggregators, rules
from tff_fl.testing.problems import Tokens

PAGE = Path(__file__).parents[2] / "docs" / "combinations.md"
HEADER = "| Method | Flag | It is refused with |\n|---|---|---|\n"
CLIPPING = tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory())
PRIVACY = tff_fl.Privacy(clip_norm=1.0, noise_multiplier=1.0, clients_per_round=4)
# Each method's page, its flag, and its rule or a builder's arguments. Rules run in this order.
METHODS = {
    "random submodels": ("submodels.md", "--keep=0.5", {"selection": "random"}),
    "blocks": ("submodels.md#blocks", "--selection=blocks", {"selection": "blocks"}),
    "keys": ("keys.md", "--keys", {"keys": {"words": 3}}),
    "exits": ("depth.md#exits", "--exit_after", {"exits": [1, 2]}),
    "layers in turn": (
        "depth.md#training-only-some-layers",
        "--train_layers=cyclic",
        {"train_layers": tff_fl.train_layers.Cyclic()},
    ),
    "FedBuff": ("clock.md#asynchronous-training", "--buffer_size", {"buffer_size": 4}),
    "privacy": ("privacy.md", "--target_epsilon", {"privacy": PRIVACY}),
    "clipping": ("privacy.md#clipping", "--clip_norm", {"aggregator": CLIPPING}),
    "median": ("robustness.md", "--aggregator=median", {"aggregator": aggregators.Median()}),
    "Krum": ("robustness.md", "--aggregator=krum", {"aggregator": aggregators.Krum(0)}),
    "SCAFFOLD": ("drift.md#scaffold", "--rule=scaffold", rules.Scaffold()),
    "FedNova": ("drift.md#fednova", "--rule=fed_nova", rules.FedNova()),
    "Mime": ("drift.md#mime", "--rule=mime", rules.Mime()),
    "MOON": ("drift.md#moon", "--rule=moon", rules.Moon("hidden")),
    "q-FedAvg": ("drift.md#q-fedavg", "--rule=q_fed_avg", rules.QFedAvg()),
    "top-k": ("compression.md", "--rule=top_k", rules.TopK(0.5)),
    "FedDyn": ("drift.md#feddyn", "--rule=fed_dyn", rules.FedDyn()),
    "Ditto": ("personalisation.md#ditto", "--rule=ditto", rules.Ditto()),
    "local layers": (
        "personalisation.md#local-layers",
        "--local_layers",
        rules.LocalLayers("logits"),
    ),
    "fine-tuning": ("personalisation.md#fine-tuning", "--personalize_epochs", rules.FineTune()),
}


@dataclasses.dataclass(frozen=True)
class Problem(Tokens):
    has_exits: bool = False

    def keras_model(self):
        dense = tf.keras.layers.Dense
        last = [dense(16, "tanh", name="hidden"), dense(3, name="logits")]
        model = tf.keras.Sequential([*self.first_layers(), *last])
        return tff_fl.models.add_exits(model, after=["hidden"]) if self.has_exits else model


def is_refused(names):
    """Whether the builder, or the first round, refuses these methods together."""
    given = {"rules": [], "population": 4, "client_weighting": "uniform"}
    for choice in (choice for name, (*_, choice) in METHODS.items() if name in names):
        if isinstance(choice, tff_fl.Rule):
            given["rules"].append(choice)
        elif given.keys() & choice.keys():
            return True  # A builder takes one aggregator, and one selection.
        else:
            given |= choice
    if "selection" in given:
        given["keep"] = {"hidden": 8}
    parts = {"keep", "keys", "exits"}
    if {"privacy", "train_layers"} <= given.keys() and not given.keys() & parts:
        given["keep"] = 1.0  # Only the builder of submodels takes the average that privacy needs.
    holds_a_part = given.keys() & parts
    if holds_a_part and "privacy" in given:
        given["average"] = "cohort"
    builder = tff_fl.build_submodel_fed_avg if holds_a_part else tff_fl.build_fed_avg
    builder = tff_fl.build_fed_buff if "buffer_size" in given else builder
    if given.keys() - inspect.signature(builder).parameters.keys():
        return True
    problem = Problem(has_exits="exits" in given)
    try:
        sgd = tff.learning.optimizers.build_sgdm(0.1)
        process = builder(problem.model_fn, client_optimizer=sgd, **given)
        _, metrics = process.next(process.initialize(), problem.cohort())
    except (ValueError, tf.errors.InvalidArgumentError):
        return True
    assert not metrics.get("clients_dropped"), names
    return False


def pairs_of(names):
    return list(map(frozenset, itertools.combinations(names, 2)))


def crowd_around(untried, refused):
    """The first untried pair, and further methods as long as each brings new pairs."""
    names = set(untried[0])
    while True:
        gains = {
            name: sum(frozenset([name, other]) in untried for other in names)
            for name in METHODS
            if name not in names and not any(each <= {*names, name} for each in refused)
        }
        if not any(gains.values()):
            return names
        names.add(max(gains, key=gains.get))


def refused_pairs(suspects):
    """`suspects` only save time: each is tried alone, and any other pair in a crowd."""
    refused = set(filter(is_refused, suspects))
    untried = [pair for pair in pairs_of(METHODS) if pair not in refused]
    while untried:
        names = crowd_around(untried, refused)
        if is_refused(names):
            for name in sorted(names):
                if len(names) > 2 and is_refused(names - {name}):
                    names.remove(name)
            assert len(names) == 2, f"The table cannot say that only all of {names} are refused."
            refused.add(frozenset(names))
        untried = [pair for pair in untried if not pair <= names]
    return refused


def current_page():
    before, _, after = PAGE.read_text("utf-8").partition(HEADER)
    rows = re.findall(r"^\| \[(.+?)\].*\| (.*) \|$", after, re.MULTILINE)
    listed = {frozenset([name, other]) for name, others in rows for other in others.split(", ")}
    refused = refused_pairs([pair for pair in pairs_of(METHODS) if pair in listed])
    table = ""
    for name, (page, flag, _) in METHODS.items():
        others = ", ".join(other for other in METHODS if frozenset([name, other]) in refused)
        table += f"| [{name}]({page}) | `{flag}` | {others or 'none of these'} |\n"
    return before + HEADER + table + after[after.index("\n\n") + 1 :]


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
