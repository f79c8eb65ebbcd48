"""Cuts a rule's own tensors along an axis of units, and notes what then need not travel."""

from typing import Any

import tensorflow as tf

from tff_fl._internal.tensors import bytes_of

Cuts = frozenset[tuple[str, int]]  # The layers and axes along which a tensor was cut.


class Savings:
    """The bytes that a client saves on full-size tensors, since it needs only its own units.

    A download saves if it is cut, and an upload if it was spread. Either may be done along one axis
    after another.
    """

    def __init__(self) -> None:
        self._origins: dict[Any, tuple[Any, Cuts]] = {}  # By cut tensor: its full one, and how.
        self._parts: dict[Any, dict[Cuts, int]] = {}  # By full tensor: the bytes of each part.
        self._uploads: dict[Any, int] = {}  # By spread tensor: its bytes that travel.

    def cut(self, full: tf.Tensor, positions: tf.Tensor, layer: str, axis: int) -> tf.Tensor:
        """Takes a tensor at these positions of an axis, which lies along the layer's units."""
        own = tf.gather(full, positions, axis=axis)
        origin, cuts = self._origins.get(full.ref(), (full.ref(), frozenset()))
        cuts |= {(layer, axis)}
        self._origins[own.ref()] = origin, cuts
        self._parts.setdefault(origin, {})[cuts] = bytes_of(own)
        return own

    def spread(self, own: tf.Tensor, positions: tf.Tensor, width: int, axis: int) -> tf.Tensor:
        """Undoes `cut`, with zeros elsewhere."""
        order = [axis, *(other for other in range(own.shape.rank) if other != axis)]
        rows = tf.math.unsorted_segment_sum(tf.transpose(own, order), positions, width)
        full = tf.transpose(rows, [order.index(each) for each in range(len(order))])
        self._uploads[full.ref()] = self._uploads.get(own.ref(), bytes_of(own))
        return full

    def waive(self, upload: tf.Tensor) -> None:
        """Notes that nothing of this tensor travels, since the server can work it out."""
        self._uploads[upload.ref()] = 0

    def up(self, values: Any) -> int:
        """How many bytes of these uploads need not travel."""
        sent = (self._uploads.get(x.ref(), bytes_of(x)) for x in tf.nest.flatten(values))
        return bytes_of(values) - sum(sent)

    def down(self, values: Any) -> int:
        """How many bytes of these downloads need not travel."""

        def saved(full: tf.Tensor) -> int:
            parts = self._parts.get(full.ref(), {})
            last = [size for cuts, size in parts.items() if not any(cuts < x for x in parts)]
            return max(bytes_of(full) - sum(last), 0) if last else 0

        return sum(map(saved, tf.nest.flatten(values)))
