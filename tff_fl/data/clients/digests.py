"""Gives each example a 64-bit digest, by which a copy of it is recognised in other data.

A digest depends on the values as they were read, in float32. It does not depend on the example's
place, client or label, on the order of named columns, or on any scaling. Runs store digests, so
how they are computed is part of the stored format.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from tff_fl.data.blocks import block_slices
from tff_fl.data.clients.examples import Examples, PartedExamples, Windows
from tff_fl.data.mapped.examples import MappedExamples
from tff_fl.data.tables.table import column_key


def row_digests(x: np.ndarray, names: Sequence[str] | None = None) -> np.ndarray:
    """Digests each entry along the first axis. `names` are those of the columns of a matrix."""
    digests = np.empty(len(x), np.uint64)
    keys = None if names is None else _keys_of_columns(tuple(names))
    for block in block_slices(x.shape):
        digests[block] = _of_pixels(x[block]) if x.ndim > 2 else _of_numbers(x[block], keys)
    return digests


def example_digests(
    examples: Examples, rows: np.ndarray, names: Sequence[str] | None = None
) -> np.ndarray:
    """Digests the examples `rows`, a few at a time. `names` are those of the features."""
    order = np.argsort(rows)  # A mapped file is then read from its start to its end.
    inputs = tree.flatten(examples.take(rows[:0])[0])
    size = sum(math.prod(part.shape[1:]) for part in inputs)
    digests = np.empty(len(rows), np.uint64)
    for block in block_slices((len(rows), size)):
        digests[order[block]] = _of_examples(examples, rows[order[block]], names)
    return digests


def feature_key(name: str) -> str:
    """Returns a feature's name in the form that is compared. A category's is `column=category`."""
    column, sign, category = name.partition("=")
    return column_key(column) + sign + category


def _of_examples(examples: Any, rows: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    if isinstance(examples, PartedExamples):
        if examples.parts.x is None:
            return _of_examples(examples.plain, rows, names)
        parts = [row_digests(part[rows]) for part in tree.flatten(examples.parts.x)]
        return _of_sequences(np.column_stack(parts))
    if isinstance(examples, MappedExamples):
        inputs: Any = examples.x
        if len(inputs.shape) > 2:
            return row_digests(inputs[rows])
        unscaled = dataclasses.replace(inputs.form, filling=None, scaling=None)
        return row_digests(unscaled.apply(inputs.file.array[rows]), names)
    if isinstance(examples, Windows):
        return _of_sequences(examples.as_read[np.add.outer(rows, np.arange(examples.window))])
    if examples.as_read is not None:
        return examples.as_read[rows]
    return row_digests(examples.x[rows], names)


def _of_pixels(x: np.ndarray) -> np.ndarray:
    """Digests images. Floats that are bytes / 255 count as those bytes."""
    flat = x.reshape(len(x), -1)
    if x.dtype == np.uint8:
        whole_words = np.zeros((len(x), -(-flat.shape[1] // 4) * 4), np.uint8)
        whole_words[:, : flat.shape[1]] = flat
        return _of_words(whole_words.view("<u4"))
    levels = np.rint(np.nan_to_num(flat).clip(0, 1) * 255)
    are_bytes = (np.abs(levels / 255 - flat) < 1e-6).all(axis=1)
    digests = np.empty(len(x), np.uint64)
    digests[~are_bytes] = _of_numbers(flat[~are_bytes])
    if are_bytes.any():
        digests[are_bytes] = _of_pixels(levels[are_bytes].astype(np.uint8))
    return digests


def _of_numbers(x: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.add(x, 0, dtype=np.float32, order="C", casting="unsafe")  # No negative zero.
    values[np.isnan(values)] = np.nan  # It has many bit patterns.
    words = values.view(np.uint32)
    # Round numbers differ only in their highest bits, most of which a product would lose.
    return _of_words(words ^ (words >> 16), keys)


def _of_sequences(digests: np.ndarray) -> np.ndarray:
    return _of_words(digests.astype("<u8", order="C").view("<u4"))


def _of_words(words: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """The multilinear hash. A zero adds nothing, so a category that an example lacks has no say."""
    return words.astype(np.uint64) @ (_keys("", words.shape[1]) if keys is None else keys)


@functools.lru_cache(4)
def _keys_of_columns(names: tuple[str, ...]) -> np.ndarray:
    return np.concatenate([_keys(f"column {feature_key(name)}", 1) for name in names])


def _keys(label: str, count: int) -> np.ndarray:
    stream = hashlib.shake_128(label.encode(errors="backslashreplace"))
    return np.frombuffer(stream.digest(8 * count), "<u8") | np.uint64(1)
