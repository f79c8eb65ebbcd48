"""The flags for TFF's clipping and differential privacy, and the epsilon that they earn."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .options import Flag, Options

if TYPE_CHECKING:
    from tff_fl.data import FederatedData

_NEEDS = "--algorithm=fed_avg or submodel"
FLAGS = [
    Flag("clip_norm", float, None, "Clips each client's update to this L2 norm.", _NEEDS),
    Flag(
        "noise_multiplier",
        float,
        None,
        "Differential privacy: noise of this times --clip_norm on the sum.",
        _NEEDS,
    ),
    Flag("delta", float, 1e-5, "The delta at which epsilon is reported.", "--noise_multiplier"),
]


@dataclasses.dataclass(frozen=True)
class Aggregation:
    clip_norm: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None

    @classmethod
    def read(cls, options: Options) -> "Aggregation":
        clip_norm, noise = options.take("clip_norm"), options.take("noise_multiplier")
        for name, value in ("clip_norm", clip_norm), ("noise_multiplier", noise):
            if value is not None and value <= 0:
                raise ValueError(f"--{name} is {value}; give a number above 0, or leave it out.")
        if noise is None:
            return cls(clip_norm)
        if clip_norm is None:
            raise ValueError("--noise_multiplier scales with --clip_norm. Give that too.")
        return cls(clip_norm, noise, options.take("delta"))

    def factory(self, clients_per_round: int) -> Any:
        import tensorflow_federated as tff

        if self.noise_multiplier is not None:
            return tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
                self.noise_multiplier, clients_per_round, self.clip_norm
            )
        if self.clip_norm is not None:
            return tff.aggregators.clipping_factory(self.clip_norm, tff.aggregators.MeanFactory())
        return None

    def accountant(self, data: "FederatedData", clients_per_round: int) -> Callable[[int], float]:
        """Epsilon after so many rounds, for replacing all of one client's data."""
        from dp_accounting import GaussianDpEvent, SampledWithoutReplacementDpEvent, rdp

        assert self.noise_multiplier is not None and self.delta is not None
        population = len(data.train)
        if not 0 < self.delta < 1 / population:
            raise ValueError(
                f"--delta is {self.delta}; with {population} clients it protects nobody unless it "
                f"is above 0 and well below {1 / population:.2g}."
            )
        if data.scaling is not None or data.imputed:
            use = "fill in missing cells" if data.imputed else "scale the features"
            raise ValueError(
                f"Epsilon would not hold: a mean over all clients, with no noise, served to {use}. "
                "Fill in and scale a table with public figures, and pass --noscale_features. Time "
                "series are always scaled, so they allow only --clip_norm."
            )
        # Cohorts have a fixed size, so a neighbour replaces a client, which moves the sum by up to
        # two clip norms.
        noise = GaussianDpEvent(self.noise_multiplier / 2)
        one_round = rdp.RdpAccountant(
            neighboring_relation=rdp.rdp_privacy_accountant.NeighborRel.REPLACE_ONE
        ).compose(SampledWithoutReplacementDpEvent(population, clients_per_round, noise))
        return lambda rounds: float(
            rdp.compute_epsilon(one_round.orders, rounds * one_round.rdp, self.delta)[0]
        )
