"""What a round asks of each client in operations, memory and bytes, and how long that takes."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tff_fl.data import Devices, FederatedData, Population
from tff_fl.data.devices import columns_of
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.slicing.operations import Cost
from tff_fl.stores.store import MemoryStore
from tff_fl.training.cohorts import Cohorts, tiers_of

SECTION = "clock"  # Of run.json. It has each tier's `Demand`, so that a run keeps its timeline.
_WAYS = ("bytes_down", "bytes_up")
UNFROZEN, _ALL_KEYS = "bytes_down_without_frozen", "bytes_up_with_spare_keys"


def require_devices(devices: Devices, data: FederatedData) -> None:
    if not isinstance(devices, Devices):
        raise TypeError(
            f"devices is a {type(devices).__name__}; pass tff_fl.data.Devices.from_file(data, path)"
            " or Devices.built_in(data)."
        )
    needed = 1 + max(int(split.ids.max()) for split in (data.train, data.validation) if split)
    if len(devices.gflops) < needed:
        raise ValueError(
            f"The devices' arrays have {len(devices.gflops)} entries, and the clients' ids run "
            f"from 0 to {needed - 1}. Give {needed}, one for each id."
        )
    for values in columns_of(devices).values():
        if len(lacking := data.train.ids[np.isnan(values[data.train.ids])]):
            raise ValueError(
                f"The client {data.train.name(lacking[0])!r} has no device. Make the devices for "
                "this data set."
            )


def checked_deadline(deadline: float | None) -> float:
    if deadline is None:
        return math.inf
    if not (isinstance(deadline, numbers.Real) and deadline > 0):
        raise ValueError(f"deadline is {deadline!r}; give a number of seconds above 0.")
    return float(deadline)


def work_by_id(devices: Devices, data: FederatedData, cohorts: Cohorts) -> np.ndarray:
    """Returns what each client would train on in a round, as `[id, examples or batches]`."""
    work = np.zeros((len(devices.gflops), 2), np.int64)
    for split in filter(None, (data.train, data.validation)):
        for id in filter(split.size, split.ids.tolist()):
            work[id] = cohorts.work(split, id)
    return work


@dataclasses.dataclass(frozen=True)
class Demand(Cost):
    """What a round asks of one client of a tier. A run stores these fields by their names."""

    bytes_down: float = 0
    bytes_up: float = 0


def demands_of(costs: Sequence[Cost], traffic: np.ndarray) -> list[Demand]:
    pairs = zip(costs, traffic.tolist(), strict=True)
    return [Demand(*dataclasses.astuple(cost), *sent) for cost, sent in pairs]


def demands_in(record: Mapping[str, Any]) -> list[Demand] | None:
    """Returns the demands that a run.json stores. Release 2 stored none."""
    tiers = record.get(SECTION, {}).get("tiers")
    return tiers and [Demand(**tier) for tier in tiers]


class Times:
    """How long each client needs for a round, and whether it can take part. Arrays are by id.

    Attributes:
      traffic: A client's bytes, as `[tier, down or up]`.
      seconds: To download, train and upload.
      fits: Whether the device can hold its model.
      is_able: Whether it also meets the deadline.
    """

    def __init__(
        self,
        devices: Devices,
        work: np.ndarray,
        tiers: np.ndarray,
        demands: Sequence[Demand],
        batch_size: int,
        deadline: float,
    ) -> None:
        self.devices, self.tiers, self.deadline = devices, tiers, deadline
        self.traffic = np.array([(each.bytes_down, each.bytes_up) for each in demands], np.float64)
        ids, amounts = np.arange(len(tiers)), work.T.astype(np.float64)
        operations = np.array([each.operations_for(*amounts) for each in demands])[tiers, ids]
        self._computing = self.computing(ids, operations)
        self.seconds = self.seconds_with(self.traffic, ids)
        memory = np.array([each.memory(batch_size) for each in demands])[tiers]
        self.fits = memory <= (math.inf if devices.memory_mb is None else devices.memory_mb * 1e6)
        self.is_able = self.fits & (self.seconds <= deadline)

    def seconds_with(self, traffic: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Returns these clients' seconds if their tiers had that traffic."""
        return self._computing[ids] + self.sending(ids, *traffic[self.tiers[ids]].T)

    def sending(self, ids: np.ndarray, down: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Returns the seconds in which these clients receive and send so many bytes."""
        links = self.devices
        return 8e-6 * down / links.download_mbps[ids] + 8e-6 * up / links.upload_mbps[ids]

    def computing(self, ids: np.ndarray, operations: np.ndarray) -> np.ndarray:
        """Returns the seconds in which these clients do so many operations."""
        return operations / (self.devices.gflops[ids] * 1e9)


def mean_traffic(
    info: ProcessInfo, metrics: Any, tiers: np.ndarray, with_frozen: bool
) -> np.ndarray:
    """Returns a client's mean bytes in a round's metrics, as `[tier, down or up]`.

    `tiers` are those of the round's clients. An absent tier has zeros. `with_frozen` counts as
    release 2 did.
    """
    metrics = metrics if isinstance(metrics, Mapping) else {}
    parts = metrics.get("tiers", [{}]) if info.tiers_of else [metrics]
    if not all(way in part for part in parts for way in _WAYS):
        raise ValueError(
            "The clock needs bytes_down and bytes_up among a round's metrics, and this process "
            "does not report them. Pass on those of the builder's round."
        )
    down = UNFROZEN if UNFROZEN in parts[0] and not with_frozen else "bytes_down"
    # Clients differ in their number of tokens, and so all are charged for all their keys.
    up = _ALL_KEYS if _ALL_KEYS in parts[0] and not with_frozen else "bytes_up"
    totals = np.array([(part[down], part[up]) for part in parts], np.float64)
    return totals / np.maximum(np.bincount(tiers, minlength=len(parts)), 1)[:, np.newaxis]


def rehearsed_traffic(
    process: Process,
    info: ProcessInfo,
    state: Any,
    cohorts: Cohorts,
    train: Population,
    with_frozen: bool = False,
) -> np.ndarray:
    """Measures `mean_traffic` in a trial round of one batch a client, which changes no state."""
    ids = train.ids[np.argsort([not train.size(id) for id in train.ids.tolist()], kind="stable")]
    tiers = tiers_of(info, ids)
    firsts = np.unique(tiers, return_index=True)[1]
    # An aggregator may need a full cohort.
    others = np.setdiff1d(np.arange(cohorts.clients_per_round), firsts)
    chosen = np.r_[firsts, others[: max(0, cohorts.clients_per_round - len(firsts))]]
    brief = dataclasses.replace(
        cohorts, client_epochs_per_round=None, max_client_epochs=None, client_steps_per_round=1
    )
    with _spare_store(info):
        _, metrics = process.next(state, [brief.client(train, id, 1) for id in ids[chosen]])
    return mean_traffic(info, metrics, tiers[chosen], with_frozen)


def require_counted(traffic: np.ndarray) -> None:
    if np.isnan(traffic).any():
        raise ValueError(
            "The clock needs the size of the uploads, which cannot be counted under this "
            "aggregator. Use the mean, with the rules Quantize and TopK for compression, or leave "
            "out the clock."
        )


@contextlib.contextmanager
def _spare_store(info: ProcessInfo) -> Iterator[None]:
    states = info.client_states
    if states is None:
        yield
        return
    before = dict(vars(states))
    states.default_to(spare := MemoryStore())
    states.store = spare  # Also in place of the user's own.
    try:
        yield
    finally:
        vars(states).update(before)
