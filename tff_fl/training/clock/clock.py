"""Plays a run's rounds in simulated time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tff_fl.csv_files import Row
from tff_fl.data import Devices, FederatedData
from tff_fl.data.checks import whole_number
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.training.clock import traffic, turns
from tff_fl.training.clock.participation import Participation
from tff_fl.training.clock.times import Times, checked_deadline, examples_by_id, require_devices
from tff_fl.training.cohorts import Cohorts, fewest_clients

TOTAL = "simulated_seconds"
_DRIFT = 0.02  # Of a tier's bytes, from those of the rehearsal.


class Clock:
    """Checks its arguments at once. `rehearse` must come before all else that it does."""

    def __init__(
        self,
        process: Process,
        info: ProcessInfo,
        data: FederatedData,
        cohorts: Cohorts,
        devices: Devices | None,
        deadline: float | None,
        invited: int | None,
    ) -> None:
        self._process, self._info, self._data, self._cohorts = process, info, data, cohorts
        self._devices = Devices.built_in(data, seed=cohorts.seed) if devices is None else devices
        require_devices(self._devices, data)
        self._deadline, self._invited = checked_deadline(deadline), invited
        self._chooses = bool(deadline or invited or info.buffer_size)
        if info.operations is None:
            raise ValueError(
                "This process does not say what its clients compute, so it cannot run on the "
                "clock. Leave out devices, deadline and clients_invited."
            )
        self._costs = info.operations(data.train.element_spec[0])
        ids, self._tiers = data.train.ids, np.zeros(len(self._devices.gflops), np.int32)
        self._tiers[ids] = traffic.tiers_of(info, ids)
        # Memory alone can be judged before the bytes are known.
        all_fit = self._times_with(np.zeros((len(self._costs), 2))).fits[ids].all()
        self._may_fall_short = not (info.buffer_size or (all_fit and deadline is None))
        self._require_sound(all_fit)
        self._waiting: Iterator[turns.Turn] | None = None
        self.columns = [TOTAL, "clients_left_out", *["staleness"] * bool(info.buffer_size)]
        self.cohort_size = None if self._may_fall_short else info.buffer_size or cohorts.size

    def described(self) -> dict[str, object]:
        """For a run's record."""
        deadline = self._deadline if math.isfinite(self._deadline) else None
        options = {"deadline": deadline, "clients_invited": self._invited}
        return {**(self._devices.origin or {}), **options}

    def rehearse(self, first_state: Any) -> None:
        """Learns how many bytes a client sends, and so how long each takes."""
        train = self._data.train
        self._times = times = self._times_with(
            traffic.rehearsed_traffic(self._process, self._info, first_state, self._cohorts, train)
        )
        able, needed = times.is_able[train.ids].sum(), self._info.buffer_size or 1
        if able < needed:
            raise ValueError(
                f"A round needs {needed} of the {len(train)} training clients, and {able} can take "
                f"part: {self._obstacles()}. The fastest takes "
                f"{times.seconds[train.ids].min():.3g} s. Allow more time, or use a smaller model."
            )

    def summary(self) -> str:
        """What to tell the user before round 1."""
        ids = self._data.train.ids
        low, middle, high = np.quantile(self._times.seconds[ids], [0.1, 0.5, 0.9])
        text = (
            f"Clock: the median client takes {middle:.3g} s, a tenth under {low:.3g} s and a tenth "
            f"over {high:.3g} s."
        )
        if unable := int((~self._times.is_able[ids]).sum()):
            text += f" {unable:,} of {len(ids):,} can never contribute: {self._obstacles()}."
        return text

    def next(self, state: Any, number: int) -> Any:
        """What the process gives for that round. Rounds must come in order."""
        self._waiting = self._waiting or itertools.islice(self._turns(), number - 1, None)
        self._turn = turn = next(self._waiting)
        began = zip(turn.ids, turn.downloaded or itertools.repeat(number), strict=False)
        clients = [self._cohorts.client(self._data.train, id, at) for id, at in began]
        if turn.downloaded is None:
            return self._process.next(state, clients)
        play: Callable[..., Any] = self._process.next
        return play(state, clients, downloaded=turn.downloaded, awaited=turn.awaited)

    def read(self, metrics: Any, earlier: Sequence[Row], warn: Callable[[str], None]) -> Row:
        """The clock's columns, for the round that `next` has just played."""
        turn, times = self._turn, self._times
        tiers = times.tiers[turn.ids]
        sent = traffic.mean_traffic(self._info, metrics, tiers)
        if self._chooses and not np.allclose(sent[tiers], times.traffic[tiers], rtol=_DRIFT):
            warn(
                "The bytes of this process vary within a tier or between rounds. The clock judges "
                "who arrives when by those of a first batch, so its figures are approximate."
            )
        seconds = turn.seconds
        if seconds is None:
            seconds = min(times.seconds_with(sent, turn.ids).max(initial=0), times.deadline)
        row: Row = {TOTAL: (earlier[-1][TOTAL] if earlier else 0) + float(seconds)}
        row["clients_left_out"] = len(turn.left_out)
        if turn.downloaded:
            row["staleness"] = len(earlier) + 1 - float(np.mean(turn.downloaded))
        return row

    def participation(self, rounds: int) -> Participation | None:
        """None if the cohorts are secret."""
        if self._cohorts.secret_cohorts:
            return None
        return Participation(self._times, self._data, itertools.islice(self._turns(), rounds))

    def _turns(self) -> Iterator[turns.Turn]:
        if size := self._info.buffer_size:
            return turns.buffered(self._times, self._cohorts, self._data.train, size)
        return turns.synchronous(self._times, self._cohorts, self._data.train, self._invited)

    def _times_with(self, sent: np.ndarray) -> Times:
        examples = examples_by_id(self._devices, self._data, self._cohorts)
        batch_size = self._cohorts.client_batch_size
        return Times(
            self._devices, examples, self._tiers, self._costs, sent, batch_size, self._deadline
        )

    def _obstacles(self) -> str:
        fits, is_able = (a[self._data.train.ids] for a in (self._times.fits, self._times.is_able))
        counts = {"miss the deadline": (fits & ~is_able).sum(), "lack the memory": (~fits).sum()}
        return " and ".join(f"{n:,} {why}" for why, n in counts.items() if n) or "there are no more"

    def _require_sound(self, all_fit: bool) -> None:
        info, cohorts, invited = self._info, self._cohorts, self._invited
        if cohorts.secret_cohorts and (self._chooses or not all_fit):
            raise ValueError(
                "Epsilon would not hold if the clock chose who contributes: the accountant assumes "
                "that all clients are sampled alike, and a client's time depends on its data. "
                "Leave out deadline, clients_invited, buffer_size and the devices' memory."
            )
        if invited is not None:
            whole_number("clients_invited", invited, minimum=cohorts.clients_per_round)
            if invited > len(self._data.train):
                raise ValueError(
                    f"clients_invited is {invited}, and the data has {len(self._data.train)} "
                    "training clients. Invite fewer."
                )
        if invited and info.buffer_size:
            raise ValueError("A buffer waits for nobody. Leave out clients_invited.")
        if cohorts.quotas and (invited or info.buffer_size):
            raise ValueError(
                "With clients_invited or buffer_size the fastest clients fill a round, whatever "
                "their tiers. Leave out clients_per_tier."
            )
        needed = info.cohort_size or fewest_clients(info.settings.get("aggregator"))
        if self._may_fall_short and needed > 1:
            raise ValueError(
                f"This process or its aggregator needs {needed} clients in every round, and a "
                "deadline or a lack of memory may leave fewer. Use clients_invited instead."
            )
