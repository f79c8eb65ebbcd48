"""Gaussian noise for differential privacy, in float64, from the operating system's randomness.

TensorFlow's own is unfit: in float32 and float64 alike it ends at 5.68 deviations, and all that a
process draws follows from one 32-bit seed. Ours is made of TensorFlow's ops all the same, since
TFF's stock runtime cannot call Python. Off Linux, where that does not run, Python gives the bytes.
"""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp

from tff_fl._internal import private_api

# Of TensorFlow's readers only that of lines takes a file with no size. It drops the bytes of line
# ends, which leaves uniform digits in this base.
_BASE = 254
_PLACES = 7  # Of a fraction: 56 bits, which is more than float64 holds.
_PIECE = 2**16  # The most pairs of draws made at once. Each takes about 300 bytes meanwhile.
_DEVICE = "/dev/urandom" if sys.platform == "linux" else None
_TFPS_OWN = tfp.GaussianSumQuery.get_noised_result
_SWAP = threading.RLock()


class DifferentiallyPrivateFactory(tff.aggregators.DifferentiallyPrivateFactory):
    """TFF's factory with our noise. Stored runs hold its name, so that is TFF's too."""

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        with in_gaussian_queries():
            return super().create(value_type)


@contextlib.contextmanager
def in_gaussian_queries() -> Iterator[None]:
    """Each `GaussianSumQuery` that is traced in the block adds our noise in place of its own.

    A subclass would not do: adaptive clipping and TFF's factories make their queries themselves.
    """

    def get_noised_result(query: Any, total: Any, state: Any) -> tuple[Any, Any, Any]:
        _, next_state, event = _TFPS_OWN(query, [], state)
        return _noised(total, state.stddev), next_state, event

    with _SWAP:
        before = tfp.GaussianSumQuery.get_noised_result
        tfp.GaussianSumQuery.get_noised_result = get_noised_result
        try:
            yield
        finally:
            tfp.GaussianSumQuery.get_noised_result = before


def standard_normal(count: int) -> tf.Tensor:
    """`count` draws in float64, from the system's random bytes."""
    pieces = math.ceil(count / (2 * _PIECE))
    pairs = math.ceil(count / (2 * pieces))
    draws = tf.map_fn(
        lambda _: _normal_pairs(pairs),
        tf.range(pieces),
        fn_output_signature=tf.float64,
        parallel_iterations=1,
    )
    return tf.reshape(draws, [2 * pairs * pieces])[:count]


def _normal_pairs(pairs: int) -> tf.Tensor:
    """By Box and Muller's transform, with no limit to the tails.

    A radius is sqrt(-2 ln u). Its u is read digit by digit: any number of zeros, the first digit
    that is not zero, and `_PLACES` more. So u can be as small as you like, at full precision.
    """
    fixed = 2 * _PLACES * pairs
    digits = _digits(fixed, pairs)
    turn, rest = map(_fractions, tf.unstack(tf.reshape(digits[:fixed], [2, _PLACES, pairs])))
    starts = digits[fixed:]
    ends = tf.where(starts > 0)[:pairs, 0]
    places = ends - tf.pad(ends[:-1], [[1, 0]], constant_values=-1)  # Of each first digit.
    first = tf.cast(tf.gather(starts, ends), tf.float64)
    log_u = tf.math.log(first + rest) - tf.cast(places, tf.float64) * math.log(_BASE)
    radius, angle = tf.sqrt(tf.maximum(-2 * log_u, 0)), 2 * math.pi * turn
    return tf.stack([radius * tf.cos(angle), radius * tf.sin(angle)], 1)


def _noised(values: Any, deviation: tf.Tensor) -> Any:
    """Only the noisy sums are rounded to their own dtype, which costs no privacy."""
    flat = tf.nest.flatten(values)
    sizes = [value.shape.num_elements() for value in flat]
    noise = tf.split(tf.cast(deviation, tf.float64) * standard_normal(sum(sizes)), sizes)
    noised = [
        tf.cast(tf.cast(value, tf.float64) + tf.reshape(own, value.shape), value.dtype)
        for value, own in zip(flat, noise, strict=True)
    ]
    return tf.nest.pack_sequence_as(values, noised)


def _digits(fixed: int, not_zero: int) -> tf.Tensor:
    """`fixed` digits, and then as many as it takes for `not_zero` of them to be above zero."""
    lines = (fixed + not_zero) // 240 + 8  # A line has 254 digits on average.

    def lacking(digits: tf.Tensor) -> tf.Tensor:
        return tf.math.count_nonzero(digits[fixed:] > 0) < not_zero

    def longer(digits: tf.Tensor) -> list[tf.Tensor]:
        if _DEVICE is None:
            more = private_api.python_op(_system_digits, tf.constant(lines * _BASE), tf.uint8)
            return [tf.concat([digits, tf.reshape(more, [-1])], 0)]
        text = tf.data.TextLineDataset(_DEVICE).batch(lines).take(1).get_single_element()
        read = tf.io.decode_raw(tf.strings.reduce_join(text), tf.uint8)
        skipped = tf.cast(read > ord("\n"), tf.uint8) + tf.cast(read > ord("\r"), tf.uint8)
        return [tf.concat([digits, read - skipped], 0)]

    return tf.while_loop(lacking, longer, [tf.zeros([0], tf.uint8)], [tf.TensorShape([None])])[0]


def _system_digits(most: np.ndarray) -> np.ndarray:
    read = np.frombuffer(os.urandom(int(most)), np.uint8)
    return read[read < _BASE]


def _fractions(digits: tf.Tensor) -> tf.Tensor:
    """For each column, the number from 0 to 1 with these digits, the least significant first."""
    value = tf.zeros([], tf.float64)
    for row in tf.unstack(digits):
        value = (value + tf.cast(row, tf.float64)) / _BASE
    return value
