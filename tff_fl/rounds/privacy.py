"""Differential privacy for clients: TFF's mechanism, with its accountant."""

import dataclasses
import functools
import math
from typing import Any

import tensorflow_federated as tff

from tff_fl.integers import is_integer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Privacy:
    """A builder's `privacy`: clips each update, and adds Gaussian noise to their sum.

        privacy = Privacy(clip_norm=0.5, noise_multiplier=2.0, clients_per_round=100)
        process = build_fed_avg(model_fn, privacy=privacy, client_weighting="uniform", ...)

    `training.run` then draws secret cohorts of that size, and reports `epsilon` for each round.

    Attributes:
      clip_norm: The largest L2 norm of an update.
      noise_multiplier: The noise's standard deviation, in units of `clip_norm`.
      clients_per_round: What the noisy sum is divided by, whoever is dropped.
      delta: The delta at which epsilon is reported.
    """

    clip_norm: float
    noise_multiplier: float
    clients_per_round: int
    delta: float = 1e-5

    def __post_init__(self) -> None:
        for name in "clip_norm", "noise_multiplier", "delta":
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}; give a number above 0.")
        if not is_integer(self.clients_per_round) or self.clients_per_round < 1:
            raise ValueError(
                f"clients_per_round is {self.clients_per_round!r}; give a whole number above 0."
            )

    def aggregator(self) -> tff.aggregators.UnweightedAggregationFactory:
        return tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
            float(self.noise_multiplier), int(self.clients_per_round), float(self.clip_norm)
        )

    def epsilon(self, rounds: int, population: int) -> float:
        """For replacing all of one client's data, with secret cohorts drawn without replacement."""
        from dp_accounting import rdp

        if self.delta >= 1 / population:
            raise ValueError(
                f"delta is {self.delta}; with {population} clients it protects nobody unless it "
                f"is above 0 and well below {1 / population:.2g}."
            )
        one_round = _one_round(self.noise_multiplier, self.clients_per_round, population)
        return float(rdp.compute_epsilon(one_round.orders, rounds * one_round.rdp, self.delta)[0])


@functools.lru_cache(maxsize=16)
def _one_round(noise_multiplier: float, cohort: int, population: int) -> Any:
    from dp_accounting import GaussianDpEvent, SampledWithoutReplacementDpEvent, rdp

    # Cohorts have a fixed size, so a neighbour replaces a client, which moves the sum by up to two
    # clip norms.
    noise = GaussianDpEvent(noise_multiplier / 2)
    relation = rdp.rdp_privacy_accountant.NeighborRel.REPLACE_ONE
    accountant = rdp.RdpAccountant(neighboring_relation=relation)
    return accountant.compose(SampledWithoutReplacementDpEvent(population, cohort, noise))
