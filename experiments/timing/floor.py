"""The clients' training in bare TensorFlow, a client per core, with no metrics and no averaging."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from . import workload


def trainer(model: tf.keras.Model, start: list[tf.Tensor]) -> Callable[[Any, Any], None]:
    """A function that sets `model` to the weights `start`, and trains it on one client's arrays."""

    @tf.function
    def train(images: tf.Tensor, labels: tf.Tensor) -> None:
        for variable, value in zip(model.weights, start, strict=True):
            variable.assign(value)
        for first in tf.range(0, workload.EXAMPLES, workload.BATCH_SIZE):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            batch = slice(first, first + workload.BATCH_SIZE)
            with tf.GradientTape() as tape:
                logits = model(images[batch], training=True)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels[batch], logits)
                loss = tf.reduce_mean(losses)
            gradients = tape.gradient(loss, model.weights)
            with tf.control_dependencies(gradients):  # Or a weight still being read is copied.
                for variable, gradient in zip(model.weights, gradients, strict=True):
                    tf.raw_ops.ResourceApplyGradientDescent(
                        var=variable.handle, alpha=workload.LEARNING_RATE, delta=gradient
                    )

    images = tf.TensorSpec([workload.EXAMPLES, *workload.IMAGE_SHAPE])
    return train.get_concrete_function(images, tf.TensorSpec([workload.EXAMPLES], tf.int32))


@contextlib.contextmanager
def rounds(make_model: Callable[[], tf.keras.Model]) -> Iterator[Callable[[], object]]:
    cores = len(os.sched_getaffinity(0))
    start = [tf.constant(weight) for weight in make_model().get_weights()]
    trainers = [trainer(make_model(), start) for _ in range(cores)]
    train = workload.random_data().train
    clients = [tuple(map(tf.constant, train.arrays(id))) for id in train.ids]

    def train_share(core: int) -> None:
        for images, labels in clients[core::cores]:
            trainers[core](images, labels)

    with concurrent.futures.ThreadPoolExecutor(cores) as threads:
        yield lambda: list(threads.map(train_share, range(cores)))
