"""Lets a round take datasets without ids, as TFF's own do, unless its result depends on the ids."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.client.messages import Client
from tff_fl.rounds.tracing import at_clients, plain_computation
from tff_fl.runtime.by_default import by_default_local

_ADD_IDS = "clients = [tff_fl.Client(id, dataset) for id, dataset in zip(ids, datasets)]"
_COMPOSE = "process = tff_fl.compose_client_data(client_data, process)"


def with_ids(cohort: Any, reader_of_ids: str | None) -> Any:
    """Makes `Client`s of bare datasets, and returns any other cohort as it is.

    `reader_of_ids` names what depends on the ids, if anything does. Bare datasets are then refused,
    since a place in the cohort would give one client's draws, units or state to another.
    """
    if isinstance(cohort, tff.Value):
        if not isinstance(getattr(cohort.type_signature, "member", None), tff.SequenceType):
            return cohort
        _refuse(reader_of_ids, f"Compose it with its ClientData by this line:\n    {_COMPOSE}")
        # Here no client has a place, so the metrics name none.
        return tff.federated_zip(Client(tff.federated_value(np.int32(-1), tff.CLIENTS), cohort))
    if isinstance(cohort, Sequence) and cohort and isinstance(cohort[0], tf.data.Dataset):
        _refuse(reader_of_ids, f"Give each its lasting place in the population:\n    {_ADD_IDS}")
        return [Client(place, dataset) for place, dataset in enumerate(cohort)]
    return cohort


def _refuse(reader_of_ids: str | None, fix: str) -> None:
    if reader_of_ids:
        raise TypeError(
            f"These clients are bare datasets, and {reader_of_ids} needs their ids. {fix}"
        )


class _ClientOrDataset(tff.types.StructWithPythonType):
    """The type of a `Client`, which also admits its dataset alone.

    TFF's `compose_dataset_computation_*` asks just that of a round, and then calls it.
    """

    def is_assignable_from(self, source_type: tff.Type) -> bool:
        return super().is_assignable_from(source_type) or self.data.is_assignable_from(source_type)

    def __hash__(self) -> int:
        # TFF keeps one object for equal types, and would swap this one with the plain one.
        return ~super().__hash__()


def taking_datasets(next_round: tff.Computation, reader_of_ids: str | None) -> tff.Computation:
    """The round `(<state, {Client}@CLIENTS> -> ...)`, whose calls go through `with_ids`."""
    signature = next_round.type_signature
    state, (name, cohort) = tff.structure.to_elements(signature.parameter)
    if getattr(cohort.member, "python_container", None) is not Client:
        return next_round
    either = _ClientOrDataset(tff.structure.to_elements(cohort.member), Client)
    parameter = tff.StructType([state, (name, at_clients(either))])
    lenient = tff.framework.ConcreteComputation(
        computation_proto=tff.framework.serialize_computation(next_round),
        context_stack=tff.framework.get_context_stack(),
        annotated_type=tff.FunctionType(parameter, signature.result),
    )
    return by_default_local(lenient, functools.partial(_argument_with_ids, reader_of_ids))


def _argument_with_ids(reader_of_ids: str | None, argument: Any) -> Any:
    if not isinstance(argument, tff.structure.Struct | Sequence | tff.Value) or len(argument) != 2:
        return argument
    cohort = with_ids(given := argument[1], reader_of_ids)
    return argument if cohort is given else (argument[0], cohort)


def compose_client_data(
    client_data: "tff.simulation.datasets.ClientData",
    process: tff.learning.templates.LearningProcess,
) -> tff.learning.templates.LearningProcess:
    """Builds a process whose `next` takes the clients' names, and makes their datasets itself.

        process = compose_client_data(batched, process)
        state, metrics = process.next(state, batched.client_ids[:10])

    It is TFF's `compose_dataset_computation_with_learning_process` for a round that needs ids. A
    client's id is its place in `client_data.client_ids`.

    Args:
      client_data: Its datasets are the batches of one round.
      process: One whose `next` is a TFF computation that takes `Client`s.
    """
    if not isinstance(process, tff.learning.templates.LearningProcess):
        raise TypeError(
            f"A {type(process).__name__} runs Python around its TFF round, so it cannot be "
            f"composed. Call its next with the result of this line:\n    {_ADD_IDS}"
        )
    names = list(client_data.client_ids)

    @plain_computation(np.str_)
    def place_of(name: tf.Tensor) -> tf.Tensor:
        matches = tf.equal(tf.constant(names), name)
        is_known = tf.Assert(tf.reduce_any(matches), ["The ClientData has no client", name])
        with tf.control_dependencies([is_known]):
            return tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)

    @tff.federated_computation(process.next.type_signature.parameter[0], at_clients(np.str_))
    def next_round(state: tff.Value, cohort: tff.Value) -> Any:
        ids = tff.federated_map(place_of, cohort)
        datasets = tff.federated_map(client_data.dataset_computation, cohort)
        return process.next(state, tff.federated_zip(Client(ids, datasets)))

    accessors = process.get_model_weights, process.set_model_weights
    return tff.learning.templates.LearningProcess(
        process.initialize, by_default_local(next_round), *accessors
    )
