"""What a client is given in a round, and the one nested message with which it answers.

ClientResult
  output: ClientOutput    What `build_client_update` returns.
    update: Upload        For the mean.
    report: Report        For the metrics.
  sums: RuleSums          For the rules and the selection at the server.
  states                  For the client's store.
"""

import numbers
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_fl._internal.tensors import bytes_of
from tff_fl.client.spec import Delta, ModelWeights, Weights


class Slice(NamedTuple):
    """What a client downloads."""

    weights: ModelWeights
    indices: Any  # Where they lie in the server's model: {group: units}, or `KeyedIndices`.
    round: Any


class Upload(NamedTuple):
    """What a client sends back. A dropped client sends zeros, with weight 0."""

    delta: Delta
    weight: tf.Tensor
    indices: Any


class PartialUpload(NamedTuple):
    """An `Upload` from a client that may have trained only some of what it holds."""

    delta: Delta
    weight: tf.Tensor
    indices: Any
    trained: Weights  # Masks that broadcast to the server's size.


class UpdateSize(NamedTuple):
    norm: tf.Tensor  # Over the trainable weights.
    client: tf.Tensor


class Report(NamedTuple):
    """A client's measurements. All but `size` add up over a cohort."""

    metrics: Any
    bytes_down: tf.Tensor
    bytes_up: tf.Tensor  # A float NaN if it cannot be counted.
    clients_dropped: tf.Tensor
    size: UpdateSize
    bytes_down_without_frozen: Any = ()  # Only of a model that has frozen weights.
    bytes_up_with_spare_keys: Any = ()  # Only if a client may have too few tokens for its keys.


class ClientOutput(NamedTuple):
    update: Upload
    report: Any  # A `Report`; with tiers, one per tier, all zero but the client's own.
    loss: Any  # The mean over its batches; NaN if the client was dropped.


class RuleSums(NamedTuple):
    """What the rules need of a client at the server. It adds up over the usable clients."""

    messages: dict[str, Any]  # At the server's size.
    tallies: dict[str, dict[str, tf.Tensor]]
    clients: tf.Tensor
    weight: tf.Tensor
    outsiders: tf.Tensor  # Those whose ids show that `Presence` has counted the wrong clients.
    holders: Any = ()  # That weight where the client holds an entry, if a `mean` hook may need it.


class ClientResult(NamedTuple):
    output: ClientOutput
    sums: RuleSums
    states: list[tf.Tensor]  # Those of all rules, flat. They stay with the client.


class Summand(NamedTuple):
    """A client's answer in place of its result, while a rule waits for `cohort_sum`."""

    values: dict[str, Any]  # Under the rule's name, at the server's size.


def size_in_bytes(tensors: Any) -> tf.Tensor:
    """`bytes_of` as an int64, with the tensors whose shapes only the running graph knows."""
    unknown = (x for x in tf.nest.flatten(tensors) if not x.shape.is_fully_defined())
    others = [tf.size(x, tf.int64) * x.dtype.size for x in unknown]
    return tf.add_n([tf.constant(bytes_of(tensors), tf.int64), *others])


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
