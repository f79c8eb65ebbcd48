"""Weight decay on the clients."""

import dataclasses
import math

from tff_fl.rounds import Rule, RuleClient, Weights


@dataclasses.dataclass(frozen=True)
class WeightDecay(Rule):
    """Adds strength * w to the gradient of every trainable weight, biases and norms included.

    That is the `weight_decay` of PyTorch's SGD and Adam, and not AdamW's.
    """

    strength: float = 1e-4

    def __post_init__(self) -> None:
        if not 0 <= self.strength < math.inf:
            raise ValueError(f"The weight decay is {self.strength}; give 0 or more.")

    def gradients(self, client: RuleClient, gradients: Weights) -> Weights:
        return [g + self.strength * w for g, w in zip(gradients, client.variables, strict=True)]
