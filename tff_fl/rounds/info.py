"""What a process says of itself, so that `training.run` need know no algorithm."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf

from tff_fl.client.messages import Client
from tff_fl.client.population import Presence
from tff_fl.client.spec import ModelFn, ModelWeights, keras_model_with
from tff_fl.data import Population
from tff_fl.rounds.observed import Observer
from tff_fl.rounds.personal import PersonalModels
from tff_fl.rounds.privacy import Privacy
from tff_fl.slicing.operations import Cost
from tff_fl.slicing.plan import SubmodelPlan
from tff_fl.stores.client_states import ClientStates

Metrics = Mapping[str, Any]


@runtime_checkable
class Process(Protocol):
    """What `training.run` trains. An attribute `info`, a `ProcessInfo`, is optional."""

    def initialize(self) -> Any:
        """The first state: arrays in any nest of lists, tuples and dicts."""

    def next(self, state: Any, clients: Sequence[Client], /) -> tuple[Any, Metrics]:
        """One round: the next state, and metrics in any nest."""

    def get_model_weights(self, state: Any, /) -> ModelWeights:
        """The model in a state."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """Where a run stands when it evaluates.

    Attributes:
      state: The process's.
      weights: What `get_model_weights` gives for it.
      rounds: How many are finished.
      clients: The training clients.
    """

    state: Any
    weights: ModelWeights
    rounds: int
    clients: Population


class Variant(NamedTuple):
    """A model that a run evaluates and saves.

    Attributes:
      suffix: Of its columns and its file: "" for the server's own, or such as "_keep_0.5".
      model_fn: Builds it. Give the same function object every time, since it is traced once.
      weights: Its weights.
      as_keras: Gives the Keras model to save, with those weights.
    """

    suffix: str
    model_fn: ModelFn
    weights: ModelWeights
    as_keras: Callable[[], tf.keras.Model]


class TrainedPart(NamedTuple):
    """The variant that stands in for a server's model that has untrained units."""

    suffix: str
    last_round: float = math.inf  # After a later one, all units are trained.


@dataclasses.dataclass(frozen=True)
class ProcessInfo:
    """A process's `info`. Builders set it; make one, or `dataclasses.replace` one, for your own.

    Attributes:
      name: The method's, for `run.json`.
      model_fn: The server's model.
      settings: All else that decides the result. A run resumes only with the same. One whose
        name ends in `model_fn` is compared as `model_fn` is, by what its model computes.
      seed: That of the run's sampling and shuffling.
      cohort_size: The number of clients that every round needs, if it is fixed.
      privacy: If set, a run draws secret cohorts and reports epsilon.
      variants: The models to evaluate and save, the server's first. By default that one alone.
      tier_names: A name for each entry of a round's `metrics["tiers"]`.
      summary: What to tell the user before round 1, or a function that gives it.

    The other fields are the builders' own, so keep them in a copy and do not make them yourself.
    `client_states` ties the process to its store, `personal` gives the clients' personal models,
    and `choices` gives what a user's `selection` and `tier_of` decide, for a run to compare.
    `tiers_of` gives the tiers of an array of ids, and `stale_statistics` says that BatchNorm's do
    not fit the weights that are evaluated. From the spec of a batch's inputs, `operations` gives
    those of training on one example, with its memory, by tier. Where the clock cannot go by those,
    `client_costs` gives them by tier, round and id. `buffer_size` marks an asynchronous
    process, whose `next` takes so many clients, and also `downloaded` and `awaited`.
    `plans` are what `keep` came to, and `build_again` repeats the builder's call. From the tiers
    that train, `trained_part` gives the variant to report if the server's model is untrained.
    `presence` says how often each tier holds each entry, and `require_trainable` refuses cohorts
    in which a robust aggregator could never change some units. `observer` gives a sampler
    the clients' losses.
    """

    name: str
    model_fn: ModelFn
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    seed: int = 0
    cohort_size: int | None = None
    privacy: Privacy | None = None
    client_states: ClientStates | None = dataclasses.field(default=None, repr=False)
    variants: Callable[[Trained], Sequence[Variant]] | None = dataclasses.field(
        default=None, repr=False
    )
    personal: PersonalModels | None = dataclasses.field(default=None, repr=False)
    tier_names: Sequence[str] = ()
    choices: Callable[[Sequence[Any], int], Mapping[str, Any]] | None = dataclasses.field(
        default=None, repr=False
    )
    summary: str | Callable[[], str] = dataclasses.field(default="", repr=False)
    tiers_of: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(
        default=None, repr=False
    )
    operations: Callable[[Any], Sequence[Cost]] | None = dataclasses.field(default=None, repr=False)
    client_costs: Callable[[Any], Callable[[int, int, int], Cost]] | None = dataclasses.field(
        default=None, repr=False
    )
    presence: Presence | None = dataclasses.field(default=None, repr=False)
    observer: Observer | None = dataclasses.field(default=None, repr=False)
    stale_statistics: bool = dataclasses.field(default=False, repr=False)
    buffer_size: int | None = dataclasses.field(default=None, repr=False)
    plans: Sequence[SubmodelPlan] = dataclasses.field(default=(), repr=False)
    build_again: Callable[[], Any] | None = dataclasses.field(default=None, repr=False)
    trained_part: Callable[[Collection[int]], TrainedPart | None] | None = dataclasses.field(
        default=None, repr=False
    )
    require_trainable: Callable[[Any, Callable[[int], Sequence[Client]], int], None] | None = (
        dataclasses.field(default=None, repr=False)
    )


def whole_model(model_fn: ModelFn, weights: ModelWeights) -> Variant:
    return Variant("", model_fn, weights, lambda: keras_model_with(model_fn, weights))


def info_of(process: Process) -> ProcessInfo | None:
    """The process's own info, or that of the process whose methods it is made of."""

    def carried(part: Any) -> ProcessInfo | None:
        # A wrapper may borrow the methods alone, and must still be seeded, counted and checked.
        info = getattr(getattr(part, "__self__", part), "info", None)
        return info if isinstance(info, ProcessInfo) else None

    if info := carried(process) or carried(process.next):
        return info
    if info := carried(process.get_model_weights):
        # Its round is another, for which the accountant cannot vouch.
        name = f"own round around {info.name}"
        return dataclasses.replace(info, name=name, privacy=None, require_trainable=None)
    return None
