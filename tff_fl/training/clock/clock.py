"""The clock of one run: checks its settings, counts the clients' work, and times each round."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tff_fl._internal.checks import whole_number
from tff_fl._internal.csv_files import Row
from tff_fl.data import Devices, FederatedData
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.slicing.operations import Cost
from tff_fl.training.clock.times import (
    UNFROZEN,
    Demand,
    Times,
    checked_deadline,
    demands_in,
    demands_of,
    mean_traffic,
    rehearsed_traffic,
    require_counted,
    require_devices,
    work_by_id,
)
from tff_fl.training.clock.turns import Turn
from tff_fl.training.cohorts import Cohorts, smallest_cohort, tiers_of
from tff_fl.training.output.folder import Record
from tff_fl.training.record import upgrade

TOTAL = "simulated_seconds"
_DRIFT = 0.02  # Of a client's seconds, from those that the rehearsal foretold.


class Clock:
    """Works out how long a run's clients and rounds take. Call `rehearse` before reading `times`.

    `begun` is the record of the run that is being resumed, whose count of the clients' work stands.
    """

    def __init__(
        self,
        process: Process,
        info: ProcessInfo,
        data: FederatedData,
        cohorts: Cohorts,
        devices: Devices | None,
        deadline: float | None,
        invited: int | None,
        begun: Record | None,
    ) -> None:
        self._process, self._info, self._data, self._cohorts = process, info, data, cohorts
        self._devices = Devices.built_in(data, seed=cohorts.seed) if devices is None else devices
        require_devices(self._devices, data)
        self._deadline, self.invited = checked_deadline(deadline), invited
        self._chooses = bool(deadline or invited or info.buffer_size)
        if info.operations is None:
            raise ValueError(
                "This process does not say what its clients compute, so it cannot run on the "
                "clock. Leave out devices, deadline and clients_invited."
            )
        if info.client_costs:
            raise ValueError(
                "The clock gives a tier's clients one cost in all rounds, and their layers vary. "
                "Use the train_layers Last, or leave out the clock and pass count_operations."
            )
        self._stored = demands_in(begun) if begun else None
        self.is_of_release_2 = bool(begun) and not self._stored
        count: Callable[..., Sequence[Cost]] = info.operations
        self._costs = self._todays_costs = count(x_spec := data.train.element_spec[0])
        if self.is_of_release_2:
            self._costs = count(x_spec, upgrade.cost_in_release_2)
        if self._stored and len(self._stored) != len(self._costs):
            self._stored = None  # That is another run, which its folder will refuse.
        ids, self._tiers = data.train.ids, np.zeros(len(self._devices.gflops), np.int32)
        self._tiers[ids] = tiers_of(info, ids)
        # Memory alone can be judged before the bytes are known.
        unsent = demands_of(self._costs, np.zeros((len(self._costs), 2)))
        all_fit = self._times_with(self._stored or unsent).fits[ids].all()
        self._may_fall_short = not (info.buffer_size or (all_fit and deadline is None))
        self._require_sound(all_fit)
        self._sent = np.zeros(0)  # The rehearsal's bytes.
        self.columns = [TOTAL, "clients_left_out", *["staleness"] * bool(info.buffer_size)]
        self.cohort_size = None if self._may_fall_short else info.buffer_size or cohorts.size

    def described(self) -> dict[str, object]:
        """Returns the clock's options for run.json."""
        deadline = self._deadline if math.isfinite(self._deadline) else None
        options = {"deadline": deadline, "clients_invited": self.invited}
        return {**(self._devices.origin or {}), **options}

    def rehearse(self, first_state: Any) -> None:
        """Learns how many bytes a client sends, and so how long each takes."""
        train, demands = self._data.train, self._stored
        if demands is None:
            self._sent = rehearsed_traffic(
                self._process, self._info, first_state, self._cohorts, train, self.is_of_release_2
            )
            if not self.is_of_release_2:  # That one still opens, and is refused when it trains.
                require_counted(self._sent)
            demands = demands_of(self._costs, np.nan_to_num(self._sent))
        self._demands = demands
        self.times = times = self._times_with(demands)
        able, needed = times.is_able[train.ids].sum(), self._info.buffer_size or 1
        if able < needed:
            raise ValueError(
                f"A round needs {needed} of the {len(train)} training clients, and {able} can take "
                f"part: {self._obstacles()}. The fastest takes "
                f"{times.seconds[train.ids].min():.3g} s. Allow more time, or use a smaller model."
            )

    def record(self) -> dict[str, Any]:
        """Returns the section `times.SECTION` of run.json."""
        tiers = list(map(dataclasses.asdict, self._demands))
        return {} if self.is_of_release_2 else {"tiers": tiers}

    def summary(self) -> str:
        """Returns a line on the clients' times, for the user to read before round 1."""
        ids = self._data.train.ids
        low, middle, high = np.quantile(self.times.seconds[ids], [0.1, 0.5, 0.9])
        text = (
            f"Clock: the median client takes {middle:.3g} s, a tenth under {low:.3g} s and a tenth "
            f"over {high:.3g} s."
        )
        if unable := int((~self.times.is_able[ids]).sum()):
            text += f" {unable:,} of {len(ids):,} can never contribute: {self._obstacles()}."
        return text

    @property
    def knows_times(self) -> bool:
        """False for a run of release 2 whose uploads cannot be counted, which only opens."""
        return not np.isnan(self._sent).any()

    def require_times(self) -> None:
        require_counted(self._sent)

    def columns_of(
        self, turn: Turn, metrics: Any, earlier: Sequence[Row], polling: float, saved: np.ndarray
    ) -> Row:
        """Returns the clock's columns for a round, given the process's metrics and the rows before.

        Polls took `polling` seconds before it. Each of its clients has `saved` so many, because it
        fetched the model for a poll.
        """
        times = self.times
        sent = mean_traffic(self._info, metrics, times.tiers[turn.ids], self.is_of_release_2)
        taken = times.seconds_with(sent, turn.ids)
        is_foreseen = np.allclose(taken, times.seconds[turn.ids], rtol=_DRIFT, atol=0)
        if self._chooses and not is_foreseen and not self.is_of_release_2:
            raise ValueError(
                "The bytes of this process vary between a tier's clients or between rounds, so the "
                "clock cannot foresee who arrives when. Leave out deadline, clients_invited and "
                "buffer_size, or send messages of one size."
            )
        seconds = turn.seconds
        if seconds is None:
            seconds = min((taken - saved).max(initial=0), times.deadline)
        row: Row = {TOTAL: (earlier[-1][TOTAL] if earlier else 0) + float(polling + seconds)}
        row["clients_left_out"] = len(turn.left_out)
        if turn.downloaded:
            row["staleness"] = len(earlier) + 1 - float(np.mean(turn.downloaded))
        return row

    def warn_of_release_2(
        self,
        metrics: Any,
        earlier: Sequence[Row],
        turns: Iterable[Turn],
        warn: Callable[[str], None],
    ) -> None:
        """Warns if such a run's count of the work, or its timeline, differs from today's."""
        then, now = ([c.operations for c in costs] for costs in (self._costs, self._todays_costs))
        if UNFROZEN in metrics or not np.allclose(then, now, rtol=_DRIFT):
            warn(
                "This run began with a clock that charged too much for frozen weights, adapters or "
                "convolutions. It keeps that count, so that its timeline stays whole. Do not "
                "compare its simulated times with those of new runs."
            )
        lengths = np.diff([0, *(row[TOTAL] for row in earlier)])
        replayed = [
            turn.seconds or self.times.seconds[turn.ids].max(initial=0)
            for turn in itertools.islice(turns, len(earlier))
        ]
        if not np.allclose(replayed, lengths, rtol=_DRIFT, atol=0):
            warn(
                f"The clock does not arrive at the times that the first {len(earlier)} rounds "
                "recorded, since their bytes were others. Later rounds, and all of "
                "client_times.csv, follow its present count."
            )

    def _times_with(self, demands: Sequence[Demand]) -> Times:
        work = work_by_id(self._devices, self._data, self._cohorts)
        batch_size = self._cohorts.client_batch_size
        return Times(self._devices, work, self._tiers, demands, batch_size, self._deadline)

    def _obstacles(self) -> str:
        fits, is_able = (a[self._data.train.ids] for a in (self.times.fits, self.times.is_able))
        counts = {"miss the deadline": (fits & ~is_able).sum(), "lack the memory": (~fits).sum()}
        return " and ".join(f"{n:,} {why}" for why, n in counts.items() if n) or "there are no more"

    def _require_sound(self, all_fit: bool) -> None:
        info, cohorts, invited = self._info, self._cohorts, self.invited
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
        if cohorts.clients_per_tier and (invited or info.buffer_size):
            raise ValueError(
                "With clients_invited or buffer_size the fastest clients fill a round, whatever "
                "their tiers. Leave out clients_per_tier."
            )
        needed = smallest_cohort(info)
        if self._may_fall_short and needed > 1:
            raise ValueError(
                f"This process or its aggregator needs {needed} clients in every round, and a "
                "deadline or a lack of memory may leave fewer. Use clients_invited instead."
            )
