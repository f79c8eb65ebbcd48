"""Pickles values for Ray's workers, so that what is large and lasts is sent only once."""

import copyreg
import io
import pickle
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
import tensorflow as tf

from tff_fl.runtime import ray_task, sequences

_LARGE_BYTES = 2**20

# Objects in Ray's store, by the names under which a task gets them. Ray sends each to a node once.
Stored = dict[str, Any]


class Parcels:
    """Keeps each source of deferred datasets in Ray's store, until this process drops it."""

    def __init__(self) -> None:
        # By the id of a source or a large array: its name, and all that it is made of.
        self._sent: dict[int, tuple[str, Stored]] = {}

    def clear(self) -> None:
        self._sent.clear()

    def names(self) -> set[str]:
        """Of all that still lives. A worker forgets the rest."""
        return {name for name, _ in self._sent.copy().values()}

    def pack(self, value: object) -> tuple[np.ndarray, Stored]:
        """The pickle, and the stored objects that it refers to."""
        needed: Stored = {}

        def by_name(sequence: sequences.Deferred) -> tuple[Any, ...]:
            data = sequence.dataset
            name = self._once(data.source, self._store_source, needed)
            recipe = data.function, name, data.arguments, data.element_spec
            return ray_task.deferred, (*recipe, sequence.layout)

        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {sequences.Deferred: by_name}  # type: ignore[attr-defined]
        pickler.dump(value)
        return np.frombuffer(file.getbuffer(), np.uint8), needed

    def _once(self, value: Any, store: Callable[[str, Any], Stored], needed: Stored) -> str:
        if id(value) not in self._sent:
            name = f"_{uuid.uuid4().hex}"
            weakref.finalize(value, self._sent.pop, id(value), None).atexit = False
            self._sent[id(value)] = name, store(name, value)
        name, stored = self._sent[id(value)]
        needed.update(stored)
        return name

    def _store_source(self, name: str, source: object) -> Stored:
        """Its large arrays go apart: other sources share them, and workers read them in place."""
        arrays: Stored = {}

        def name_if_large(part: Any) -> str | None:
            is_array = type(part) in (np.ndarray, np.memmap) and not part.dtype.hasobject
            if is_array and part.nbytes >= _LARGE_BYTES:
                return self._once(part, _store_array, arrays)
            return None

        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = name_if_large  # type: ignore[method-assign,assignment]
        pickler.dump(source)
        return arrays | {name: ray.put(np.frombuffer(file.getbuffer(), np.uint8))}


def _store_array(name: str, array: np.ndarray) -> Stored:
    return {name: ray.put(np.ascontiguousarray(array))}  # Ray copies any other for each task.


class _Zeros:
    def __init__(self, like: np.ndarray) -> None:
        self._arguments = like.shape, like.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return ray_task.zeros, self._arguments


def without_zeros(leaf: Any) -> Any:
    """A tensor of zeros, such as the start of a model-sized sum, travels as its shape."""
    if isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating and leaf.shape.rank:
        array = leaf.numpy()
        if not array.reshape(-1).view(np.uint8).any():  # By bytes, as -0.0 is not the same.
            return _Zeros(array)
    return leaf
