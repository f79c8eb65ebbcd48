"""What a round takes from each client."""

import numbers
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.nests import Specs
from tff_fl.rounds.tracing import type_of

MAX_ID = np.iinfo(np.int32).max - 1  # `federated_select` needs an int32 bound above every id.


class _Fields(NamedTuple):
    id: Any
    data: Any


class Client(_Fields):
    """A client's place in the population (not in the cohort), and its batched `tf.data.Dataset`."""

    __slots__ = ()

    def __new__(cls, id: int | np.integer | tf.Tensor, data: tf.data.Dataset) -> "Client":
        # TFF also builds this class around types and traced tensors, which pass through.
        if isinstance(id, np.ndarray) and id.ndim == 0:
            id = id.item()
        if isinstance(id, str | bytes | numbers.Number):
            if not isinstance(id, numbers.Integral) or not 0 <= int(id) <= MAX_ID:
                raise ValueError(
                    f"A client's id is {id!r}; give its place in the population, a whole number "
                    f"from 0 to {MAX_ID}."
                )
            id = np.int32(id)
        return super().__new__(cls, id, data)


def client_type(input_spec: Specs) -> tff.Type:
    """The type of a `Client` whose batches have this spec: `<id=int32, data=batch*>`."""
    fields = [("id", np.int32), ("data", tff.SequenceType(type_of(input_spec)))]
    return tff.types.StructWithPythonType(fields, Client)
