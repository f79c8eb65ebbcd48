"""Fine-tuning before a client's test (Wang et al. 2019)."""

import dataclasses
import numbers

from tff_fl.rounds import Rule, RuleClient, Weights


@dataclasses.dataclass(frozen=True)
class FineTune(Rule):
    """Before its test, a client trains its model for `epochs` on its own training examples.

    It uses the clients' optimizer without decay or schedule, and keeps nothing afterwards.
    """

    epochs: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.epochs, numbers.Integral) or self.epochs < 0:
            raise ValueError(f"The epochs to tune for are {self.epochs!r}; give 0, 1, 2 or more.")

    def personal_epochs(self) -> int:
        return self.epochs

    def personal_weights(self, client: RuleClient, weights: Weights) -> Weights:
        return client.train(weights) if self.epochs else weights
