"""The median and the trimmed mean of each entry (Yin et al. 2018)."""

import dataclasses
import math

import tensorflow as tf

from tff_fl import RobustAggregator

_ROUNDING = 1e-9  # Or 0.29 of 100 holders would be 28.


@dataclasses.dataclass(frozen=True)
class Median(RobustAggregator):
    """Each entry's median over its holders. Of an even number, the mean of the middle two."""

    def combine(self, updates: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
        ranked, holders = _ranked(updates, held)
        middle = tf.stack([tf.maximum(holders - 1, 0) // 2, holders // 2], 1)
        return tf.reduce_sum(tf.gather(ranked, middle, batch_dims=1) / 2, 1)


@dataclasses.dataclass(frozen=True)
class TrimmedMean(RobustAggregator):
    """Each entry's mean over its holders, less floor(share * holders) values at either end."""

    share: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= self.share < 0.5:
            raise ValueError(f"share is {self.share}; give a number from 0 to below 0.5.")

    @property
    def fewest_clients(self) -> int:
        """Of fewer, it would trim nothing."""
        return math.ceil(1 / self.share - _ROUNDING) if self.share else 1

    def combine(self, updates: tf.Tensor, held: tf.Tensor) -> tf.Tensor:
        ranked, holders = _ranked(updates, held)
        cut = tf.cast(tf.cast(holders, tf.float64) * self.share + _ROUNDING, tf.int32)
        rank = tf.range(tf.shape(updates)[0])
        is_kept = (rank >= cut[:, None]) & (rank < (holders - cut)[:, None])
        total = tf.reduce_sum(tf.where(is_kept, ranked, 0), 1)
        return total / tf.cast(holders - 2 * cut, total.dtype)


def _ranked(updates: tf.Tensor, held: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A row for each entry that starts with its holders' values in order, and how many they are."""
    by_entry = tf.transpose(tf.where(held, updates, updates.dtype.min))
    ranked = tf.math.top_k(by_entry, tf.shape(updates)[0]).values
    return ranked, tf.reduce_sum(tf.cast(held, tf.int32), 0)
