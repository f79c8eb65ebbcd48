"""The area under the ROC curve, from histograms that add up over clients.

The area is the share of the pairs of a positive and a negative example that are in the right order.
A histogram of the scores orders all pairs but those within a bin. Each further histogram has bins
`_ZOOM` times as narrow, and orders most of the pairs that the one before left. To stay small, it
wraps around, so a block of its bins magnifies several bins of the one before. If only one of those
holds examples, the order is exact: as it is when there are few examples, or when they lie close
together. Otherwise the block's pairs stand in for the bin's. That matters only if the bins hold
many pairs, as those of several tight clusters do. A small zoom makes it rare that they meet.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl.metrics.by_class import Average, ByClass, Scored, log_odds

_LEVELS, _ZOOM = 11, 4
_REACH = 16.0  # Bins are even in asinh(log-odds), up to this: log-odds of 4 million.
_FEWEST_BINS, _MOST_BINS, _BINS_OF_ALL_CLASSES = 2**10, 2**14, 2**16
_MOST_CLASSES = 1000


class AUC(ByClass):
    """The area under the ROC curve. It is NaN unless there are positive and negative examples.

    Each class is set against all others, by its probability. docs/outputs.md bounds the error.

    Args:
      average: "micro", "macro" or "weighted", as in scikit-learn. By default, two classes give the
        figure of class 1, more classes "macro", and several labels "micro". Classes whose figure is
        undefined are left out of a mean.
      class_id: The number of the one class or label to measure.
      class_name: Its name instead, among `class_names`.
      class_names: Those of the data, in order.
      name: That of its columns.
      multi_label: Keras's word for `average="macro"`.
      from_logits: Whether the model ends in no softmax or sigmoid.
    """

    def __init__(
        self,
        *,
        average: Average | None = None,
        class_id: int | None = None,
        class_name: str | None = None,
        class_names: Sequence[str] | None = None,
        name: str | None = None,
        multi_label: bool = False,
        from_logits: bool = False,
    ) -> None:
        average = average or ("macro" if multi_label else None)
        super().__init__(name or "auc", average, class_id, class_name, class_names, from_logits)

    def _scores(self, batch: Scored) -> tf.Tensor:
        """Log-odds, which keep apart the probabilities that would round to 0 or 1."""
        outputs = batch.outputs
        if not batch.are_logits:
            return log_odds(outputs)
        if not batch.is_choice:
            return outputs
        is_top = tf.one_hot(tf.argmax(outputs, 1), outputs.shape[1], True, False)
        below_top = outputs - tf.reduce_max(outputs, 1, keepdims=True)
        # Subtracting a class's own term from the sum of all would cancel, were it the largest.
        rest = tf.reduce_logsumexp(tf.where(is_top, np.float64(-np.inf), below_top), 1, True)
        others = tf.math.log1p(tf.exp(rest) - tf.exp(below_top))
        return below_top - tf.where(is_top, rest, others)

    def _shape_of_counts(self, classes: int) -> list[int]:
        if classes > _MOST_CLASSES:
            raise ValueError(
                f"{self.name} keeps histograms for each class, and {classes:,} classes are more "
                f"than {_MOST_CLASSES:,}. Give it one class_id, or average='micro'."
            )
        bins = _BINS_OF_ALL_CLASSES >> (classes - 1).bit_length()
        return [_LEVELS, 2, classes, min(max(bins, _FEWEST_BINS), _MOST_BINS)]

    def _count(self, counts: tf.Variable, truth: Any, scores: Any, weights: Any) -> None:
        classes, bins = counts.shape[2:]
        narrowest = bins * _ZOOM ** (_LEVELS - 1)
        place = (tf.asinh(tf.where(tf.math.is_nan(scores), np.float64(0), scores)) / _REACH + 1) / 2
        key = tf.cast(tf.clip_by_value(place * narrowest, 0, narrowest - 1), tf.int64)
        level = np.arange(_LEVELS).reshape(-1, 1, 1)
        slot = key // _ZOOM ** (_LEVELS - 1 - level) % bins
        axes = level, tf.cast(truth, tf.int64), np.arange(classes), slot
        indices = tf.stack([axis + tf.zeros_like(slot) for axis in axes], -1)
        counts.scatter_nd_add(indices, tf.broadcast_to(weights, tf.shape(slot)))

    def _figures(self, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        classes, bins = counts.shape[2:]
        negatives, positives = tf.unstack(tf.reduce_sum(counts[0], -1))
        # The pairs in the right order less those in the wrong one, and by block those not ordered.
        lead, open_pairs = 0, (positives * negatives)[:, tf.newaxis]
        for level in tf.unstack(counts):
            negative, positive = tf.unstack(
                tf.reshape(level, [2, classes, open_pairs.shape[1], -1])
            )
            in_block = tf.reduce_sum(negative, -1, keepdims=True)
            pairs = in_block * tf.reduce_sum(positive, -1, keepdims=True)
            positive *= tf.math.divide_no_nan(open_pairs[..., tf.newaxis], pairs)
            below_less_above = 2 * tf.cumsum(negative, -1) - negative - in_block
            lead += tf.reduce_sum(positive * below_less_above, [1, 2])
            tied = tf.reshape(positive * negative, [classes, _ZOOM, bins // _ZOOM])
            open_pairs = tf.reduce_sum(tied, 1)
        return (1 + lead / (positives * negatives)) / 2, positives
