"""The base class of aggregators that look at all of a round's updates at once."""

import abc
from typing import ClassVar

import tensorflow as tf


class RobustAggregator(abc.ABC):
    """A frozen dataclass that turns the cohort's stacked updates into one. Its fields are settings.

        @dataclasses.dataclass(frozen=True)
        class SignVote(tff_fl.RobustAggregator):
            step: float = 0.001

            def combine(self, updates, held):
                return self.step * tf.sign(tf.reduce_sum(tf.where(held, tf.sign(updates), 0), 0))

    Clients have no weights, since a count of examples can be forged. BatchNorm's statistics are no
    part of `updates`: they always take the median of their holders.

    Attributes:
      needs_same_slices: Set it to True, and a round whose clients hold different parts is refused.
    """

    needs_same_slices: ClassVar[bool] = False

    @property
    def fewest_clients(self) -> int:
        """`training.run` refuses a smaller `clients_per_round`."""
        return 1

    @abc.abstractmethod
    def combine(self, updates: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
        """The cohort's update, of shape [entries]. What nobody holds is ignored in it.

        Args:
          updates: [clients, entries], the changes of all trainable weights, flat and at the
            server's size. There is a row for each usable client, in order of id, and at least one.
            An entry that its client does not hold is NaN.
          held: Booleans of the same shape.
        """
