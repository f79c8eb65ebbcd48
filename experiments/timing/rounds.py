"""Builds a contender's round. TensorFlow's settings must be made before this is imported."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tff_fl.data.clients.batches import batched_spec, cut_into_batches

from . import floor, workload
from .contender import MODELS, Contender


@contextlib.contextmanager
def rounds(contender: Contender) -> Iterator[Callable[[], object]]:
    """Gives a function that runs the next round. The first, which compiles, has ten clients."""
    make_model = _model_factory(contender)
    if contender.algorithm == "floor":
        with floor.rounds(make_model) as one_round:
            yield one_round
        return

    arrays = workload.client_arrays()
    spec = batched_spec(*arrays[0])
    # Larger cohorts share these, so that memory shows the runtime and not the data.
    datasets = [cut_into_batches(x, y, [workload.BATCH_SIZE], spec) for x, y in arrays]
    clients: list[Any] = [datasets[i % len(datasets)] for i in range(contender.clients)]
    if contender.algorithm != "tff_fed_avg":
        clients = [tff_fl.Client(i, dataset) for i, dataset in enumerate(clients)]
    process = _process(contender, make_model, spec)

    with getattr(tff_fl.runtime, contender.runtime)():
        state, cohort = process.initialize(), clients[: workload.CLIENTS]

        def next_round() -> object:
            nonlocal state, cohort
            output = process.next(state, cohort)
            state, cohort = output.state, clients
            return output

        yield next_round


def _model_factory(contender: Contender) -> Callable[[], tf.keras.Model]:
    factory = getattr(tff_fl.models, MODELS[contender.model])
    full = functools.partial(factory, workload.IMAGE_SHAPE, workload.CLASSES)
    if contender.keep is None or contender.algorithm == "submodel":
        return full
    return tff_fl.plan_submodel(full(), contender.keep).submodel


def _process(contender: Contender, make_model: Callable[[], tf.keras.Model], spec: Any) -> Any:
    def model_fn() -> Any:
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(make_model(), loss, spec)

    sgd = tff.learning.optimizers.build_sgdm(workload.LEARNING_RATE)
    if contender.algorithm == "tff_fed_avg":
        return tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
    if contender.algorithm == "submodel":
        return tff_fl.build_submodel_fed_avg(model_fn, keep=contender.keep, client_optimizer=sgd)
    return tff_fl.build_fed_avg(model_fn, client_optimizer=sgd)
