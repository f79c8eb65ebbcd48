"""The asynchronous process: a round's last three steps, on slices from earlier rounds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.client.messages import Client, Slice
from tff_fl.client.spec import ModelWeights
from tff_fl.rounds.bare_datasets import with_ids
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.process import weight_accessors
from tff_fl.rounds.round import Round
from tff_fl.rounds.tracing import at_clients, plain_computation, specs_of
from tff_fl.runtime.by_default import by_default_local


class BufferedState(NamedTuple):
    global_model_weights: ModelWeights
    server: Any  # The rest of the round's own state.
    rounds: np.ndarray  # Those whose weights are kept.
    # Each trainable weight, stacked over those rounds, since a checkpoint is a fixed nest.
    versions: list[np.ndarray]

    @property
    def next_round(self) -> Any:
        return self.server.next_round


class BufferedProcess:
    """FedBuff's process, with the methods of a `LearningProcess` in Python around a TFF round.

    It keeps earlier versions of the model for as long as some client is training on them.

    A client trains when its update arrives, so nothing is held for it before. It starts from the
    present BatchNorm statistics, which training does not read: a change of older ones, added to the
    present ones, could make a variance negative.
    """

    def __init__(self, the_round: Round, info: ProcessInfo) -> None:
        slices = _StaleSlices(the_round)

        def next_round(state: tff.Value, clients: tff.Value, given: Any, factors: Any) -> Any:
            inputs = the_round.inputs(state, slices.completed(given, state), clients)
            return the_round.from_inputs(state, inputs, factors)[:2]

        further = at_clients(slices.select.type_signature.result.member), at_clients(np.float32)
        self._next_round = by_default_local(the_round.computation(next_round, further=further))
        self._initialize, self._select = map(
            by_default_local, (the_round.initialize, slices.select)
        )
        self._get_weights, self._set_weights = weight_accessors(self._initialize, the_round.setup)
        self.info, self._by_data = info, the_round.setup.slicer.selects_by_data
        self._reader_of_ids = the_round.reader_of_ids

    def initialize(self) -> BufferedState:
        return _with_versions(self._initialize(), {})

    def get_model_weights(self, state: BufferedState) -> ModelWeights:
        return self._get_weights(_of_the_round(state))

    def set_model_weights(self, state: BufferedState, weights: ModelWeights) -> BufferedState:
        changed = self._set_weights(_of_the_round(state), weights)
        server = changed._replace(global_model_weights=state.server.global_model_weights)
        return state._replace(global_model_weights=changed.global_model_weights, server=server)

    def next(
        self,
        state: BufferedState,
        clients: Sequence[Client],
        *,
        downloaded: Sequence[int] | None = None,
        awaited: Iterable[int] = (),
    ) -> tff.learning.templates.LearningProcessOutput:
        """One step of the server, with the updates of these clients.

        Args:
          state: The last one.
          clients: Those whose updates fill the buffer.
          downloaded: For each, the round whose weights it got. By default this one.
          awaited: The rounds, up to this one, that a later call will name in `downloaded`.
        """
        clients = with_ids(clients, self._reader_of_ids)
        now, weights = int(state.next_round), state.global_model_weights
        began = [now] * len(clients) if downloaded is None else list(map(int, downloaded))
        if len(began) != len(clients):
            raise ValueError(f"downloaded has {len(began)} rounds for {len(clients)} clients.")
        versions = {
            number: [stack[at] for stack in state.versions]
            for at, number in enumerate(state.rounds.tolist())
        } | {now: list(weights.trainable)}
        kept = sorted(set(map(int, awaited)))
        if lost := sorted({*began, *kept} - versions.keys()):
            raise ValueError(
                f"Round {now} has no weights of round {lost[0]}. Name a round in awaited from that "
                "round on, until its last client has arrived."
            )
        slices: dict[int, Any] = {}
        for number in set(began):
            places = [at for at, its in enumerate(began) if its == number]
            ids = [clients[at] if self._by_data else np.int32(clients[at][0]) for at in places]
            cut = self._select(weights._replace(trainable=versions[number]), np.int32(number), ids)
            is_shared = self._select.type_signature.result.all_equal
            slices |= zip(places, [cut] * len(ids) if is_shared else cut, strict=True)
        new, metrics = self._next_round(
            _of_the_round(state),
            clients,
            [slices[at] for at in range(len(clients))],
            [np.float32((1 + now - number) ** -0.5) for number in began],
        )
        new = _with_versions(new, {number: versions[number] for number in kept})
        return tff.learning.templates.LearningProcessOutput(new, metrics)


class _StaleSlices:
    """Slices without the frozen weights that no tier cuts, which the round takes from its state.

    Slices pass through Python, which would otherwise copy a frozen base for each client.
    """

    def __init__(self, the_round: Round) -> None:
        whole, slicer = the_round.select.computation, the_round.setup.slicer
        delivered = whole.type_signature.result
        # A group that every tier names in full keeps its shape, but a selection may rotate it.
        may_reorder = any(
            all(slicer.kept(tier)[group] == width for tier in slicer.tiers)
            for group, width in slicer.widths.items()
        )
        keyed = slicer.spec.view([at in slicer.fetched_by for at in range(len(slicer.spec.order))])
        sliced = specs_of(delivered.member).weights.non_trainable
        pairs = enumerate(zip(sliced, slicer.spec.weight_specs.non_trainable, strict=True))
        is_own = not (delivered.all_equal or may_reorder)
        self._uncut = {
            at
            for at, (part, full) in pairs
            if is_own and part.shape == full.shape and not keyed.non_trainable[at]
        }
        self.select = self._emptied(whole) if self._uncut else whole

    def completed(self, slices: tff.Value, state: tff.Value) -> tff.Value:
        if not self._uncut:
            return slices
        current = tff.federated_broadcast(state.global_model_weights.non_trainable)
        types = (value.type_signature.member for value in (slices, current))
        fill = plain_computation(*types)(lambda part, whole: self._with_uncut(part, whole))
        return tff.federated_map(fill, (slices, current))

    def _emptied(self, whole: tff.Computation) -> tff.Computation:
        @plain_computation(whole.type_signature.result.member)
        def emptied(part: Slice) -> Slice:
            return self._with_uncut(part, [tf.zeros([0])] * len(part.weights.non_trainable))

        @tff.federated_computation(*whole.type_signature.parameter)
        def select(weights: tff.Value, round_number: tff.Value, ids: tff.Value) -> tff.Value:
            return tff.federated_map(emptied, whole(weights, round_number, ids))

        return select

    def _with_uncut(self, part: Slice, values: Sequence[Any]) -> Slice:
        own = enumerate(part.weights.non_trainable)
        merged = [values[at] if at in self._uncut else weight for at, weight in own]
        return part._replace(weights=part.weights._replace(non_trainable=merged))


def _of_the_round(state: BufferedState) -> Any:
    return state.server._replace(global_model_weights=state.global_model_weights)


def _with_versions(server: Any, versions: dict[int, list[np.ndarray]]) -> BufferedState:
    weights = server.global_model_weights
    stacks = [
        np.array([each[at] for each in versions.values()], like.dtype).reshape(
            len(versions), *like.shape
        )
        for at, like in enumerate(map(np.asarray, weights.trainable))
    ]
    rest = server._replace(global_model_weights=())
    return BufferedState(weights, rest, np.array(list(versions), np.int32), stacks)
