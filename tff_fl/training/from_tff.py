"""Lets a run take TFF's own learning processes, and its ClientData."""

import dataclasses
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import private_api, raw_draws
from tff_fl._internal.checks import whole_number
from tff_fl.client.messages import Client
from tff_fl.client.spec import ModelSpec, ModelWeights
from tff_fl.data import FederatedData, open_client_data
from tff_fl.data.client_data import BATCH_SIZES
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.rounds.tracing import type_of
from tff_fl.training.columns import scalars
from tff_fl.training.progress import say
from tff_fl.training.record.traced_code import TracedCode
from tff_fl.training.record.values import plain_digest

ClientData: TypeAlias = tff.simulation.datasets.ClientData
RunData: TypeAlias = FederatedData | ClientData | tuple[ClientData, ClientData | tf.data.Dataset]
_TEST_DATA = ClientData, tf.data.Dataset


def data_for(given: RunData, batch_size: int) -> FederatedData:
    """Opens a `ClientData`, or a pair of them. Refuses one whose batches the run would change."""
    train, *test = given if isinstance(given, tuple | list) and len(given) == 2 else [given]
    if isinstance(given, FederatedData):
        data = given
    elif hasattr(train, "client_ids") and all(isinstance(each, _TEST_DATA) for each in test):
        data = open_client_data(train, *test)
        for note in data.notes:
            say(note)
    else:
        raise TypeError(
            f"data is a {type(given).__name__}; pass the result of a reader of tff_fl.data, a "
            "ClientData, or a pair of a ClientData and its test data."
        )
    least, most = data.settings.get(BATCH_SIZES, (None, None))
    if least and not least <= whole_number("client_batch_size", batch_size, minimum=1) <= most:
        raise ValueError(
            f"The ClientData has batches of up to {least} examples, and the run would make batches "
            f"of {batch_size} of them. Pass client_batch_size={least}, or remove batch from its "
            "preprocessing."
        )
    return data


def takes_datasets(process: Process) -> bool:
    """Whether its round is a TFF computation on bare datasets, as those of TFF's builders are."""
    if not isinstance(process.next, tff.Computation):
        return False
    member = process.next.type_signature.parameter[1].member
    if isinstance(member, tff.TensorType):
        raise TypeError(
            "This process makes its clients' datasets from their names, so the run could neither "
            "batch them nor hold test examples out. Pass the process that it was composed of, and "
            "the ClientData as data."
        )
    return isinstance(member, tff.SequenceType)


class DatasetProcess:
    """A process that takes bare datasets, with the `next` and the `info` that a run needs.

    Nothing says what it was built of. So its settings are the numbers in its first state, such as
    learning rates, and digests of its round.
    """

    def __init__(self, process: Any, info: ProcessInfo) -> None:
        if info.privacy:
            raise ValueError(
                "Nothing shows that this round clips and adds noise as its info's privacy says, so "
                "epsilon might not hold. Use tff_fl.build_fed_avg(..., privacy=...)."
            )
        self._process, self._code = process, TracedCode(process.next)
        self.initialize, self.get_model_weights = process.initialize, process.get_model_weights
        self.set_model_weights = getattr(process, "set_model_weights", None)
        first = self.initialize()
        self._shapes = _shapes(self.get_model_weights(first))
        settings: dict[str, Any] = {
            name.removeprefix("state_"): value
            for name, value in scalars({"state": first}).items()
            if isinstance(value, float) and math.isfinite(value) and "trainable_" not in name
        }
        settings["round's type"] = plain_digest(str(process.next.type_signature))
        # An object's fields are compared only where two runs both have them.
        code = {f"code in TensorFlow {tf.__version__}": self._code.digest}
        settings |= {"round": types.SimpleNamespace(**code), **info.settings}
        self.info = dataclasses.replace(info, name=info.name or "TFF process", settings=settings)

    def next(self, state: Any, clients: Sequence[Client]) -> tuple[Any, Any]:
        """One round. The training metrics move to `train`, where the builders have them."""
        state, metrics = self._process.next(state, [client.data for client in clients])
        work = metrics.get("client_work") if isinstance(metrics, Mapping) else None
        if isinstance(work, dict) and "train" in work and "train" not in metrics:
            metrics = {"train": work.pop("train"), **metrics}
        return state, metrics

    def require_model(self, spec: ModelSpec) -> None:
        """Refuses a `model_fn` that cannot be the one that the process trains."""
        wanted = self._process.next.type_signature.parameter[1].member.element
        for what, own, given, fits in (
            ("weights", self._shapes, shapes := _shapes(spec.variables), shapes == self._shapes),
            ("batches", wanted, kind := type_of(spec.input_spec), wanted.is_assignable_from(kind)),
        ):
            if not fits:
                raise ValueError(
                    f"The process has the {what} {own}, and model_fn's model has {given}. Pass the "
                    "model_fn that the process was built with."
                )

    def remarks(self, spec: ModelSpec) -> Iterator[str]:
        """What differs from a run of one of the builders' processes."""
        state_type = self._process.initialize.type_signature.result
        if tff.types.contains(state_type, private_api.is_private_query_state):
            yield (
                "The process adds noise, but this run is not private: it has no epsilon, and it "
                "writes figures without noise. Use tff_fl.build_fed_avg(..., privacy=...)."
            )
        elif any(map(raw_draws.follows_no_seed, self._code.ops)):
            yield (
                "The process draws random numbers, as for dropout, that do not follow the run's "
                "seed. So no two runs agree exactly, resumed or not. Those of tff_fl's builders do."
            )
        if spec.statistic_positions:
            yield (
                "TFF's builders never update non-trainable weights, so BatchNorm is evaluated with "
                "its first statistics. Use GroupNormalization, or tff_fl.build_fed_avg."
            )


def _shapes(weights: ModelWeights) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in tf.nest.flatten(weights)]
