"""Which clients train in a round, and on which batches."""

import dataclasses
import secrets

import numpy as np

from tff_fl.aggregators.robust import RobustAggregator
from tff_fl.data import Population
from tff_fl.data.checks import whole_number
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.rounds.client import Client


@dataclasses.dataclass(frozen=True)
class Cohorts:
    clients_per_round: int
    client_batch_size: int
    client_epochs_per_round: int | None
    client_steps_per_round: int | None
    seed: int
    secret_cohorts: bool | None
    poisson_sampling: bool | None = None  # `clients_per_round` is then the expected number.
    max_client_epochs: int | None = None

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                whole_number(name, value, minimum=0 if name == "seed" else 1)
        if self.client_epochs_per_round and self.client_steps_per_round:
            raise ValueError("Give client_epochs_per_round or client_steps_per_round, not both.")
        if self.max_client_epochs and self.client_steps_per_round:
            raise ValueError("Give max_client_epochs or client_steps_per_round, not both.")
        if self.max_client_epochs and self.max_client_epochs < self._fewest_epochs:
            raise ValueError(
                f"max_client_epochs is {self.max_client_epochs}; give at least "
                f"client_epochs_per_round, which is {self._fewest_epochs}."
            )

    @property
    def _fewest_epochs(self) -> int:
        return self.client_epochs_per_round or 1

    @property
    def size(self) -> int | None:
        """None if it varies."""
        return None if self.poisson_sampling else self.clients_per_round

    def require_enough(self, train: Population) -> None:
        if self.clients_per_round > len(train):
            raise ValueError(
                f"clients_per_round is {self.clients_per_round}, and the data has {len(train)} "
                f"training clients. Ask for at most {len(train)}."
            )

    def require_size(self, needed: int | None) -> None:
        if needed not in (None, self.clients_per_round):
            raise ValueError(
                f"clients_per_round is {self.clients_per_round}, and the process was built for "
                f"{needed} clients in every round. Leave it out, or build the process anew."
            )

    def require_defensible(self, aggregator: object) -> None:
        needed = aggregator.fewest_clients if isinstance(aggregator, RobustAggregator) else 1
        if self.clients_per_round < needed:
            raise ValueError(
                f"clients_per_round is {self.clients_per_round}, and {aggregator} needs {needed} "
                "to withstand its attackers. Ask for that many, or change its settings."
            )

    def require_feasible(self, train: Population) -> None:
        epochs = self.max_client_epochs or self.client_epochs_per_round
        require_feasible_work(train, self.client_batch_size, epochs, self.client_steps_per_round)

    def draw(self, train: Population, round_number: int) -> list[Client]:
        return [
            Client(
                id,
                train.dataset(
                    id,
                    self.client_batch_size,
                    seed=self.seed,
                    round=round_number,
                    epochs=self._epochs(id),
                    steps=self.client_steps_per_round,
                ),
            )
            for id in self._ids(train, round_number)
        ]

    def _epochs(self, id: int) -> int:
        if self.max_client_epochs is None:
            return self._fewest_epochs
        draws = stream(self.seed, Draw.EPOCHS, id)
        return int(draws.integers(self._fewest_epochs, self.max_client_epochs, endpoint=True))

    def _ids(self, train: Population, round_number: int) -> np.ndarray:
        seed = secrets.randbits(128) if self.secret_cohorts else self.seed
        if not self.poisson_sampling:
            return train.sample(self.clients_per_round, seed=seed, round=round_number)
        draws = np.random.default_rng([seed, round_number]).random(len(train))
        return train.ids[draws < self.clients_per_round / len(train)]


def require_feasible_work(
    train: Population, batch_size: int, epochs: int | None, steps: int | None
) -> None:
    """Raises now what the round with the largest client would. Its dataset is not built."""
    largest = max(train.ids.tolist(), key=train.size)
    train.dataset(largest, batch_size, epochs=epochs or 1, steps=steps)
