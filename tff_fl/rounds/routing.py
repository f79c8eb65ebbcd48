"""Carries each client's own value to the server and back, where TFF only sums and broadcasts."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.client.messages import MAX_ID
from tff_fl.rounds.tracing import local_computation, plain_computation, specs_of, type_of

_GROWTH = 4


def deliver(select_fn: tff.Computation, at_server: tff.Value, ids: tff.Value) -> tff.Value:
    """Gives each client `select_fn(at_server, id)`, and nothing else of `at_server`."""
    # Where ids play no part, they may all be -1.
    keys = tff.federated_map(plain_computation(np.int32)(lambda i: tf.maximum([i], 0)), ids)
    bound = tff.federated_value(np.int32(MAX_ID + 1), tff.SERVER)
    unwrap = plain_computation(tff.SequenceType(select_fn.type_signature.result))(
        lambda sequence: sequence.get_single_element()
    )
    return tff.federated_map(unwrap, tff.federated_select(keys, bound, at_server, select_fn))


def collect(values: tff.Value, expected: int = 1) -> tff.Value:
    """Stacks about `expected` clients' values at the server, in no particular order.

    Appending to one stack would copy it once per client, which is quadratic. So rows pass through
    stacks of growing capacity, and each is copied a few times per stack.
    """
    row_type = values.type_signature.member
    row_specs = specs_of(row_type)
    leaves = tf.nest.flatten(row_specs)
    levels = max(1, math.ceil(math.log(expected, _GROWTH)))
    stacks_type = type_of([[tf.TensorSpec([None, *s.shape], s.dtype) for s in leaves]] * levels)

    def empty() -> list[tf.Tensor]:
        return [tf.zeros([0, *leaf.shape], leaf.dtype) for leaf in leaves]

    def pour(stack: Any, added: list[Any], capacity: int | None) -> Any:
        """The stack with `added` on it, and nothing; or, once it is full, the reverse."""

        def grown() -> Any:
            both = _joined([stack, *added])
            if capacity is None:
                return both, empty()
            return tf.cond(_rows(both) < capacity, lambda: (both, empty()), lambda: (empty(), both))

        return tf.cond(sum(map(_rows, added)) > 0, grown, lambda: (list(stack), empty()))

    def merge(left: Any, right: Any) -> Any:
        stacks, overflow = [], empty()
        for level, (stack, added) in enumerate(zip(left, right, strict=True), 1):
            capacity = _GROWTH**level if level < levels else None
            stack, overflow = pour(stack, [added, overflow], capacity)
            stacks.append(stack)
        return stacks

    def append(stacks: Any, row: Any) -> Any:
        alone = [leaf[tf.newaxis] for leaf in tf.nest.flatten(row)]
        return merge(stacks, [alone] + [empty() for _ in range(levels - 1)])

    return tff.federated_aggregate(
        values,
        plain_computation()(lambda: [empty() for _ in range(levels)])(),
        local_computation(stacks_type, row_type)(lambda s, row: append(s, row)),
        local_computation(stacks_type, stacks_type)(lambda a, b: merge(a, b)),
        plain_computation(stacks_type)(lambda s: tf.nest.pack_sequence_as(row_specs, _joined(s))),
    )


def _rows(stack: Any) -> tf.Tensor:
    return tf.shape(stack[0])[0]


def _joined(stacks: Any) -> list[tf.Tensor]:
    return [tf.concat(list(parts), 0) for parts in zip(*stacks, strict=True)]
