"""Krum (Blanchard et al. 2017)."""

import dataclasses
import numbers

import tensorflow as tf

from tff_fl import RobustAggregator


@dataclasses.dataclass(frozen=True)
class Krum(RobustAggregator):
    """Of n updates, the one with the least summed squared distance to its n - f - 2 nearest.

    A tie goes to the lower id.

    Attributes:
      attackers: f, the most that a round may have. It needs 2 f + 3 usable clients.
    """

    attackers: int = 1
    needs_same_slices = True

    def __post_init__(self) -> None:
        if not isinstance(self.attackers, numbers.Integral) or self.attackers < 0:
            raise ValueError(f"attackers is {self.attackers!r}; give a whole number from 0.")

    @property
    def fewest_clients(self) -> int:
        return 2 * int(self.attackers) + 3

    def combine(self, updates: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
        clients = tf.shape(updates)[0]
        message = (
            f"Krum with attackers={self.attackers} needs {self.fewest_clients} usable clients. "
            "Use a larger cohort, with room for dropped clients, or fewer attackers. This round has"
        )
        enough = tf.Assert(clients >= self.fewest_clients, [message, clients])
        with tf.control_dependencies([enough]):
            # In float32, the distance of two close updates would be lost in their norms' rounding.
            rows = tf.cast(tf.where(held, updates, 0), tf.float64)
        products = tf.matmul(rows, rows, transpose_b=True)
        one_way = tf.linalg.diag_part(products) - products
        distances = one_way + tf.transpose(one_way)  # Exactly symmetric, so that ties are ties.
        nearest = tf.sort(distances)[:, : clients - self.attackers - 1]  # Itself included.
        return updates[tf.argmin(tf.reduce_sum(nearest, 1))]
