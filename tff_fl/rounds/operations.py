"""What training costs a client."""

import dataclasses
from typing import Any

from tff_fl.rounds.holding import Holding
from tff_fl.rounds.rule_chain import RuleChain
from tff_fl.slicing.operations import Cost, training_cost


def training_operations(holding: Holding, rules: RuleChain, x_spec: Any) -> list[Cost]:
    """By tier, with the operations that the rules say that they add."""
    tiers = range(max(holding.listed_tiers, 1))
    own = [training_cost(holding.trained_models(tier), x_spec) for tier in tiers]

    def with_rules(tier: int) -> Cost:
        its, narrower = own[tier].operations, [own[t].operations for t in holding.inside(tier)]
        added = sum(link.rule.operations(its, narrower) for link in rules.links)
        return dataclasses.replace(own[tier], operations=float(its + added))

    return list(map(with_rules, tiers))
