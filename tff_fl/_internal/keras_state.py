"""Sets aside what Keras keeps for the whole program, such as its seeds, while a model is built."""

import contextlib
import random
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tff_fl._internal import attributes, stacks


@contextlib.contextmanager
def initializers_seeded(seed: int) -> Iterator[None]:
    """Seeds unseeded initializers. The public way reseeds the user's global generators too."""
    holder = stacks.keras_internals("backend")._SEED_GENERATOR
    previous, holder.generator = getattr(holder, "generator", None), random.Random(seed)
    try:
        with _keras_3_seeded(random.Random(seed)):
            yield
    finally:
        holder.generator = previous


def shapes_without_cudnn() -> contextlib.AbstractContextManager[None]:
    """Spares an LSTM or a GRU the tracing of its cuDNN variant while Keras only infers shapes.

    That is half the time of building such a model, in a graph that Keras then discards. Every graph
    that can run still gets the variant, in this thread and in others.
    """
    recurrent = stacks.keras_internals("layers.rnn.gru_lstm_utils")
    register = recurrent.function_register

    def register_unless_discarded(*args: Any, **kwargs: Any) -> None:
        if not getattr(tf.compat.v1.get_default_graph(), "name", "").endswith("_scratch_graph"):
            register(*args, **kwargs)

    return attributes.replaced([(recurrent, "function_register", register_unless_discarded)])


@contextlib.contextmanager
def unset_in_keras_3(*names: str) -> Iterator[None]:
    """Has Keras 3 start these entries of its global state anew, and puts them back afterwards."""
    state = stacks.keras_3_internals("backend.common.global_state")
    previous = {name: state.get_global_attribute(name) for name in names if state}
    for name in previous:
        state.set_global_attribute(name, None)
    try:
        yield
    finally:
        for name, value in previous.items():
            state.set_global_attribute(name, value)


@contextlib.contextmanager
def _keras_3_seeded(generator: random.Random) -> Iterator[None]:
    """Seeds Keras 3, which would take every default seed from Python's global generator."""
    if (seeds := stacks.keras_3_internals("random.seed_generator")) is None:
        yield
        return

    def randint(low: int, high: int) -> int:
        # As in Keras 2, a call of `set_random_seed` within the block has the last word.
        is_set = seeds.global_state.get_global_attribute("global_random_seed") is not None
        return random.randint(low, high) if is_set else generator.randint(low, high)

    with (
        attributes.replaced([(seeds, "python_random", types.SimpleNamespace(randint=randint))]),
        unset_in_keras_3("global_seed_generator", "global_random_seed"),
    ):
        yield
