"""The flags of the simulated clock."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tff_fl

from .options import Flag, Options

if TYPE_CHECKING:
    from tff_fl.data import ClientTiers, Devices, FederatedData

BUILT_IN = "built_in"
FLAGS = [
    Flag("devices", str, None, f"A table of speeds, or {BUILT_IN}. Adds simulated_seconds."),
    Flag("deadline", float, None, "Leaves out the clients that need more seconds."),
    Flag(
        "clients_invited",
        int,
        None,
        "Invites so many, and keeps the fastest --clients_per_round.",
        brief=False,
        minimum=1,
    ),
    Flag(
        "buffer_size",
        int,
        None,
        "FedBuff: steps after so many updates, with --clients_per_round at work.",
        "--algorithm=fed_avg or submodel, or a builder of your own that takes buffer_size",
        minimum=1,
    ),
]
_WORK = (
    "client_batch_size",
    "client_epochs_per_round",
    "client_steps_per_round",
    "max_client_epochs",
)


class Clocking:
    """The simulated clock's flags. It reads them at once, and the devices with the data."""

    def __init__(self, options: Options, finds_tiers: bool) -> None:
        self._seed, self._deadline = options.take("seed"), options.take("deadline")
        self._invited = options.take("clients_invited")
        if self._deadline is not None and self._deadline <= 0:
            raise ValueError(f"--deadline is {self._deadline}; give a number of seconds above 0.")
        if finds_tiers and options.given("lowest_tier"):
            raise ValueError("--keep=auto finds tiers of its own. Leave out --lowest_tier.")
        self._source = options.take("devices")
        if self._source == "":
            raise ValueError(f"--devices is empty; give a file or {BUILT_IN}.")
        if self._deadline or self._invited or finds_tiers or options.given("buffer_size"):
            options.settle("devices", self._source or BUILT_IN)
            self._source = self._source or BUILT_IN

    def devices(self, data: "FederatedData") -> "Devices | None":
        if self._source is None:
            return None
        if self._source == BUILT_IN:
            return tff_fl.data.Devices.built_in(data, seed=self._seed)
        return tff_fl.data.Devices.from_file(data, self._source, seed=self._seed)

    def arguments(self, devices: "Devices | None") -> dict[str, Any]:
        """Returns the clock's arguments for `training.run`."""
        return {"devices": devices, "deadline": self._deadline, "clients_invited": self._invited}

    def find_tiers(
        self,
        model_fn: Any,
        data: "FederatedData",
        devices: Any,
        rounds: Mapping[str, Any],
        build: "Callable[[list[float], ClientTiers], Any]",
        resumed: Path | None,
    ) -> "tuple[list[float], ClientTiers]":
        """Finds the sizes and the clients' tiers for `--keep=auto`.

        `build` gives the process for a keep and its tiers, and `resumed` is the run's folder,
        unless it starts afresh.
        """
        work = {name: rounds[name] for name in _WORK if name in rounds}
        keep, tiers = tff_fl.training.tiers_for_devices(
            model_fn,
            data,
            devices,
            deadline=self._deadline,
            build=build,
            output_dir=resumed,
            seed=self._seed,
            **work,
        )
        counts = np.bincount(tiers.by_id[data.train.ids])
        shown = ", ".join(f"{width} for {n:,}" for width, n in zip(keep, counts, strict=True))
        print(f"--keep=auto gives {shown} clients.", file=sys.stderr)
        return keep, tiers
