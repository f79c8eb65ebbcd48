"""Counts the privacy that a run spends, and refuses or withholds what would void its epsilon."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_fl._internal import durable
from tff_fl._internal.csv_files import Row
from tff_fl.data import ClientTiers, FederatedData, Population
from tff_fl.data.clients.streams import name_key
from tff_fl.data.devices import FIRST_ALIAS, follows_names
from tff_fl.rounds import accountant
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.rounds.privacy import Privacy
from tff_fl.rounds.process import is_built
from tff_fl.training.output import folder
from tff_fl.training.output.checkpoints import rounds_in
from tff_fl.training.record import describe, lineage, upgrade
from tff_fl.training.record.lineage import ClientUnit
from tff_fl.training.record.trained_examples import CannotTellError

# Of the section `privacy` of run.json.
_RUNS, _COUNTED = "earlier private runs", "they may share its clients"
_UNVOUCHED, _GAP = "they began from weights of no run", "why some are unknown"
_COVERED = ("round", "epsilon", "aggregator_dp_query_metrics_clip")  # The clip norm gets noise.


class NoisyRounds(NamedTuple):
    """All of one private run that its cost depends on."""

    sampling: str
    noise_multiplier: float
    cohort: int
    population: int
    rounds: int
    clients: Mapping[str, Any] | None = None  # The fields of a `ClientUnit`.

    def costs(self) -> np.ndarray:
        return self.rounds * accountant.round_costs(*self[:4])


@dataclasses.dataclass(frozen=True)
class Inheritance:
    """What a run takes over with the model that it continues.

    Attributes:
      runs: The private runs that trained that model.
      is_counted: Whether they may have trained on this run's clients.
      is_unvouched: Whether the first of all runs began from weights that nobody called public.
      gap: Why the runs before some run cannot be found, if so.
      exposed_by: The folder of that model, if it may have seen these clients without noise.
      other_clients: If one of `runs` had another kind of client, the way to get that.
      has_begun: Whether this run has trained already.
    """

    runs: Sequence[NoisyRounds] = ()
    is_counted: bool = False
    is_unvouched: bool = False
    gap: str | None = None
    exposed_by: Path | None = None
    other_clients: str | None = None
    has_begun: bool = False

    @classmethod
    def of(
        cls,
        resumed: str | os.PathLike[str] | None,
        continues: str | os.PathLike[str] | None,
        data: FederatedData,
    ) -> "Inheritance":
        """What a run inherits from the one that it `continues`, or if `resumed`, began with."""
        record = resumed and folder.readable_record(Path(resumed).expanduser())
        found = cls._stored_in(record or {})
        if found is None:
            if (earlier := lineage.earlier_run(continues)) is None:
                return cls()
            found = dataclasses.replace(
                cls._left_by(earlier),
                is_counted=earlier.may_share_data(data),
                exposed_by=earlier.folder if earlier.trained_without_noise_on(data) else None,
            )
        other_clients = _way_back(found.runs, data) if found.is_counted else None
        return dataclasses.replace(found, other_clients=other_clients, has_begun=bool(record))

    @classmethod
    def _stored_in(cls, record: folder.Record) -> "Inheritance | None":
        """What a record says that its run inherited. None if it says nothing, or has a gap."""
        if (stored := record.get("privacy")) is None or _GAP in stored:
            return None
        runs = [NoisyRounds(**run) for run in stored.get(_RUNS, ())]
        return cls(runs, stored.get(_COUNTED, False), stored.get(_UNVOUCHED, False))

    @classmethod
    def _left_by(cls, run: lineage.EarlierRun) -> "Inheritance":
        """What is known of that run and those before it, whatever data comes next."""
        own = _own_rounds(run)
        try:
            if (found := cls._stored_in(run.record)) is None:
                found = cls._left_by(before) if (before := run.continued()) else cls()
            is_unvouched = found.is_unvouched or run.began_from_weights_of_no_run
        except CannotTellError as reason:
            return cls(own, gap=str(reason))
        has_vouched = bool(own) and not upgrade.is_earlier(run.record)  # Or it had been refused.
        return cls(
            [*found.runs, *own], is_unvouched=is_unvouched and not has_vouched, gap=found.gap
        )

    def described(self) -> dict[str, Any]:
        """The section `privacy` of run.json. A run without noise passes it on too."""
        section = {_RUNS: [run._asdict() for run in self.runs], _COUNTED: self.is_counted}
        doubts = {_UNVOUCHED: self.is_unvouched, _GAP: self.gap}
        return (section if self.runs else {}) | {k: v for k, v in doubts.items() if v}

    def costs(self) -> np.ndarray:
        counted = self.runs if self.is_counted else ()
        return sum((run.costs() for run in counted), np.zeros(len(accountant.ORDERS)))

    def require_private(self, sampling: str) -> None:
        if self.gap:
            raise ValueError(
                f"Epsilon cannot be counted, since an earlier run is unknown: {self.gap}. Put that "
                "run back, or start from new weights."
            )
        if self.exposed_by:
            raise ValueError(
                f"Epsilon would not hold: the model of {self.exposed_by} may have trained on these "
                "clients without noise. Start from a private run, from one on public data, or "
                "from new weights."
            )
        for other in {run.sampling for run in self.runs if self.is_counted} - {sampling}:
            raise ValueError(
                f"The run that this one continues had sampling={other}, whose epsilon bounds "
                f"another change of the data and does not add to its own. Pass --sampling={other}."
            )
        if self.other_clients:
            fault = (
                "A private run that this one continues grouped the examples into other clients, so "
                "its epsilon protects another unit and does not add to this run's."
            )
            if not self.has_begun:
                raise ValueError(f"{fault} {self.other_clients}")
            warnings.warn(f"{fault} The column epsilon may be too low.", stacklevel=1)


def refusal_of_unknown_weights(subject: str) -> ValueError:
    """The error for a new private run from weights of no run's folder, which `subject` names."""
    return ValueError(
        f"Epsilon would not hold if {subject} were trained on these clients. Start from the folder "
        "of the run that trained them (in Python, continues=), or if they have seen only public "
        "data, pass --weights_are_public (in Python, weights_are_public=True)."
    )


class Ledger:
    """A private run's account of epsilon, which also decides which figures the run may show.

    It counts every round whose results were shown, also one that a crash has undone.
    """

    def __init__(
        self,
        path: Path,
        process: Process,
        info: ProcessInfo,
        population: int,
        inheritance: Inheritance,
        *,
        shows_all: bool,
        unnoised_options: Mapping[str, object],
    ) -> None:
        """`unnoised_options` are those whose only results are withheld, unless it `shows_all`."""
        assert info.privacy is not None
        self._path, self._privacy, self._population = path, info.privacy, population
        self._inheritance, self._inherited = inheritance, inheritance.costs()
        self._shows_all, self._unnoised_options = shows_all, unnoised_options
        self._has_same_bytes = (
            is_built(process)
            and info.privacy.sampling == "fixed"
            and not (info.tiers_of or info.settings.get("rules"))
        )
        self._shown = 0

    def withheld(self, row: Row) -> Row:
        """The figures of a round that get no noise and could tell who took part."""
        return {
            name: value
            for name, value in row.items()
            if not (self._shows_all or name in _COVERED)
            if not (self._has_same_bytes and name.startswith("bytes_"))
        }

    def resume(self, done: int) -> None:
        self._shown = max(done, _shown_rounds(self._path))

    def epsilon(self, further: int = 0) -> float:
        """The epsilon that is spent so far, or after so many `further` rounds."""
        own = (self._shown + further) * self._privacy.costs(self._population)
        return self._privacy.epsilon_of(self._inherited + own)

    def count_round(self) -> None:
        """Counts a round on disk. Call it before anything of that round leaves the run."""
        self._shown += 1
        durable.write_text(self._path / folder.CHECKPOINTS / folder.NOISY_ROUNDS, str(self._shown))

    def require_public_start(self, has_weights_of_no_run: bool) -> None:
        """Refuses a new run whose weights have an unknown past, which may include its clients."""
        if has_weights_of_no_run:
            raise refusal_of_unknown_weights("the initial_weights")
        if self._inheritance.is_unvouched:
            raise refusal_of_unknown_weights("the weights that the first run began from")

    def require_private(self, done: int, total: int) -> None:
        """Refuses to train from `done` to `total` rounds if epsilon would be wrong or too high."""
        self._inheritance.require_private(self._privacy.sampling)
        self._require_affordable(done, total)
        for name, value in self._unnoised_options.items():
            if value and not self._shows_all:
                raise ValueError(
                    f"{name} gives figures without noise, which tell who took part, and epsilon "
                    "needs secret cohorts. Leave it out, or pass --figures_without_noise (in "
                    "Python, figures_without_noise=True) and keep those figures secret."
                )

    def _require_affordable(self, done: int, total: int) -> None:
        spent, target = self.epsilon(total - done), self._privacy.target_epsilon
        if target is None or spent <= target or total == done:
            return
        extras = [f"the {self._shown - done} lost in a crash"] * (self._shown > done)
        extras += ["those of the run that it continues"] * bool(self._inherited.any())
        most = sum(self.epsilon(further) <= target for further in range(1, total - done)) + done
        raise ValueError(
            f"{total} rounds on {self._population} clients{''.join(f', and {x},' for x in extras)} "
            f"would spend an epsilon of {spent:.4g}, and target_epsilon is {target:g}. "
            + (f"Ask for at most {most} rounds, or start" if most else "Start")
            + " a new run with the target set for this many."
        )


def require_accountable(privacy: Privacy, data: FederatedData) -> None:
    """Refuses a delta that is too large, and data in which one client can change another's."""
    privacy.costs(len(data.train))
    if data.ties:
        raise ValueError(f"Epsilon would not hold: {data.ties}")


def _own_rounds(run: lineage.EarlierRun) -> list[NoisyRounds]:
    """The noisy rounds of that run alone, of which a run without noise has none."""
    record = run.record
    if not (noise := upgrade.noise_of(record)):
        return []
    loop, population = record["loop"], record["data set"][describe.CLIENTS]
    sampling = "poisson" if loop.get("poisson_sampling") else "fixed"
    rounds, clients = _shown_rounds(run.folder), run.client_unit._asdict()
    return [NoisyRounds(sampling, noise, loop["clients_per_round"], population, rounds, clients)]


def _way_back(runs: Sequence[NoisyRounds], data: FederatedData) -> str | None:
    """What would give `data` the clients of those runs, if it has others."""
    if not (units := [ClientUnit(**run.clients) for run in runs if run.clients]):
        return None
    now = ClientUnit.of(data)
    return next(filter(None, (unit.way_back_from(now) for unit in units)), None)


def _shown_rounds(path: Path) -> int:
    """How many rounds the run has shown. An earlier release kept no count, only the rows."""
    count = path / folder.CHECKPOINTS / folder.NOISY_ROUNDS
    counted = int(count.read_text()) if count.exists() else 0
    return max(folder.count_rows(path), counted, *rounds_in(path))


def aliases_for(info: ProcessInfo, train: Population) -> Callable[[int], int] | None:
    """Maps a client's id to the one that it trains under in a private run, if it needs another.

    A client's units, dropout and rules' draws follow its id. A true id is a place among all names,
    so removing one client would change the updates of all after it. An alias follows from the name
    and the tier alone.

    The remainder of an alias by the number of tiers is the tier, which `ClientTiers` relies on.
    """
    if not (info.privacy and follows_names(train)):
        return None
    tiers, count = info.settings.get("tier_of"), len(info.tier_names) or 1
    if count > 1 and not isinstance(tiers, ClientTiers):
        raise ValueError(
            "Epsilon would not hold: these tiers follow the clients' ids, which shift when a "
            "client is removed. Deal them by name, with "
            "tier_of=tff_fl.data.ClientTiers.by_shares(data, shares) or ClientTiers.from_file."
        )
    for rule in info.settings.get("rules", ()):
        if rule.forges_updates:
            raise ValueError(
                f"Epsilon would not hold: {type(rule).__name__} draws its clients from among all, "
                "so removing one changes what others send. Leave out the rule or the noise."
            )

    def alias(id: int) -> int:
        own = FIRST_ALIAS + count + name_key(train.name(id)) % (FIRST_ALIAS - 2 * count)
        return own - own % count + (int(tiers.by_id[id]) if isinstance(tiers, ClientTiers) else 0)

    return alias
