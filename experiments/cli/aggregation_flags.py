"""The flags for how updates combine: an aggregator, TFF's clipping, or differential privacy."""

import dataclasses
from typing import Any

import tff_fl

from .builders import Builder, needs
from .options import Flag, Options
from .specs import read_parts

AGGREGATOR = Flag(
    "aggregator", str, "mean", "A spec, such as module:Class, a TFF factory.", needs("aggregator")
)
FLAGS = [
    AGGREGATOR,
    Flag(
        "clip_norm", float, None, "Clips each client's update to this L2 norm.", needs("aggregator")
    ),
    Flag(
        "noise_multiplier",
        float,
        None,
        "Differential privacy: noise of this times --clip_norm on the sum.",
        needs("privacy"),
    ),
    Flag("delta", float, 1e-5, "The delta at which epsilon is reported.", "--noise_multiplier"),
]


@dataclasses.dataclass(frozen=True)
class Aggregation:
    aggregator: Any = None
    clip_norm: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None

    @classmethod
    def read(cls, options: Options, builder: Builder) -> "Aggregation":
        def positive(name: str, applies: bool) -> float | None:
            value = options.take(name) if applies and name in options.flags else None
            if value is not None and value <= 0:
                raise ValueError(f"--{name} is {value}; give a number above 0, or leave it out.")
            return value

        noise = positive("noise_multiplier", builder.takes("privacy"))
        clip_norm = positive("clip_norm", builder.takes("aggregator") or noise is not None)
        if noise is not None and clip_norm is None:
            raise ValueError("--noise_multiplier scales with --clip_norm. Give that too.")
        for part in read_parts(options, "aggregator") if builder.takes("aggregator") else ():
            if clip_norm is not None:
                raise ValueError(
                    f"--clip_norm brings its own aggregator, and --aggregator={part.spec} is "
                    "another. Give one of them."
                )
            return cls(part.make())
        return cls(None, clip_norm, noise, noise and options.take("delta"))

    @property
    def is_private(self) -> bool:
        return self.noise_multiplier is not None

    def arguments(self, clients_per_round: int) -> dict[str, Any]:
        """For the builder."""
        import tensorflow_federated as tff

        if self.clip_norm is None:
            return {} if self.aggregator is None else {"aggregator": self.aggregator}
        if self.noise_multiplier is None or self.delta is None:
            mean = tff.aggregators.MeanFactory()
            return {"aggregator": tff.aggregators.clipping_factory(self.clip_norm, mean)}
        privacy = tff_fl.Privacy(
            clip_norm=self.clip_norm,
            noise_multiplier=self.noise_multiplier,
            clients_per_round=clients_per_round,
            delta=self.delta,
        )
        return {"privacy": privacy}
