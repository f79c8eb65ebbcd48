"""How many rows of a table a client holds, and which: from its data, and by seeded draws."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tff_fl._internal import autograph, raw_draws, seeds, subclasses
from tff_fl._internal.checks import is_integer
from tff_fl._internal.tensors import of_unknown_length, places_among
from tff_fl.client.held_classes import classes_in, require_estimable
from tff_fl.client.objective import Batch
from tff_fl.client.spec import ModelSpec
from tff_fl.selections.base import KeyRequest, Selection
from tff_fl.slicing.tables import Table, Tables

Counted: TypeAlias = tuple[tf.Tensor, tf.Tensor]  # Distinct tokens, and how often each occurs.
_SHUFFLED_UP_TO = 8  # A table of so many times the keys is shuffled whole, to draw from it.


@dataclasses.dataclass(frozen=True)
class Keys:
    """How many rows of a layer a client holds. In `keys`, a number is short for `Keys(number)`.

        keys={"embedding": tff_fl.Keys(500, oov_row=1), "logits": 256}

    Attributes:
      count: The number of keys, or a list with one for each tier. A client also holds `oov_row`,
        and row 0 of an Embedding with `mask_zero`.
      oov_row: The row of an Embedding that stands for a token without a key. By default such a
        token reads as zeros.
      drawn: The fewest of an output layer's keys that are drawn at random, and not the client's own
        classes. By default a quarter.
    """

    count: int | Sequence[int]
    oov_row: int | None = None
    drawn: int | None = None


KeysByLayer: TypeAlias = Mapping[str, int | Sequence[int] | Keys]


def as_keys(given: KeysByLayer) -> dict[str, Keys]:
    """A builder's `keys`, checked."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError(
            f"keys is {given!r}; give a number of keys by layer, such as {{'embedding': 500}}."
        )
    found = {name: x if isinstance(x, Keys) else Keys(x) for name, x in given.items()}
    for name, keys in found.items():
        counts = _counts(keys)
        if not counts or not all(is_integer(count) and count > 0 for count in counts):
            raise ValueError(
                f"The keys of {name!r} are {keys.count!r}; give a whole number of at least 1, or "
                "a list with one for each tier."
            )
    return found


def listed_tiers(keys: Mapping[str, Keys]) -> set[int]:
    """The lengths of the counts that are given by tier."""
    return {len(each.count) for each in keys.values() if isinstance(each.count, list | tuple)}


def _counts(keys: Keys) -> list[Any]:
    return list(keys.count) if isinstance(keys.count, list | tuple) else [keys.count]


class KeyedTable:
    """A table with its `Keys`, which chooses each client's.

    A client's keys are `size(tier)` row numbers, ascending. Spare places hold `table.rows`.

    Attributes:
      oov_row: As in `Keys`.
      always: The rows that every client holds.
      is_asked: Whether a selection of the user's own chooses the keys.
    """

    def __init__(
        self,
        spec: ModelSpec,
        tables: Tables,
        name: str,
        keys: Keys,
        selection: Selection,
        by_holders: bool,
    ) -> None:
        self._spec, self._selection, self._by_holders = spec, selection, by_holders
        self._counts, self._drawn, self.oov_row = _counts(keys), keys.drawn, keys.oov_row
        self.table = table = tables.find(name, min(self._counts))
        self.is_asked = subclasses.overrides(selection, Selection, "request")
        first = int(getattr(table.reader, "mask_zero", False))
        self.always = sorted(
            {*range(first), *([] if keys.oov_row is None else _oov(table, keys.oov_row, first))}
        )
        losses = spec.model.objective.losses  # TFF's wrapper may have one for all outputs.
        for at in table.outputs:
            require_estimable(losses[at % len(losses)], name)
        if keys.drawn is not None and not table.outputs:
            raise ValueError(f"{name!r} is no output layer, so it draws no keys. Leave out drawn.")
        for tier, count in enumerate(self._counts if table.outputs else ()):
            drawn = self._fewest_drawn(tier)
            if not self.is_whole(tier) and not (is_integer(drawn) and 0 < drawn < count):
                raise ValueError(
                    f"The output {name!r} has {count} keys, of which {drawn!r} are to be drawn. A "
                    "client needs at least one class of its own and one that is drawn."
                )

    def count(self, tier: int) -> int:
        return int(self._counts[tier if len(self._counts) > 1 else 0])

    def size(self, tier: int) -> int:
        return min(self.count(tier) + len(self.always), self.table.rows)

    def is_whole(self, tier: int) -> bool:
        """Whether its clients hold every row.

        Over the cohort, a row that a client does not read adds nothing, and so need not travel.
        """
        matters = bool(self.table.outputs) or self._by_holders
        return matters and self.size(tier) == self.table.rows

    def counter(self) -> Callable[[Counted, Batch], Counted]:
        """A function that adds a batch's tokens and labels to those counted so far."""
        table, objective = self.table, self._spec.model.objective
        token_model = table.token_model()

        def add(seen: Counted, batch: Batch) -> Counted:
            parts = tf.nest.flatten(token_model(batch.x, training=False)) if token_model else []
            parts = [self._checked(x if table.is_embedding else _words_in(x)) for x in parts]
            labels = objective.labels_of(batch, self._spec.keras_model.output)
            for at in (at for at in table.outputs if labels[at] is not None):
                parts.append(self._checked(classes_in(labels[at], objective.losses[at]), "labels"))
            tokens = tf.concat([tf.zeros([0], tf.int32), *parts], 0)
            for row in self.always:
                tokens = tf.gather(tokens, tf.where(tf.not_equal(tokens, row))[:, 0])
            distinct, places = tf.unique(tf.concat([seen[0], tokens], 0))
            counts = tf.concat([seen[1], tf.ones_like(tokens, tf.int64)], 0)
            return distinct, tf.math.unsorted_segment_sum(counts, places, tf.size(distinct))

        return add

    def choose(
        self, tier: int, counted: Counted, number: tf.Tensor, client_id: tf.Tensor, seed: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """A client's keys in round `number`, and the chance with which it came to hold each."""
        rows, size, name = self.table.rows, self.size(tier), self.table.name
        if self.is_whole(tier):
            return tf.range(rows), tf.ones([size])
        salt = zlib.crc32(name.encode())
        key = seeds.stream(seed, seeds.Purpose.KEYS, salt, number, client_id)
        drawn = self._fewest_drawn(tier) if self.table.outputs else 0
        most = size - len(self.always) - drawn
        if self.is_asked:
            ascending = tf.argsort(counted[0])
            tokens, counts = (tf.gather(each, ascending) for each in counted)
            request = KeyRequest(key, number, client_id, name, rows, most, drawn, tokens, counts)
            own, chances = self._asked(request)
        else:
            own, chances = _most_frequent(counted, most, rows), None
        own = tf.concat([tf.constant(self.always, tf.int32), own], 0)
        if not self.table.outputs:
            keys = tf.concat([tf.sort(own), tf.fill([size - tf.size(own)], rows)], 0)
            return tf.ensure_shape(keys, [size]), tf.ones([size])
        if chances is None:
            keys, chances = _filled_by_draws(own, size, rows, seeds.extended(key, -1))
        else:
            keys, chances = own, tf.concat([tf.ones([len(self.always)]), chances], 0)
        ascending = tf.argsort(keys)
        keys, chances = (tf.ensure_shape(tf.gather(x, ascending), [size]) for x in (keys, chances))
        return keys, chances

    def places_of(self, keys: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The client's row for each token, and whether it has one, if some may have none."""
        places, is_held = places_among(keys, tf.cast(tokens, tf.int32))
        if self.oov_row is None:
            return places, is_held
        return tf.where(is_held, places, tf.searchsorted(keys, [int(self.oov_row)])[0]), None

    def _fewest_drawn(self, tier: int) -> int:
        return -(-self.count(tier) // 4) if self._drawn is None else self._drawn

    def _asked(self, request: KeyRequest) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The selection's keys, and their chances if it gives those too."""
        with raw_draws.following(lambda: seeds.extended(request.seed, -2)):
            answer = autograph.converted(self._selection.request)(request)
        asker, rows = f"{type(self._selection).__name__}.request", request.rows
        keys, chances = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, None)
        keys = tf.convert_to_tensor(keys, dtype_hint=tf.int32)
        if not keys.dtype.is_integer or keys.shape.rank not in (1, None):
            raise ValueError(
                f"{asker} returned {subclasses.form_of(keys)}. Return a vector of row numbers."
            )
        keys = of_unknown_length(keys)  # So that a wrong length meets the message below.
        every = tf.concat([tf.constant(self.always, keys.dtype), keys], 0)
        is_valid = tf.equal(tf.size(tf.unique(every).y), tf.size(every))
        is_valid &= tf.reduce_all((keys >= 0) & (keys < rows))
        how_many = f"at most {request.count}"
        if chances is None:
            is_valid &= tf.size(keys) <= request.count
        elif not self.table.outputs:
            raise ValueError(
                f"{asker} gave chances for {request.layer!r}, which is no output layer."
            )
        else:
            chances = of_unknown_length(tf.reshape(tf.cast(chances, tf.float32), [-1]))
            total = request.count + request.drawn
            how_many = f"a chance above 0 and at most 1 for each of exactly {total}"
            is_valid &= tf.equal(tf.size(keys), total) & tf.equal(tf.size(chances), total)
            is_valid &= tf.reduce_all((chances > 0) & (chances <= 1))
        besides = f", besides {self.always}, which every client holds" * bool(self.always)
        message = (
            f"{asker} must give the layer {request.layer} {how_many} distinct keys from 0 to "
            f"{rows - 1}{besides}. It gave:"
        )
        with tf.control_dependencies([tf.Assert(is_valid, [message, keys])]):
            return tf.identity(tf.cast(keys, tf.int32)), chances

    def _checked(self, given: tf.Tensor, what: str = "tokens") -> tf.Tensor:
        """Tokens of any shape and type, as an int32 vector."""
        name, last, flat = self.table.name, self.table.rows - 1, tf.reshape(given, [-1])
        checks, tokens = [], flat if flat.dtype in (tf.int32, tf.int64) else tf.cast(flat, tf.int64)
        if flat.dtype.is_floating:
            fractional = (
                f"Layer {name} got ids that are not whole numbers. If the data was standardised, "
                "read it with scale_features=False or task='tokens'."
            )
            checks.append(tf.Assert(tf.reduce_all(tf.equal(flat, tf.floor(flat))), [fractional]))
        row = "one of them" if self.oov_row is None else f"row {self.oov_row}"
        message = (
            f"Layer {name} has the rows 0 to {last}. Raise its "
            f"{'input_dim' if self.table.is_embedding else 'size'}, or map these {what} to {row} "
            "in the dataset:"
        )
        with tf.control_dependencies(checks):
            wrong = tf.gather(tokens, tf.where((tokens < 0) | (tokens > last))[:, 0])
        with tf.control_dependencies([tf.Assert(tf.size(wrong) < 1, [message, wrong])]):
            return tf.identity(tf.cast(tokens, tf.int32))


def _oov(table: Table, row: int, first: int) -> list[int]:
    if not table.is_embedding:
        raise ValueError(f"{table.name!r} is no Embedding, so it has no oov_row. Leave that out.")
    if not is_integer(row) or not first <= row < table.rows:
        raise ValueError(
            f"oov_row is {row!r}; give a row of {table.name!r} from {first} to "
            f"{table.rows - 1}{' (mask_zero keeps row 0 for padding)' if first else ''}."
        )
    return [int(row)]


def _words_in(bags: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
    """The column of each entry that is not zero."""
    return (bags.indices if isinstance(bags, tf.SparseTensor) else tf.where(bags))[:, -1]


def _most_frequent(counted: Counted, count: int, rows: int) -> tf.Tensor:
    """Chooses what `Selection.request` does by default, without its two sorts."""
    tokens, counts = counted
    scores = counts * rows - tf.cast(tokens, tf.int64)  # Distinct, and above 0.
    place = tf.minimum(tf.size(tokens), count)
    best_left_out = tf.raw_ops.NthElement(input=tf.pad(scores, [[0, 1]]), n=place, reverse=True)
    return tf.gather(tokens, tf.where(scores > best_left_out)[:, 0])


def _filled_by_draws(
    own: tf.Tensor, size: int, rows: int, key: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`own`, then other rows drawn evenly and without replacement, and the chance of each."""
    if rows <= _SHUFFLED_UP_TO * size:
        draws = tf.argsort(tf.random.stateless_uniform([rows], key, dtype=tf.float64, alg="philox"))
    else:  # At most an eighth are repeats, so these fall short with a chance below 1e-20.
        draws = tf.random.stateless_uniform([2 * size + 64], key, 0, rows, tf.int64, alg="philox")
    keys = tf.unique(tf.concat([own, tf.cast(draws, tf.int32)], 0)).y[:size]
    chance = tf.cast((size - tf.size(own)) / (rows - tf.size(own)), tf.float32)
    return keys, tf.where(tf.range(size) < tf.size(own), 1.0, chance)
