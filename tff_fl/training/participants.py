"""Plays each round of a process with the clients that the sampler and the clock let take part."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff

from tff_fl._internal.csv_files import Row
from tff_fl.client import population
from tff_fl.client.messages import Client
from tff_fl.data import Devices, FederatedData
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.rounds.process import is_built
from tff_fl.runtime.by_default import noting_calls
from tff_fl.samplers import Uniform
from tff_fl.slicing.operations import Cost
from tff_fl.training import polls
from tff_fl.training.clock import times, turns
from tff_fl.training.clock.clock import Clock
from tff_fl.training.clock.turns import Participation, Turn
from tff_fl.training.cohorts import Cohorts, tiers_of
from tff_fl.training.costs import RoundCosts
from tff_fl.training.output.folder import Record
from tff_fl.training.polls import Polls
from tff_fl.training.record import upgrade
from tff_fl.training.sampling import History, Sampling


class Played(NamedTuple):
    """A round that has just been played."""

    state: Any
    metrics: Any
    history: History  # For the next round and the checkpoint. Empty unless a sampler needs it.
    turn: Turn
    polls: Polls


class Participants:
    """The clients of a run's rounds. The rest of the run sees the clock only through this.

    Attributes:
      process: The given one, or one that was built again for the clients that can train.
      info: That process's.
      cohorts: Who is drawn for a round, and how much each trains.
      cohort_size: The number of clients in every round, or None if it varies.
      columns: The names of those that `completed` adds.
    """

    def __init__(
        self,
        process: Process,
        info: ProcessInfo,
        data: FederatedData,
        cohorts: Cohorts,
        *,
        devices: Devices | None,
        deadline: float | None,
        invited: int | None,
        counts_operations: bool,
        path: Path,
        begun: Record | None,
    ) -> None:
        """`begun` is the record of the run in `path`, if that is being resumed."""
        _require_observable(process, info, cohorts)
        self.process, self.info, self.cohorts = process, info, cohorts
        self._data, self._train, self._is_resumed = data, data.train, bool(begun)
        self._keeps_history = not (cohorts.is_replayable or cohorts.secret_cohorts)
        self._buffered: Iterator[Turn] | None = None
        self._has_warned = False
        is_timed = any(x is not None for x in (devices, deadline, invited, info.buffer_size))
        self._counts_operations = counts_operations or is_timed
        self._clock: Clock | None = None

        def new_clock() -> Clock:
            return Clock(self.process, self.info, data, cohorts, devices, deadline, invited, begun)

        def build_for(able: np.ndarray) -> None:
            roster, resumed = population.Roster(data.train.ids, able), path if begun else None
            self.process, self.info = _built_for(roster, self.process, self.info, resumed)

        if info.presence and info.presence.is_consulted:  # A rule depends on who can train.
            if is_timed:  # Only a round can tell who is too slow, and it needs the right ids.
                build_for(data.train.ids)
                self._clock = new_clock()
                self._clock.rehearse(self.process.initialize())
            build_for(self._able_ids())
        self._clock = clock = new_clock() if is_timed else None
        self._costs = RoundCosts(self.info, data.train, cohorts) if counts_operations else None
        self.cohort_size = clock.cohort_size if clock else cohorts.size
        self.columns = [*(clock.columns if clock else ()), *[polls.COLUMN] * cohorts.sampler.polls]

    def described(self) -> dict[str, object]:
        """Returns the options for the section `loop` of the run's record."""
        return self.cohorts.described() | (self._clock.described() if self._clock else {})

    def prepare(self, first_state: Any, total_rounds: int) -> Record:
        """Sets the clock and checks the coming cohorts. Returns further sections for the record."""
        if self._clock:
            self._clock.rehearse(first_state)
        self._able_ids()  # It refuses a run in which nobody can train.
        if self.info.require_trainable and not self._is_resumed:
            self.info.require_trainable(first_state, self._foreseen, total_rounds)
        return {times.SECTION: self._clock.record()} if self._clock else {}

    def training_tiers(self) -> list[int]:
        """Returns the tiers that have a client who can ever train."""
        return np.unique(self._tiers[np.isin(self._train.ids, self._able_ids())]).tolist()

    def name_of(self, id: int) -> str:
        """Returns the name of the client that trains under `id`, in a private run an alias."""
        if alias := self.cohorts.alias:
            id = next((own for own in self._train.ids.tolist() if alias(own) == id), id)
        return self._train.name(id)

    def summary(self) -> str | None:
        """Returns what to tell the user before round 1, if anything."""
        return self._clock.summary() if self._clock else None

    def play(self, state: Any, history: History, number: int) -> Played:
        """Trains that round. Rounds must come in order."""
        if self._clock:
            self._clock.require_times()
        asked = self._polls(state, number)
        if self.info.buffer_size:
            self._buffered = self._buffered or self._replay(number)
            turn = next(self._buffered)
        else:
            ids, history = self._sampling.choose(number, history, asked)
            turn = self._timed(ids, asked.saved(ids))
        clients, losses = self._clients(turn, number), None
        if self.cohorts.sampler.reads_losses and self.info.observer:
            state, metrics, losses = self.info.observer.next(state, clients)
        else:
            state, metrics = self._next(state, clients, turn)
        if not self._keeps_history:
            return Played(state, metrics, {}, turn, asked)
        history = self._sampling.after_round(history, number, turn.ids, turn.left_out, losses)
        return Played(state, metrics, history, turn, asked)

    def completed(
        self, row: Row, played: Played, earlier: Sequence[Row], warn: Callable[[str], None]
    ) -> Row:
        """Returns the round's row with its costs, those of its polls and the clock's columns."""
        turn, asked = played.turn, played.polls
        if self._costs:
            row = row | self._costs(row, turn)
        if self.cohorts.sampler.polls:
            row = asked.added_to(row, turn.ids)
        if not (clock := self._clock):
            return row
        if clock.is_of_release_2 and not self._has_warned:
            clock.warn_of_release_2(played.metrics, earlier, self._replay(), warn)
            self._has_warned = True
        saved = asked.saved(turn.ids)
        return row | clock.columns_of(turn, played.metrics, earlier, asked.seconds, saved)

    def participation(self, history: History, rounds: int) -> Participation | None:
        """Returns who contributed so far, unless the cohorts are secret or there are no times."""
        if not (self._clock and self._clock.knows_times) or self.cohorts.secret_cohorts:
            return None
        if self._keeps_history:
            counts = np.stack([history["updates"], history["left_out"]])
        else:
            counts = turns.counted(itertools.islice(self._replay(), rounds), self._train.ids)
        return Participation(self._clock.times, self._data, counts)

    @functools.cached_property
    def _tiers(self) -> np.ndarray:
        ids = self._train.ids
        return self._clock.times.tiers[ids] if self._clock else tiers_of(self.info, ids)

    @functools.cached_property
    def _sampling(self) -> Sampling:
        train, clock = self._train, self._clock
        timing = (clock.times.seconds[train.ids], clock.invited) if clock else (None, None)
        return self.cohorts.sampling(train, self._tiers, *timing)

    @functools.cached_property
    def _by_chance(self) -> Sampling:
        """Stands in for a sampler whose cohorts cannot be foreseen."""
        uniform = dataclasses.replace(self.cohorts, sampler=Uniform())
        invited = self._clock.invited if self._clock else None
        return uniform.sampling(self._train, self._tiers, None, invited)

    @functools.cached_property
    def _forward_costs(self) -> Sequence[Cost] | None:
        if not (self.cohorts.sampler.polls and self._counts_operations and self.info.observer):
            return None
        return self.info.observer.forward_costs(self._train.element_spec[0])

    def _able_ids(self) -> np.ndarray:
        """Returns the training clients that can ever contribute."""
        ids = self._sampling.eligible
        able = ids[self._clock.times.is_able[ids]] if self._clock else ids
        if not (len(able) or self._is_resumed):
            raise ValueError(
                "None of the clients that may be chosen meets the deadline and has the memory. "
                "Allow more time, use a smaller model, or choose from other clients."
            )
        return able if len(able) else ids

    def _foreseen(self, number: int) -> list[Client]:
        if self.cohorts.is_replayable:
            return self._clients(next(self._replay(number)), number)
        return self._clients(self._timed(self._by_chance.choose(number, {})[0]), number)

    def _polls(self, state: Any, number: int) -> Polls:
        train, cohorts = self._train, self.cohorts
        return Polls(
            self.info,
            state,
            train,
            self._tiers,
            lambda id: cohorts.client(train, id, number),
            cohorts.client_batch_size,
            self._forward_costs,
            self._clock.times if self._clock else None,
        )

    def _timed(self, ids: np.ndarray, saved: np.ndarray | float = 0) -> Turn:
        """Returns the round in which `ids` are invited, who have `saved` so many seconds."""
        if not (clock := self._clock):
            return Turn(ids, ids[:0])
        needed = self.cohorts.clients_per_round if clock.invited else len(ids)
        return turns.synchronous(clock.times, ids, needed, clock.times.seconds[ids] - saved)

    def _replay(self, first: int = 1) -> Iterator[Turn]:
        """Yields the rounds from `first` on, of a sampler whose draws follow from the seed."""

        def draw(number: int) -> np.ndarray:
            return self._sampling.choose(number, {})[0]

        if not (self._clock and (size := self.info.buffer_size)):
            return (self._timed(draw(number)) for number in itertools.count(first))
        every = turns.buffered(self._clock.times, self._train.ids, draw, self.cohorts.seed, size)
        return itertools.islice(every, first - 1, None)

    def _clients(self, turn: Turn, number: int) -> list[Client]:
        began = zip(turn.ids, turn.downloaded or itertools.repeat(number), strict=False)
        return [self.cohorts.client(self._train, id, at) for id, at in began]

    def _next(self, state: Any, clients: list[Client], turn: Turn) -> tuple[Any, Any]:
        play: Callable[..., Any] = self.process.next
        if turn.downloaded is not None:
            play = functools.partial(play, downloaded=turn.downloaded, awaited=turn.awaited)
        given = sorted(int(client.id) for client in clients)
        with noting_calls() as calls:
            output = play(state, clients)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError(
                f"The process's next returned a {type(output).__name__}; return (state, metrics)."
            )
        if (self._clock or self._keeps_history) and not is_built(self.process):
            _require_same_clients(given, calls, output[1])
        return output[0], output[1]


def _require_observable(process: Process, info: ProcessInfo, cohorts: Cohorts) -> None:
    sampler, observer = cohorts.sampler, info.observer
    name = type(sampler).__name__
    if (sampler.reads_losses or sampler.polls) and not (observer and is_built(process)):
        raise ValueError(
            f"{name} needs the clients' losses, which this process cannot give. Pass the very "
            "process that one of the builders returned, with no wrapper, and not gossip's."
        )
    if sampler.polls and observer and observer.depends_on_cohort:
        raise ValueError(
            f"{name} polls clients on the units that they would train, and under this "
            "selection those depend on who else is chosen. Use another, such as 'random'."
        )


def _require_same_clients(
    given: list[int], calls: Sequence[tuple[tff.Computation, Any]], metrics: Any
) -> None:
    """Refuses a wrapper that trained other clients than it was given.

    `calls` show the cohorts that it passed to our rounds. Of any other round, the metrics may name
    one client.
    """
    cohorts = [argument[1] for computation, argument in calls if _is_a_round(computation)]
    trained = [sorted(int(client[0]) for client in cohort) for cohort in cohorts]
    if isinstance(metrics, Mapping) and not trained:
        largest = int(metrics.get("largest_update_client", -1))
        trained = [[largest]] if largest not in (-1, *given) else []
    if trained not in ([], [given]):
        raise ValueError(
            f"The process was given the clients {given}, and trained "
            f"{' and then '.join(map(str, trained))}. The clock and the sampler would describe the "
            "wrong ones. Pass on the cohort as it is, once, and choose clients with "
            "training.run(sampler=), as docs/samplers.md shows."
        )


def _is_a_round(computation: tff.Computation) -> bool:
    """Whether it takes a state and `{Client}@CLIENTS`, and returns the next state first."""
    given, result = computation.type_signature.parameter, computation.type_signature.result
    if not all(isinstance(each, tff.StructType) and len(each) > 1 for each in (given, result)):
        return False
    member = getattr(given[1], "member", None)
    return getattr(member, "python_container", None) is Client and result[0] == given[0]


def _built_for(
    roster: population.Roster, process: Process, info: ProcessInfo, resumed: Path | None
) -> tuple[Process, ProcessInfo]:
    """Returns the process and its info, built again if its rules count the wrong clients.

    The population's size stays as it is, since the rules' stored states are divided by it.
    """
    assert info.presence is not None
    if info.presence.agrees_with(roster):
        return process, info
    if not (is_built(process) and info.build_again):
        if resumed:
            return process, info
        raise ValueError(
            f"A rule depends on who can train, which is {len(roster.contributing)} of the "
            f"{len(roster.ids)} training clients, and its population has other ids. Pass "
            "population=data.train.ids and let every client train, or pass training.run the "
            "builder's own process, which it adjusts by itself."
        )
    with population.following(roster):
        rebuilt = upgrade.built_again(info, resumed)
    if not (rebuilt.info.presence.agrees_with(roster) or resumed):
        raise ValueError(
            "Some of the training clients are not in the builder's population. Pass "
            "population=data.train.ids."
        )
    own = {name: getattr(info, name) for name in ("name", "model_fn", "settings", "privacy")}
    return rebuilt, dataclasses.replace(rebuilt.info, **own)
