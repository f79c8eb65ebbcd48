"""What training on one example costs a client."""

from typing import Any

from tff_fl.rounds.holding import Holding
from tff_fl.rounds.rule_chain import RuleChain
from tff_fl.slicing.operations import forward_operations

_PASSES = 3  # The backward pass counts as two forward ones, as in FedScale (Lai et al. 2022).


def training_operations(holding: Holding, rules: RuleChain, x_spec: Any) -> list[float]:
    """By tier, with what the rules say that they add."""
    tiers = range(max(holding.listed_tiers, 1))
    own = [
        _PASSES * sum(forward_operations(model, x_spec) for model in holding.trained_models(tier))
        for tier in tiers
    ]
    narrower = [[own[other] for other in holding.inside(tier)] for tier in tiers]
    return [
        float(its + sum(link.rule.operations(its, others) for link in rules.links))
        for its, others in zip(own, narrower, strict=True)
    ]
