"""A drawn builder, rules and aggregator either train, or are refused at build time with a reason.

FedSGD and gossip take neither rules nor an aggregator.
"""

import functools
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import combination_table
from tff_fl import aggregators, rules
from tff_fl.rounds.personal import Examination
from tff_fl.testing.problems import Tokens

submodel = functools.partial(functools.partial, tff_fl.build_submodel_fed_avg)
BUILDERS = {
    "whole": tff_fl.build_fed_avg,
    "tiers": submodel(keep=[{"hidden": 8}, {"hidden": 12}], selection="random"),
    "rolling": submodel(keep={"hidden": 12}, selection="rolling", average="cohort"),
    "keyed": functools.partial(tff_fl.build_keyed_fed_avg, layer="words", max_keys=3),
}
RULES = {
    "proximal": rules.Proximal(0.1),
    "decay": rules.WeightDecay(),
    "clip": rules.ClipGradients(),
    "scaffold": rules.Scaffold(),
    "nova": rules.FedNova(),
    "dyn": rules.FedDyn(0.1),
    "top_k": rules.TopK(0.5),
    "quantize": rules.Quantize(),
    "label_flip": rules.Attack("label_flip", 0.25),
    "sign_flip": rules.Attack("sign_flip", 0.25),
    "little": rules.Attack("little_is_enough", 0.25),
    "ditto": rules.Ditto(),
    "local": rules.LocalLayers("logits"),
    "tune": rules.FineTune(),
}
TIERS = [{"hidden": 16}, {"hidden": 8}]
BY_TIER = {
    "own_heads": submodel(keep=TIERS, selection="pool", tier_layers=["logits"]),
    "blocks": submodel(keep=TIERS, selection="blocks", average="cohort"),
}
OF_TIERS = {"nested": rules.Nested(distillation=0.5), "running": rules.RunningMean(0.5)}
# These refuse most others, so a draw would seldom train them.
CHOOSY = {
    "moon": rules.Moon("hidden"),
    "mime": rules.Mime(0.5),
    "lite": rules.Mime(0.5, lite=True),
    "fair": rules.QFedAvg(0.5),
    "rep": rules.FedRep(),
}
ROBUST = {
    "median": aggregators.Median(),
    "trimmed": aggregators.TrimmedMean(0.34),
    "krum": aggregators.Krum(0),
    "geometric": aggregators.GeometricMedian(share=0),  # Or an entry would need all clients.
}
AGGREGATORS = ROBUST | {
    "mean": aggregators.Mean(),
    "secure": aggregators.SecureSum(),
    "clipping": tff.aggregators.clipping_factory(1.0, tff.aggregators.MeanFactory()),
}
PRIVACY = tff_fl.Privacy(clip_norm=1.0, noise_multiplier=1e-3, clients_per_round=4)
OPTIMIZERS = {
    "sgd": tff.learning.optimizers.build_sgdm(0.1, 0.5),
    "plain": tff.learning.optimizers.build_sgdm(0.1),
    "adam": tff.learning.optimizers.build_adam(0.01),
}


class Draw(NamedTuple):
    builder: str
    rules: list[str]
    aggregator: str
    private: bool
    weighting: str
    optimizer: str
    batch_norm: bool

    def __str__(self):
        words = [self.builder, *self.rules, self.aggregator, self.weighting, self.optimizer]
        return "-".join(words + ["private"] * self.private + ["batch_norm"] * self.batch_norm)

    def has(self, *names):
        return any(name in self.rules for name in names)

    def in_order(self, first, second):
        return first in self.rules and second in self.rules[self.rules.index(first) :]

    @property
    def names(self):
        return {self.builder, *self.rules, self.aggregator, *["private"] * self.private}

    @property
    def pairs(self):
        """Of all its choices. Most faults of a combination lie between two of its parts."""
        others = [self.weighting, self.optimizer, *["batch_norm"] * self.batch_norm]
        return set(itertools.combinations(sorted([*self.names, *others]), 2))

    @property
    def fails_its_round(self):
        """As tests/rules/test_presence.py shows."""
        return self.builder == "keyed" and self.has("scaffold")


def draw(chance):
    """It leans towards what may train."""
    private = chance.random() < 0.2
    aggregator = chance.choice([*AGGREGATORS, *["mean"] * (30 if private else 1)])
    needs_uniform = private or aggregator in ROBUST
    return Draw(
        chance.choice(list(BUILDERS)),
        chance.sample(list(RULES), chance.randint(1, 2 if private else 4)),
        aggregator,
        private,
        "uniform" if chance.random() < (0.9 if needs_uniform else 0.3) else "examples",
        "adam" if chance.random() < 0.15 else "sgd",
        chance.random() < (0.1 if private else 0.4),
    )


def refusals(d):
    """What the manual says is refused: words of each error, and whether it applies."""
    return {
        "takes no weights": (d.private or d.aggregator in ROBUST) and d.weighting == "examples",
        "compares whole updates, and": d.aggregator == "krum" and d.builder in ("tiers", "keyed"),
        "brings its own aggregator": d.private and d.aggregator != "mean",
        "counts of holders": d.private and d.builder == "tiers",
        "non-trainable weights": d.private and d.batch_norm,
        "sends a message": d.private and d.has("scaffold", "nova", "lite"),
        "keeps state on clients": d.private
        and d.has("dyn", "top_k", "ditto", "local", "moon", "rep"),
        "a sum over the cohort": d.private and d.has("little", "mime"),
        "FedNova needs an update": d.has("nova") and d.optimizer == "adam",
        "holds only by itself": d.has("dyn") and d.has("scaffold", "nova"),
        "needs the plain sum": d.has("dyn") and d.aggregator not in ("mean", "secure"),
        "TopK delays updates": d.has("dyn") and d.has("top_k"),
        "Quantize follows FedDyn": d.in_order("dyn", "quantize"),
        "TopK follows Quantize": d.in_order("quantize", "top_k"),
        "discard as outliers": d.has("top_k") and d.aggregator in ("median", "trimmed"),
        "Put the attack first": d.in_order("top_k", "little") or d.in_order("quantize", "little"),
        "Ditto follows FineTune": d.in_order("tune", "ditto"),
        "would not stay on the client": d.has("local") and d.has("scaffold"),
    }


def reasons(d):
    return [words for words, applies in refusals(d).items() if applies]


def build(d, problem):
    return (BUILDERS | BY_TIER)[d.builder](
        problem.model_fn,
        client_optimizer=OPTIMIZERS[d.optimizer],
        rules=[(RULES | OF_TIERS | CHOOSY)[name] for name in d.rules],
        population=len(problem.ids),
        aggregator=AGGREGATORS[d.aggregator],
        privacy=PRIVACY if d.private else None,
        client_weighting=d.weighting,
    )


def covering(seed):
    """A few of many draws: some that train every name, and the plainest for each refusal."""
    chance = random.Random(seed)
    drawn = [(d, reasons(d)) for d in (draw(chance) for _ in range(3000))]
    sound = [(d, d.names, d.pairs) for d, why in drawn if not why and not d.fails_its_round]
    chosen, untried, met = [], set(NAMES), set()
    while untried:
        d, names, pairs = max(sound, key=lambda x: (len(x[1] & untried), len(x[2] - met)))
        assert names & untried, f"No draw trains {untried}."
        chosen.append(d)
        untried, met = untried - names, met | pairs
    for words in refusals(chosen[0]):
        refused = [(d, why) for d, why in drawn if words in why]
        chosen.append(min(refused, key=lambda x: (len(x[1]), len(x[0].rules)))[0])
    return chosen


NAMES = {*BUILDERS, *RULES, *AGGREGATORS, "private"}
DRAWS = covering(0)
CHOSEN = [
    Draw(
        "own_heads",
        ["nested", "nova", "running", "tune"],
        "mean",
        False,
        "examples",
        "sgd",
        True,
    ),
    Draw(
        "own_heads", ["scaffold", "top_k", "quantize"], "geometric", False, "uniform", "adam", False
    ),
    Draw("blocks", ["scaffold", "top_k", "ditto"], "secure", False, "examples", "sgd", True),
    Draw("blocks", ["clip", "running"], "mean", True, "uniform", "sgd", False),
    Draw("own_heads", ["moon", "fair", "quantize"], "mean", False, "examples", "sgd", True),
    Draw("blocks", ["decay", "mime", "top_k"], "secure", False, "examples", "plain", True),
    Draw("keyed", ["rep", "moon", "decay"], "clipping", False, "uniform", "adam", False),
    *(
        Draw("whole", [x], "mean", True, "uniform", "plain", False)
        for x in ("mime", "lite", "moon")
    ),
]


def test_every_rule_and_aggregator_is_in_a_draw():
    drawn = {type(rule).__name__ for rule in (RULES | CHOOSY).values()}
    assert drawn | {"Augment", "MutualTeaching", "Nested", "RunningMean"} == set(rules.__all__)
    assert {type(each).__name__ for each in AGGREGATORS.values()} > set(aggregators.__all__)


@pytest.mark.parametrize("seed", range(3))
def test_any_seeds_draws_train_every_name_and_meet_each_refusal_alone(seed):
    draws = covering(seed)
    assert {name for d in draws if not reasons(d) for name in d.names} == NAMES
    assert [reasons(d) for d in draws if reasons(d)] == [[words] for words in refusals(draws[0])]


@pytest.mark.slow
@pytest.mark.parametrize("d", DRAWS + CHOSEN, ids=str)
def test_a_combination_trains_or_is_refused_with_its_reason(local, d):
    problem = Tokens(normalised=d.batch_norm)
    if expected := reasons(d):
        with pytest.raises(ValueError, match="|".join(expected)):
            build(d, problem)
        return
    process, clients, losses = build(d, problem), problem.cohort(broken=[2]), []
    state = start = process.initialize()
    for _ in range(8):
        state, metrics = process.next(state, clients)
        assert metrics["clients_dropped"] == 1
        losses.append(metrics["train"]["loss"])
    kept = tf.nest.flatten((state.global_model_weights, getattr(state, "rules", ())))
    assert all(np.isfinite(leaf).all() for leaf in kept)
    turns = 2 if d.builder == "blocks" else 1  # The loss is that of a client's present block.
    learnt = np.less(losses[-turns:], losses[:turns]).all()
    assert learnt or d.has("label_flip", "sign_flip", "little"), losses

    before, after = (process.get_model_weights(each).trainable for each in (start, state))
    table, *hidden, kernel, bias = (
        abs(a - b).max() > 1e-5 for a, b in zip(after, before, strict=True)
    )
    assert all(hidden) and kernel == bias == (not d.has("local", "rep"))
    # No two clients share a token. So a keyed row has too few holders to be defended, and in a
    # whole table a row's other holders outvote the one that changed it.
    if d.builder == "keyed":
        assert table == (d.aggregator not in ("median", "trimmed"))
    else:
        assert table or d.aggregator in ("median", "trimmed")

    assert bool(process.info.personal) == d.has("ditto", "local", "tune", "rep")
    if process.info.personal:
        id, data = clients[1]
        measured, _ = process.info.personal(state, [[Examination(id, data, data)]])
        x, y, _ = problem.arrays(1)
        logits = process.info.personal.as_keras(state, clients[1])(x)
        loss = tf.keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
        assert measured["loss"] == pytest.approx(np.mean(loss), 1e-4)


@pytest.mark.slow
def test_the_manuals_table_is_current(local):
    fix = "Run: python -m tests.algorithms.combination_table"
    assert combination_table.PAGE.read_text("utf-8") == combination_table.current_page(), fix
