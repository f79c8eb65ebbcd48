"""FedProx (Li et al. 2020)."""

import dataclasses
import math

from tff_fl.rounds import Rule, RuleClient, Weights


@dataclasses.dataclass(frozen=True)
class Proximal(Rule):
    """Adds strength / 2 * |w - x|^2 to a client's loss, where x is what it received."""

    strength: float = 0.01

    def __post_init__(self) -> None:
        if not 0 <= self.strength < math.inf:
            raise ValueError(f"The proximal strength is {self.strength}; give 0 or more.")

    def gradients(self, client: RuleClient, gradients: Weights) -> Weights:
        return [
            g + self.strength * (w - x)
            for g, w, x in zip(gradients, client.variables, client.received, strict=True)
        ]
