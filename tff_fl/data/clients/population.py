"""Some clients' examples, and the datasets that training and evaluation make of them."""

from __future__ import annotations

import functools
import importlib
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from tff_fl._internal.checks import whole_number
from tff_fl.data.clients.examples import Examples, StoredExamples, Windows
from tff_fl.data.clients.groups import Groups
from tff_fl.data.clients.streams import Draw, name_key, stream

if TYPE_CHECKING:  # Reading data starts no TensorFlow; only a dataset does.
    import tensorflow as tf

    from tff_fl._internal.datasets import Batches, Takers

_CHUNK_EXAMPLES = 2000
_CHUNK_BYTES = 32 * 2**20  # TFF's stock runtime refuses a dataset above 100 MiB.
_MOST_EXAMPLES_A_ROUND = 10**8  # For one client. Their order alone takes 400 MB.
_NO_ROWS = np.zeros(0, np.int64)


class Population:
    """Clients, each holding some of a data set's examples. The readers make these.

    A client's id is its place among all clients of the data set, so a name has the same id in
    `train`, `test` and `validation`.
    """

    def __init__(
        self,
        examples: Examples,
        names: Sequence[str],
        rows: Mapping[int, np.ndarray],
        shuffles_by_name: bool = False,
    ) -> None:
        self._examples = examples
        self._names = names
        self._rows = Groups.of(rows)
        self._shuffles_by_name = shuffles_by_name
        self._named_spec: Any = None  # Of the batches for training, if they are mappings.

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the caches.
        return type(self), (self._examples, self._names, self._rows, self._shuffles_by_name)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Population({len(self)} clients, {self.num_examples} examples)"

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """The clients' ids, ascending, as int32."""
        ids = self._rows.ids().astype(np.int32)
        ids.flags.writeable = False
        return ids

    @property
    def num_examples(self) -> int:
        return len(self._rows.rows)

    @functools.cached_property
    def element_spec(self) -> tuple[Any, ...]:
        """The type of a batch, such as `(x, y)`: the `input_spec` for `from_keras_model`."""
        return _datasets().batched_spec(self._examples.take(_NO_ROWS))

    def name(self, id: int) -> str:
        self._rows_of(id)
        return self._names[id]

    def size(self, id: int) -> int:
        return len(self._rows_of(id))

    def arrays(self, id: int) -> tuple[Any, ...]:
        """Returns a client's `(x, y)` and any weights, in stored order, as the model sees them."""
        return self._examples.take(self._rows_of(id))

    def sample(self, count: int, *, seed: int, round: int) -> np.ndarray:
        """Draws the ids of a round's cohort, uniformly and without replacement."""
        if whole_number("The number of clients to sample", count, minimum=1) > len(self):
            raise ValueError(
                f"Cannot sample {count} clients a round from {len(self)}; "
                f"ask for at most {len(self)}."
            )
        generator = stream(seed, Draw.SAMPLE, whole_number("round", round, minimum=0))
        return generator.choice(self.ids, count, replace=False)

    def dataset(
        self,
        id: int,
        batch_size: int,
        *,
        seed: int = 0,
        round: int = 1,
        epochs: int = 1,
        steps: int | None = None,
    ) -> tf.data.Dataset:
        """Returns a client's batches for one round, shuffled as a function of (seed, round, id).

        In data that was read with `private=True`, the client's name takes the place of its id.
        Every epoch has its own order and its own short last batch. With `steps` there are exactly
        that many batches, from as many epochs as it takes, whatever `epochs` says. An empty client
        has no batches.
        """
        size = self.size(id)
        whole_number("batch_size", batch_size, minimum=1)
        if steps is None:
            whole_number("epochs", epochs, minimum=1)
        else:
            whole_number("steps", steps, minimum=1)
        whole_number("seed", seed, minimum=0)
        whole_number("round", round, minimum=0)
        if (total := examples_in_round(size, batch_size, epochs, steps)) > _MOST_EXAMPLES_A_ROUND:
            raise ValueError(
                f"Client {self._names[id]!r} would train on {total:,} examples in one round, and "
                f"{_MOST_EXAMPLES_A_ROUND:,} is the most. Ask for fewer epochs or steps."
            )
        arguments = int(id), batch_size, total, seed, round
        return self._deferred(Population._shuffled, total, *arguments, spec=self._named_spec)

    def evaluation_datasets(
        self, batch_size: int, *, by_client: bool
    ) -> Iterator[tuple[int, tf.data.Dataset]]:
        """Yields `(id, dataset)` pairs that cover every example once, unshuffled.

        There is one per non-empty client if `by_client`. Otherwise the examples are pooled and cut
        into chunks of about equal size, which costs less, and the ids only count the chunks.
        """
        whole_number("batch_size", batch_size, minimum=1)
        if by_client:
            sizes = zip(self.ids.tolist(), self._rows.sizes().tolist(), strict=True)
            in_order = functools.partial(self._deferred, Population._in_order)
            return ((id, in_order(size, id, batch_size)) for id, size in sizes if size)
        return (
            (at, self._deferred(Population._chunk, len(self._chunk_rows(at)), at, batch_size))
            for at in range(self._chunk_count)
        )

    def _deferred(
        self, function: Callable[..., Batches], examples: int, *arguments: int, spec: Any = None
    ) -> tf.data.Dataset:
        details = arguments, spec or self.element_spec, examples, Population._takers
        return _datasets().DeferredBatches(function, self, *details)

    def _takers(self) -> Takers:
        examples = self._examples
        if type(examples) is StoredExamples and examples.are_plain_pixels:
            return _datasets().Takers(examples.take, examples.take_stored)
        return _datasets().Takers(examples.take, None)

    def _shuffled(self, id: int, batch_size: int, total: int, seed: int, round: int) -> Batches:
        rows = self._rows_of(id)
        if not total:
            return self._batches(rows, batch_size)
        own = name_key(self._names[id]) if self._shuffles_by_name else id
        generator = stream(seed, Draw.SHUFFLE, round, own)
        if total <= len(rows):
            return self._batches(rows[generator.permutation(len(rows))[:total]], batch_size)
        order = np.empty(total, np.int32)
        for start in range(0, total, len(rows)):
            order[start : start + len(rows)] = generator.permutation(len(rows))[: total - start]
        return self._batches(rows, batch_size)._replace(order=order)

    def _in_order(self, id: int, batch_size: int) -> Batches:
        return self._batches(self._rows_of(id), batch_size)

    def _chunk(self, at: int, batch_size: int) -> Batches:
        return self._batches(self._chunk_rows(at), batch_size)

    def _chunk_rows(self, at: int) -> np.ndarray:
        size, longer = divmod(self.num_examples, self._chunk_count)
        start, end = (place * size + min(place, longer) for place in (at, at + 1))
        return self._rows.rows[start:end]

    @functools.cached_property
    def _example_bytes(self) -> int:
        arrays = tree.flatten(self._examples.take(_NO_ROWS))
        return sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)

    @functools.cached_property
    def _chunk_count(self) -> int:
        most = max(1, min(_CHUNK_EXAMPLES, _CHUNK_BYTES // max(1, self._example_bytes)))
        return math.ceil(self.num_examples / most)

    def _batches(self, rows: np.ndarray, batch_size: int) -> Batches:
        order = np.arange(len(rows), dtype=np.int32)
        return _datasets().Batches(rows, order, int(batch_size))

    def _rows_of(self, id: int) -> np.ndarray:
        rows = self._rows.get(id)
        if rows is None:
            raise ValueError(f"This population has no client {id!r}; choose one of its `ids`.")
        return rows


@functools.cache
def _datasets() -> types.ModuleType:
    """Imports the module that starts TensorFlow. An import statement for each client is slow."""
    return importlib.import_module("tff_fl._internal.datasets")


def examples_in_round(size: int, batch_size: int, epochs: int, steps: int | None) -> int:
    """Counts the examples that `Population.dataset` gives of a client that holds `size`."""
    if steps is None or not size:
        return size and int(epochs) * size
    whole_epochs, further = divmod(steps, -(-size // batch_size))
    return whole_epochs * size + further * batch_size


def only(population: Population, is_kept: np.ndarray) -> Population:
    """Keeps the clients whose ids are marked, under the same ids."""
    return _regrouped(population, population._rows.only(is_kept))


def only_rows(population: Population, is_kept: np.ndarray) -> Population:
    """Keeps the marked examples, and the clients that have any left."""
    return _regrouped(population, population._rows.with_rows(is_kept))


def joined(*parts: Population) -> Population:
    """Joins populations of one data set, so that each client has its examples of all of them."""
    rows = np.concatenate([part._rows.rows for part in parts])
    owners = np.concatenate([part.ids.repeat(part._rows.sizes()) for part in parts])
    groups = Groups.by_owner(rows, owners, int(owners.max()) + 1)
    return _regrouped(parts[0], groups.only(groups.sizes() > 0))


def _regrouped(population: Population, rows: Groups) -> Population:
    return Population(population._examples, population._names, rows, population._shuffles_by_name)


def with_named_batches(population: Population, like: Mapping[str, Any]) -> Population:
    """Has `dataset` give mappings of "x" and "y", whose tensors `tf.data` orders as a pair's."""
    named = Population(*population.__reduce__()[1])
    specs = dict(zip("xy", population.element_spec, strict=True))
    named._named_spec = type(like)((key, specs[key]) for key in like)  # type: ignore[call-arg]
    return named


def spaced_examples(population: Population, clients: int, examples: int) -> tuple[Any, ...]:
    """Takes a few examples from all over a population, and reads no others."""
    holders = _spaced(population.ids[population._rows.sizes() > 0], clients)
    rows = np.concatenate([population._rows_of(id) for id in holders])
    return population._examples.take(_spaced(rows, examples))


def _spaced(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values)), dtype=int)]


def crossed_halves(population: Population, seed: int) -> list[tuple[Population, Population]]:
    """Pairs of what to tune on and what to test on.

    There are two, in which every example is tested once. A series has only one, since a model that
    was tuned on its future must not be tested on its past.
    """
    examples, names = population._examples, population._names
    first: dict[int, np.ndarray] = {}
    second: dict[int, np.ndarray] = {}
    for id, rows in population._rows.items():
        if isinstance(examples, Windows):
            # Neighbouring windows share readings, so cut in time, and leave a gap.
            early, second[id] = np.split(np.sort(rows), [len(rows) // 2])
            first[id] = early[early <= second[id][0] - examples.window - examples.horizon]
        else:
            shuffled = stream(seed, Draw.HALVES, id).permutation(rows)
            first[id], second[id] = np.array_split(shuffled, 2)
    one, other = (Population(examples, names, half) for half in (first, second))
    return [(one, other)] if isinstance(examples, Windows) else [(other, one), (one, other)]


def without_examples(population: Population) -> Population:
    """Returns a population of one client, with id 0, whose datasets are empty."""
    return Population(population._examples, population._names, {0: np.zeros(0, np.int64)})
