"""Makes clients of TFF's ClientData: in memory as a reader would, or on disk just as they are."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from tff_fl._internal.checks import first_line, listed, refuse_given, whole_number
from tff_fl.data.clients.digests import row_digests
from tff_fl.data.clients.examples import Parts
from tff_fl.data.clients.federated_data import FederatedData, with_source
from tff_fl.data.clients.names import POOLED
from tff_fl.data.clients.partitions import ClientRows, hold_out_fifth
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.copies import refuse_repeats
from tff_fl.data.in_memory import from_arrays

if TYPE_CHECKING:
    import tensorflow as tf
    import tensorflow_federated as tff

BATCH_SIZES = "batch_sizes"  # The setting with the least and the most that give a source's batches.
_USUAL_KEYS = {"x_key": ("x", "pixels", "image"), "y_key": ("y", "label")}
_CHUNK = 128  # Examples that are read at once.
_MOST_CLASSES = 2**20
_NO_PAIRS = (
    "The ClientData's elements must be (x, y) pairs or mappings of tensors; "
    "convert them with its preprocess method."
)
_TIES = (
    "The ClientData was split and numbered as a whole. Read it with "
    "tff_fl.data.from_client_data(..., private=True)."
)


def from_client_data(
    train: tff.simulation.datasets.ClientData,
    test: tff.simulation.datasets.ClientData | None = None,
    *,
    x_key: str | None = None,
    y_key: str | None = None,
    **options: Any,
) -> FederatedData:
    """Reads a `tff.simulation.datasets.ClientData` of single examples into memory.

    The examples are then scaled and labelled as those of `from_arrays` are.

    Args:
      train: Its elements are `(x, y)` pairs or mappings.
      test: The test examples. By default a seeded fifth of each client's.
      x_key: The inputs' key in a mapping. By default "x", "pixels" or "image".
      y_key: The label's key. By default "y" or "label".
      **options: Those of `from_arrays`, from `task` on, and `schema` and `private`.
    """
    import tensorflow as tf

    keys = {"x_key": x_key, "y_key": y_key}
    batches: list[tuple[Any, ...]] = []
    for is_test, split in enumerate([train] if test is None else [train, test]):
        specs = _parts_of(element := split.element_type_structure, keys)[:2]
        is_triple = isinstance(element, tuple) and len(element) > 2
        if is_triple or not all(isinstance(spec, tf.TensorSpec) for spec in specs):
            raise ValueError(_NO_PAIRS)
        if _are_batches(specs):
            raise ValueError(
                "The ClientData's elements are batches, or of unknown length; give single examples "
                "of one shape, as with preprocess(lambda dataset: dataset.unbatch())."
            )
        for name in split.client_ids:
            with _reading(name):
                for batch in split.create_tf_dataset_for_client(name).batch(1024):
                    batches.append(
                        (name, is_test, *(x.numpy() for x in _parts_of(batch, keys)[:2]))
                    )
    if len({(x.shape[1:], x.dtype, y.shape[1:]) for *_, x, y in batches}) != 1:
        raise ValueError(
            "The ClientData is empty, or its examples differ in shape or type; "
            "make them alike with its preprocess method."
        )
    names, marks, x, y = zip(*batches, strict=True)
    sizes = [len(batch) for batch in y]
    return from_arrays(
        np.concatenate(x),
        np.concatenate(y),
        np.array(names, object).repeat(sizes),
        is_test=None if test is None else np.repeat(marks, sizes),
        **options,
    )


def open_client_data(
    train: tff.simulation.datasets.ClientData,
    test: tff.simulation.datasets.ClientData | tf.data.Dataset | None = None,
    *,
    x_key: str | None = None,
    y_key: str | None = None,
    validation_fraction: float = 0.0,
    keep_repeats: bool = False,
    seed: int = 0,
) -> FederatedData:
    """Makes clients of a `ClientData` of any size, whose examples stay exactly as it gives them.

    It passes once over the examples, and writes them to nameless files in the folder for temporary
    files (`TMPDIR`), which vanish with the result. Memory holds a few numbers for each example. On
    Ray each node gets a copy in memory.

    A run shuffles, repeats and batches by itself. So the order of a client's examples plays no
    part, not even in the fingerprint, and any batches must have the run's `client_batch_size`.
    Preprocessing that repeats examples, or gives other ones at each pass, is refused. Labels that
    are whole numbers count as classes, so give a regression floats.

    Args:
      train: Its elements are `(x, y)`, `(x, y, sample_weight)` or mappings, single or in batches.
      test: A `ClientData`, or one dataset that belongs to no client. By default a seeded fifth of
        each client's examples.
      x_key: The inputs' key in a mapping. By default "x", "pixels" or "image".
      y_key: The label's key. By default "y" or "label".
      validation_fraction: The share of the training clients to hold out.
      keep_repeats: Vouches that equal examples are separate observations.
      seed: Fixes what is held out.
    """
    whole_number("seed", seed, minimum=0)
    keys = {"x_key": x_key, "y_key": y_key}
    names: dict[str, int] = {}
    with _Copy(keys) as copy:
        for name, dataset in _datasets(train):
            copy.add(name, dataset, names.setdefault(name, len(names)), is_test=False)
        copy.require_repeatable(train, list(names), keep_repeats)
        for name, dataset in () if test is None else _datasets(test):
            copy.add(name, dataset, names.setdefault(name, len(names)), is_test=True)
        examples, owners, is_test = copy.finished()
    raw = _as_raw(examples, owners, list(names))
    raw.is_test, raw.settings["keep_repeats"] = None if test is None else is_test, keep_repeats
    refuse_repeats(raw)

    notes, source = [], [examples.digests, owners, is_test]
    if test is None:
        is_test = hold_out_fifth(owners, seed)
        notes.append("There is no test data, so a fifth of each client's examples is held out.")
    if not is_test.any():
        raise ValueError(
            "The ClientData leaves no example to test on; give test data that has some, or give "
            "clients three examples or more."
        )
    sides = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    is_pooled = list(names)[-1] == POOLED  # Its owner is no client to speak of.
    held = ClientRows.of_owners(list(names), owners, sides, [] if is_pooled else notes)
    held = dataclasses.replace(held, test=held.test.only(held.test.sizes() > 0))
    x, y, *_ = examples.arrays
    has_classes = isinstance(y, np.ndarray) and y.dtype.kind in "iu" and y.max() < _MOST_CLASSES
    settings = {"partition": "natural", "validation_fraction": validation_fraction, "seed": seed}
    data = FederatedData(
        *held.with_validation(validation_fraction, seed).populations(examples),
        input_shape=tree.map_structure(lambda part: part.shape[1:], x),
        class_names=tuple(map(str, range(int(y.max()) + 1))) if has_classes else None,
        feature_names=None,
        scaling=None,
        notes=tuple(notes),
        settings=settings | {BATCH_SIZES: copy.batch_sizes},
        ties=_TIES,
    )
    return with_source(data, list(names), source)


@dataclasses.dataclass(frozen=True)
class _CopiedExamples:
    """Examples in mapped files. A client's are numbered in the order of their digests."""

    arrays: tuple[Any, ...]  # Shaped like a batch, and in the order in which they came.
    places: np.ndarray  # Of each example in `arrays`.
    digests: np.ndarray  # Of each example's bytes.
    as_read: np.ndarray  # Of each example's inputs, as any other reader would give them.

    def take(self, rows: np.ndarray) -> tuple[Any, ...]:
        places = self.places[rows]
        return tree.map_structure(lambda array: array.take(places, axis=0), self.arrays)

    def content(self) -> tuple[np.ndarray, ...]:
        return self.digests, np.array(repr(_form_of(self.arrays)))


class _Copy(contextlib.ExitStack):
    """Writes clients' examples to a temporary file for each of their tensors.

    Attributes:
      batch_sizes: The least and the most that would give the training clients' batches.
    """

    def __init__(self, keys: Mapping[str, str | None]) -> None:
        super().__init__()
        self.batch_sizes: tuple[int, int] = 1, np.iinfo(np.int32).max
        self._keys = keys
        self._first: Any = None  # No rows, in the form of the first examples.
        self._files: list[Any] = []
        self._owners: list[tuple[int, bool]] = []  # An id and `is_test` for each call of `add`.
        self._digests: list[np.ndarray] = []
        self._as_read: list[np.ndarray] = []

    def add(self, name: str, dataset: tf.data.Dataset, id: int, is_test: bool) -> None:
        digests, sizes = [np.zeros(0, np.uint64)], []
        for chunk in _chunks(name, dataset, self._keys):
            parts = tree.flatten(chunk)
            if self._first is None:
                self._first = tree.map_structure(lambda part: part[:0].copy(), chunk)
                self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in parts]  # noqa: SIM115
            if _form_of(chunk) != _form_of(self._first):
                raise ValueError(
                    f"Client {name!r} has examples of the form {_form_of(chunk)}, and others have "
                    f"{_form_of(self._first)}; make them alike with the preprocess method."
                )
            self._write(parts)
            digests.append(_exact_digests(chunk))
            is_plain = isinstance(x := chunk[0], np.ndarray) and x.ndim > 1
            self._as_read.append(row_digests(x) if is_plain else _exact_digests(x))
            sizes.append(len(parts[0]))
        self._owners.append((id, is_test))
        self._digests.append(np.concatenate(digests))
        if sizes and not is_test and _are_batches(_parts_of(dataset.element_spec, self._keys)):
            least, most = self.batch_sizes
            self.batch_sizes = max(least, *sizes), min([most, *sizes[:-1]])

    def require_repeatable(self, train: Any, names: list[str], keep_repeats: bool) -> None:
        """Refuses training clients whose preprocessing does what only a round may do."""
        if self._first is None:
            raise ValueError("The ClientData has no examples; check its preprocessing.")
        at = int(np.argmax(list(map(len, self._digests))))
        name = names[self._owners[at][0]]
        again = map(_exact_digests, _chunks(name, _dataset_of(train, at), self._keys))
        if not np.array_equal(np.sort(self._digests[at]), np.sort(np.concatenate(list(again)))):
            raise ValueError(
                f"Client {name!r} gave other examples at a second pass, and a run would train on "
                "one draw for ever. Remove the random steps but shuffle from the preprocessing. "
                "Use client_steps_per_round in place of take, and the rule Augment or random "
                "layers to vary examples."
            )
        counts = [np.unique(each, return_counts=True)[1] for each in self._digests]
        if (times := np.gcd.reduce(np.concatenate(counts))) > 1 and not keep_repeats:
            raise ValueError(
                f"The ClientData gives every example {times} times. Remove repeat from its "
                f"preprocessing, and pass client_epochs_per_round={times} to the run. If they are "
                "separate observations, use tff_fl.data.open_client_data(..., keep_repeats=True)."
            )

    def finished(self) -> tuple[_CopiedExamples, np.ndarray, np.ndarray]:
        """The examples, each one's owner, and whether each is a test example."""
        sizes, digests = list(map(len, self._digests)), np.concatenate(self._digests)
        owners, is_test = (np.repeat(column, sizes) for column in zip(*self._owners, strict=True))
        places = np.lexsort((digests, np.repeat(np.arange(len(sizes)), sizes)))
        parts = [
            np.asarray(np.memmap(file, like.dtype, "r", shape=(len(places), *like.shape[1:])))
            for file, like in zip(self._files, tree.flatten(self._first), strict=True)
        ]
        arrays, as_read = tree.unflatten_as(self._first, parts), np.concatenate(self._as_read)
        return _CopiedExamples(arrays, places, digests[places], as_read[places]), owners, is_test

    def _write(self, parts: list[np.ndarray]) -> None:
        try:
            for file, part in zip(self._files, parts, strict=True):
                file.write(part.tobytes())
                file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot copy the ClientData to {tempfile.gettempdir()} ({error.strerror}); set "
                "TMPDIR to a folder with room for all its examples."
            ) from error


def _datasets(source: Any) -> Iterator[tuple[str, tf.data.Dataset]]:
    if not hasattr(source, "client_ids"):
        return iter([(POOLED, source)])
    return ((str(name), _dataset_of(source, at)) for at, name in enumerate(source.client_ids))


def _dataset_of(source: Any, place: int) -> tf.data.Dataset:
    return source.create_tf_dataset_for_client(source.client_ids[place])


def _chunks(
    name: str, dataset: tf.data.Dataset, keys: Mapping[str, str | None]
) -> Iterator[tuple[Any, ...]]:
    """Yields a client's `(x, y)` and any weights as arrays: its batches, or a few at a time."""
    import tensorflow as tf

    specs = _parts_of(dataset.element_spec, keys)
    if not all(
        isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string for spec in tree.flatten(specs)
    ):
        raise ValueError(
            f"The ClientData's inputs and labels are {specs}; make them dense numbers with its "
            "preprocess method."
        )
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(
            f"The dataset of client {name!r} never ends. Remove repeat from the preprocessing, and "
            "pass client_steps_per_round to the run."
        )
    with _reading(name):
        for batch in dataset if _are_batches(specs) else dataset.batch(_CHUNK):
            if len(tree.flatten(chunk := _parts_of(batch, keys))[0]):
                yield tree.map_structure(np.asarray, chunk)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    import tensorflow as tf

    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        raise ValueError(
            f"Cannot read client {name!r} ({first_line(error)}); give all its examples one shape."
        ) from error


def _parts_of(element: Any, given: Mapping[str, str | None]) -> tuple[Any, ...]:
    """Picks the inputs, the label and any `sample_weight` from an element, or from its spec."""
    if isinstance(element, Mapping):
        keys = []
        for option, key in given.items():
            found = [name for name in ([key] if key else _USUAL_KEYS[option]) if name in element]
            if len(found) != 1:
                raise ValueError(f"Set {option} to one of the elements' keys: {listed(element)}.")
            keys += found
        return tuple(element[key] for key in (*keys, "sample_weight") if key in element)
    if not isinstance(element, tuple) or len(element) not in (2, 3):
        raise ValueError(_NO_PAIRS)
    refuse_given("(x, y) pairs", **given)
    return tuple(element)


def _are_batches(specs: Any) -> bool:
    return all(spec.shape.rank and spec.shape[0] is None for spec in tree.flatten(specs))


def _form_of(arrays: Any) -> list[tuple[Any, ...]]:
    return [(*path, x.dtype.name, x.shape[1:]) for path, x in tree.flatten_with_path(arrays)]


def _exact_digests(arrays: Any) -> np.ndarray:
    rows = [np.ascontiguousarray(x).reshape(len(x), -1) for x in tree.flatten(arrays)]
    return row_digests(np.hstack([each.view(np.uint8) for each in rows])[:, np.newaxis])


def _as_raw(examples: _CopiedExamples, owners: np.ndarray, names: list[str]) -> RawData:
    """The examples as the search for copies takes them. Refuses any that are not finite."""
    x, y = (
        [part[:, np.newaxis] if part.ndim < 2 else part for part in tree.flatten(nest)]
        for nest in examples.arrays[:2]
    )
    raw = RawData("The ClientData", x[0], y[0], owners=owners, client_names=names)
    raw.parts = Parts(x, y)
    for part in tree.flatten(examples.arrays):
        raw.check_finite(part, "a value")
    return raw
