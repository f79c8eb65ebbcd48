"""The settings that decide which clients train in a round and on which batches."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tff_fl._internal.checks import whole_number
from tff_fl.aggregators.robust import RobustAggregator
from tff_fl.client.messages import Client
from tff_fl.data import Population
from tff_fl.data.clients.population import examples_in_round
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.rounds.info import ProcessInfo
from tff_fl.samplers import ByTier, Poisson, Uniform
from tff_fl.samplers.base import Sampler
from tff_fl.training.privacy import aliases_for
from tff_fl.training.sampling import Sampling

_NUMBERS = (
    "clients_per_round",
    "client_batch_size",
    "client_epochs_per_round",
    "client_steps_per_round",
    "max_client_epochs",
    "seed",
)


@dataclasses.dataclass(frozen=True)
class Cohorts:
    """How a run forms its cohorts. The fields are `run`'s arguments of the same names."""

    clients_per_round: int
    client_batch_size: int
    client_epochs_per_round: int | None
    client_steps_per_round: int | None
    seed: int
    secret_cohorts: bool = False
    max_client_epochs: int | None = None
    sampler: Sampler = dataclasses.field(default_factory=Uniform)
    alias: Callable[[int], int] | None = None  # From a client's id to the one that it trains under.

    def __post_init__(self) -> None:
        for name in _NUMBERS:
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, minimum=0 if name == "seed" else 1)
        if self.clients_per_tier and sum(self.clients_per_tier) != self.clients_per_round:
            raise ValueError(
                f"clients_per_tier adds up to {sum(self.clients_per_tier)}, and clients_per_round "
                f"is {self.clients_per_round}. Make them agree, or leave out the latter."
            )
        if self.client_epochs_per_round and self.client_steps_per_round:
            raise ValueError("Give client_epochs_per_round or client_steps_per_round, not both.")
        if self.max_client_epochs and self.client_steps_per_round:
            raise ValueError("Give max_client_epochs or client_steps_per_round, not both.")
        if self.max_client_epochs and self.max_client_epochs < self._fewest_epochs:
            raise ValueError(
                f"max_client_epochs is {self.max_client_epochs}; give at least "
                f"client_epochs_per_round, which is {self._fewest_epochs}."
            )

    @property
    def clients_per_tier(self) -> list[int] | None:
        return list(self.sampler.counts) if type(self.sampler) is ByTier else None

    @property
    def is_replayable(self) -> bool:
        """Whether the cohorts follow from the seed alone, so that no checkpoint need hold them."""
        return type(self.sampler) in (Uniform, Poisson, ByTier)

    @property
    def size(self) -> int | None:
        """The number of clients in every cohort, or None if it varies."""
        return None if self.sampler.size_varies else self.clients_per_round

    def described(self) -> dict[str, object]:
        """Returns the options for run.json. Stored runs name three samplers by older options."""
        return {name: getattr(self, name) for name in _NUMBERS} | {
            "secret_cohorts": self.secret_cohorts or None,
            "poisson_sampling": type(self.sampler) is Poisson or None,
            "clients_per_tier": self.clients_per_tier,
            "sampler": None if self.is_replayable else self.sampler,
        }

    def sampling(
        self,
        train: Population,
        tiers: np.ndarray,
        seconds: np.ndarray | None = None,
        invited: int | None = None,
    ) -> Sampling:
        """Puts the sampler to work on these clients. The arrays are in the order of their ids."""
        sizes = np.array([train.size(id) for id in train.ids.tolist()])
        most = self.client_batch_size * (self.client_steps_per_round or sizes)
        return Sampling(
            self.sampler,
            invited or self.clients_per_round,
            None if self.secret_cohorts else self.seed,
            ids=train.ids,
            tiers=tiers,
            examples=sizes,
            examples_per_round=np.minimum(sizes, most),
            seconds=seconds,
        )

    def client(self, train: Population, id: int, round_number: int) -> Client:
        """Returns that client with its batches for the round."""
        batches = train.dataset(
            id,
            self.client_batch_size,
            seed=self.seed,
            round=round_number,
            epochs=self._epochs(id),
            steps=self.client_steps_per_round,
        )
        return Client(self.trains_as(id), batches)

    def trains_as(self, id: int) -> int:
        """Returns the id that the process sees, which in a private run is an alias."""
        return self.alias(id) if self.alias else id

    def work(self, population: Population, id: int) -> tuple[int, int]:
        """Counts the examples and the batches that a client trains on in a round."""
        if not (size := population.size(id)):
            return 0, 0
        examples = self.examples(population, id)
        in_epochs = examples // size * -(-size // self.client_batch_size)
        return examples, self.client_steps_per_round or in_epochs

    def examples(self, train: Population, id: int) -> int:
        """Returns how many examples that client trains on in a round, over all its epochs."""
        work = self.client_batch_size, self._epochs(id), self.client_steps_per_round
        return examples_in_round(train.size(id), *work)

    @property
    def _fewest_epochs(self) -> int:
        return self.client_epochs_per_round or 1

    def _epochs(self, id: int) -> int:
        if self.max_client_epochs is None:
            return self._fewest_epochs
        draws = stream(self.seed, Draw.EPOCHS, self.trains_as(id))
        return int(draws.integers(self._fewest_epochs, self.max_client_epochs, endpoint=True))


def cohorts_for(
    info: ProcessInfo,
    train: Population,
    *,
    clients_per_round: int | None,
    clients_per_tier: Sequence[int] | None,
    batch_size: int,
    epochs: int | None,
    steps: int | None,
    max_epochs: int | None,
    seed: int | None,
    is_secret: bool,
    sampler: Sampler | None = None,
) -> Cohorts:
    """Returns the cohorts that `run`'s arguments ask for, if the process and data allow them."""
    needed = info.privacy.clients_per_round if info.privacy else info.cohort_size
    sampler = _sampler_for(info, train, sampler, clients_per_tier)
    if clients_per_round is None:
        clients_per_round = needed or min(10, len(train))
        clients_per_round = sum(sampler.counts) if type(sampler) is ByTier else clients_per_round
    cohorts = Cohorts(
        clients_per_round,
        batch_size,
        1 if epochs is steps is None else epochs,
        steps,
        info.seed if seed is None else seed,
        bool(is_secret or info.privacy),
        max_epochs,
        sampler,
        aliases_for(info, train),
    )
    if clients_per_round > len(train):
        raise ValueError(
            f"clients_per_round is {clients_per_round}, and the data has {len(train)} "
            f"training clients. Ask for at most {len(train)}."
        )
    if needed not in (None, clients_per_round):
        raise ValueError(
            f"clients_per_round is {clients_per_round}, and the process was built for "
            f"{needed} clients in every round. Leave it out, or build the process anew."
        )
    require_feasible_work(train, batch_size, max_epochs or epochs, steps)
    aggregator = info.settings.get("aggregator")
    if clients_per_round < (fewest := _fewest_clients(aggregator)):
        raise ValueError(
            f"clients_per_round is {clients_per_round}, and {aggregator} needs {fewest} "
            "to withstand its attackers. Ask for that many, or change its settings."
        )
    _require_suited(cohorts, info)
    return cohorts


def tiers_of(info: ProcessInfo, ids: np.ndarray) -> np.ndarray:
    """Returns these clients' tiers, or zeros if the process has none."""
    return info.tiers_of(ids) if info.tiers_of else np.zeros(len(ids), np.int32)


def _fewest_clients(aggregator: object) -> int:
    return aggregator.fewest_clients if isinstance(aggregator, RobustAggregator) else 1


def smallest_cohort(info: ProcessInfo) -> int:
    """Returns how many clients the process and its aggregator need in every round."""
    return info.cohort_size or _fewest_clients(info.settings.get("aggregator"))


def require_feasible_work(
    train: Population, batch_size: int, epochs: int | None, steps: int | None
) -> None:
    """Raises now what the round with the largest client would. Its dataset is not built."""
    largest = max(train.ids.tolist(), key=train.size)
    train.dataset(largest, batch_size, epochs=epochs or 1, steps=steps)


def _sampler_for(
    info: ProcessInfo, train: Population, sampler: Sampler | None, counts: Sequence[int] | None
) -> Sampler:
    if not isinstance(sampler, Sampler | None):
        raise TypeError(
            f"sampler is {sampler!r}; pass an instance of tff_fl.Sampler, such as "
            "tff_fl.samplers.Oort()."
        )
    if sampler is not None and counts is not None:
        raise ValueError(
            "clients_per_tier and sampler both decide who takes part. Leave out one of them."
        )
    if type(sampler) is ByTier:
        counts = sampler.counts
    if counts is not None:
        return _by_tier(info, train, counts)
    if sampler is not None:
        return sampler
    return Poisson() if info.privacy and info.privacy.sampling == "poisson" else Uniform()


def _by_tier(info: ProcessInfo, train: Population, given: Sequence[int]) -> ByTier:
    counts = tuple(whole_number("Each of clients_per_tier", n, minimum=0) for n in given)
    if info.privacy:
        raise ValueError(
            "Epsilon would not hold with clients_per_tier, which samples some clients more "
            "often than others. Leave it out."
        )
    if info.tiers_of is None or len(counts) != len(info.tier_names):
        raise ValueError(
            f"clients_per_tier has {len(counts)} numbers. It needs a process with as many "
            "tiers, such as build_submodel_fed_avg's with a list as keep."
        )
    sizes = np.bincount(info.tiers_of(train.ids), minlength=len(counts))
    for name, members, count in zip(info.tier_names, sizes, counts, strict=True):
        if count > members:
            raise ValueError(
                f"clients_per_tier asks for {count} clients with keep {name}, and there are "
                f"{members}. Ask for fewer."
            )
    return ByTier(counts)


def _require_suited(cohorts: Cohorts, info: ProcessInfo) -> None:
    """Refuses a sampler that the run's privacy or the process cannot go with."""
    sampler, name = cohorts.sampler, type(cohorts.sampler).__name__
    is_blind = sampler.accounted_as and not (sampler.reads_losses or sampler.polls)
    if info.privacy and not (is_blind and sampler.accounted_as == info.privacy.sampling):
        raise ValueError(
            f"Epsilon would not hold with the sampler {name}: the accountant assumes "
            f"{info.privacy.sampling!r} sampling, in which chance alone picks from all clients "
            "alike. Leave out the sampler or the noise."
        )
    if cohorts.secret_cohorts and not (is_blind or cohorts.is_replayable):
        raise ValueError(
            f"The checkpoints of a run with the sampler {name} tell who took part. Leave out the "
            "sampler or secret_cohorts."
        )
    if sampler.size_varies and not info.privacy and smallest_cohort(info) > 1:
        raise ValueError(
            f"This process or its aggregator needs {smallest_cohort(info)} clients in every round, "
            f"and {name} may choose fewer. Use a sampler whose cohorts have one size."
        )
    if info.buffer_size and not (
        type(sampler) is Uniform or type(sampler) is ByTier or info.privacy
    ):
        raise ValueError(
            f"{name} chooses a cohort for each round, and a buffer has none: it draws a client "
            "whenever another answers. Leave out the sampler or buffer_size."
        )
