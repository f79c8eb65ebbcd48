"""How long each client takes for a round, and whether it can take part at all."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from tff_fl.data import Devices, FederatedData
from tff_fl.data.clients.federated_data import id_count
from tff_fl.data.devices import columns_of
from tff_fl.slicing.operations import Cost
from tff_fl.training.cohorts import Cohorts


def require_devices(devices: Devices, data: FederatedData) -> None:
    if not isinstance(devices, Devices):
        raise TypeError(
            f"devices is a {type(devices).__name__}; pass tff_fl.data.Devices.from_file(data, path)"
            " or Devices.built_in(data)."
        )
    columns = columns_of(devices).values()
    if len(devices.gflops) < id_count(data) or any(
        np.isnan(values[data.train.ids]).any() for values in columns
    ):
        raise ValueError("Some clients have no device. Make the devices for this data set.")


def checked_deadline(deadline: float | None) -> float:
    if deadline is None:
        return math.inf
    if not (isinstance(deadline, numbers.Real) and deadline > 0):
        raise ValueError(f"deadline is {deadline!r}; give a number of seconds above 0.")
    return float(deadline)


def examples_by_id(devices: Devices, data: FederatedData, cohorts: Cohorts) -> np.ndarray:
    """How many each client would train on in a round."""
    examples = np.zeros(len(devices.gflops), np.int64)
    for split in filter(None, (data.train, data.validation)):
        examples[split.ids] = [cohorts.examples(split, id) for id in split.ids.tolist()]
    return examples


class Times:
    """Its arrays are by id.

    Attributes:
      traffic: A client's bytes, as `[tier, down or up]`.
      seconds: To download, train and upload.
      fits: Whether the device can hold its model.
      is_able: Whether it also meets the deadline.
    """

    def __init__(
        self,
        devices: Devices,
        examples: np.ndarray,
        tiers: np.ndarray,
        costs: Sequence[Cost],
        traffic: np.ndarray,
        batch_size: int,
        deadline: float,
    ) -> None:
        self.devices, self.tiers, self.traffic, self.deadline = devices, tiers, traffic, deadline
        operations = np.array([cost.operations for cost in costs], np.float64)[tiers]
        self._computing = examples * operations / (devices.gflops * 1e9)
        self.seconds = self.seconds_with(traffic, np.arange(len(tiers)))
        memory = np.array([cost.memory(batch_size) for cost in costs])[tiers]
        self.fits = memory <= (math.inf if devices.memory_mb is None else devices.memory_mb * 1e6)
        self.is_able = self.fits & (self.seconds <= deadline)

    def seconds_with(self, traffic: np.ndarray, ids: np.ndarray) -> np.ndarray:
        down, up = 8e-6 * traffic[self.tiers[ids]].T
        sending = down / self.devices.download_mbps[ids] + up / self.devices.upload_mbps[ids]
        return self._computing[ids] + sending
