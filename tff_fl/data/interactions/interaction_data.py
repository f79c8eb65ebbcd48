"""Splits users' interactions, and makes an example of each: an item, and its user's other items."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tff_fl.data.clients.federated_data import FederatedData, with_source
from tff_fl.data.clients.partitions import ClientRows, hold_out_last_fifth
from tff_fl.data.clients.streams import Draw, name_key, stream
from tff_fl.data.decisions import tie_without_privacy
from tff_fl.data.interactions.interaction_table import Interactions
from tff_fl.data.options import Options
from tff_fl.data.series.series_files import LEFT_OUT, TEST, TRAIN

TASK = "recommendation"
# The numbers before the items'. With `START` no history is all padding, whose mean would be 0 / 0.
RESERVED = ("<none>", "<start>")
NONE, START = range(len(RESERVED))


@dataclasses.dataclass(frozen=True)
class Histories:
    """An example for each interaction. `y` is its item, and `x` holds other items of its user.

    Those come from `known[starts[row]:stops[row]]`, which has only training interactions. They are
    the `length` that end at `places[row]`, or the first `length` if too few lie before it.
    """

    known: np.ndarray  # The numbered items of training interactions, by user and then in order.
    starts: np.ndarray
    stops: np.ndarray
    places: np.ndarray  # Where `known` has the example's own item. If it is held out, its stop.
    y: np.ndarray
    length: int
    as_read: np.ndarray  # A digest of the names of each example's user and item.

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, stops, places = (a[rows, None] for a in (self.starts, self.stops, self.places))
        at = np.maximum(starts, places - self.length) + np.arange(self.length, dtype=np.int32)
        at += at >= places
        x = self.known.take(at, mode="clip") * (at < stops)
        x[x[:, 0] == NONE, 0] = START
        return x, self.y[rows]

    def content(self) -> tuple[np.ndarray, ...]:
        return self.known, self.starts, self.stops, self.places, self.y, np.array(self.length)

    def seen(self, row: int) -> np.ndarray:
        """Returns all items that the history of an example is drawn from, which are not ranked."""
        return self.known[self.starts[row] : self.stops[row]]


@dataclasses.dataclass(frozen=True, eq=False)
class InteractionData(FederatedData):
    """A client is a user. `y` is the number of an item, and `x` holds other items of that user.

    `class_names` has the name of each number. The items begin at 2. In `x`, 0 is padding, and 1
    stands alone for a user with no other item. In `y`, 0 is a held-out item that has no number.
    `validation` holds the last fifth of its users' training items, and the rest is their `x`.
    """

    def popularity(self) -> np.ndarray:
        """Counts the training clients that have each of `class_names`."""
        examples = self.train._examples
        assert isinstance(examples, Histories)
        return np.bincount(examples.y[self.train._rows.rows], minlength=self.num_classes or 0)


def deal_interactions(
    found: Interactions, history: int, max_items: int | None, options: Options
) -> InteractionData:
    """Makes a client of each user, and numbers the items that the training clients have."""
    digests = _digests(found)
    order = _in_order(found, digests, options.seed)
    users, items, digests = found.users[order], found.items[order], digests[order]
    is_test = hold_out_last_fifth(users) if found.sides is None else found.sides[order] == TEST
    if is_test.all() or not is_test.any():
        raise ValueError(
            f"{found.origin}: no user has the three items that it takes to hold one out for "
            "testing; check client_column and item_column, or add interactions."
            if found.sides is None
            else f"{found.origin}: the split leaves nothing for "
            f"{'training' if is_test.all() else 'testing'}; correct it, or set split_column=''."
        )
    if found.sides is None:
        which = "A random fifth" if found.times is None else "The latest fifth"
        found.notes.append(f"{which} of each user's items is for testing.")
    sides = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    held = ClientRows.of_owners(found.user_names, users, sides, found.notes, options.private)
    held = held.with_validation(options.validation_fraction, options.seed)

    names = _item_names(found, items[held.train.rows], max_items, options)
    number_of = {name: number for number, name in enumerate(names, len(RESERVED))}
    y = np.array([number_of.get(name, NONE) for name in found.item_names], np.int32)[items]
    held = dataclasses.replace(held, train=held.train.with_rows((y != NONE)[held.train.rows]))
    _account_for_items(found, held, y, len(sides[0]))

    is_known = ~is_test & (y != NONE)
    before = np.concatenate([[0], np.cumsum(is_known)]).astype(np.int32)
    edges = before[np.searchsorted(users, np.arange(len(found.user_names) + 1))]
    starts, stops = edges[users], edges[users + 1]
    places = np.where(is_test, stops, before[:-1])
    if held.validation:
        rows = np.sort(held.validation.rows)
        rows = rows[hold_out_last_fifth(users[rows])]
        if not len(rows):
            raise ValueError(
                "No validation client has the three training items that it takes to hold one out; "
                "raise validation_fraction."
            )
        first_held_out = rows[np.searchsorted(users[rows], users[rows])]
        places[rows] = stops[rows] = before[first_held_out]
        validation = held.validation.with_rows(np.isin(held.validation.rows, rows))
        held = dataclasses.replace(held, validation=validation)

    found.schema_fields |= {"task": TASK, "input_shape": (history,), "items": names}
    data = InteractionData(
        *held.populations(Histories(y[is_known], starts, stops, places, y, history, digests)),
        input_shape=(history,),
        class_names=(*RESERVED, *names),
        feature_names=None,
        scaling=None,
        **found.conclude(options, tie_without_privacy(options, None)),
    )
    by_digest = np.argsort(digests)
    columns = (each[order] for each in (found.sides, found.times) if each is not None)
    return with_source(data, [], [each[by_digest] for each in (digests, *columns)])


def _digests(found: Interactions) -> np.ndarray:
    """Digests each row's pair of names. Runs store these, so they are part of the stored format."""

    def keys(names: Sequence[str]) -> np.ndarray:
        return np.array([name_key(name) >> 64 for name in names], np.uint64)

    users, items = keys(found.user_names), keys(found.item_names)
    return _scrambled(_scrambled(users)[found.users] + items[found.items])


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Maps 64-bit numbers one to one to others that look random, as SplitMix64 does."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers


def _in_order(found: Interactions, digests: np.ndarray, seed: int) -> np.ndarray:
    """Lists the rows that count, by user and time. Of a user's rows with one item, one counts.

    Where times are equal or absent the seed and the names decide, and never the order of the rows.
    """
    times = [] if found.times is None else [found.times]
    sides = np.full(len(digests), TRAIN) if found.sides is None else found.sides
    pairs = found.users * len(found.item_names) + found.items
    order = np.lexsort((*times, sides, pairs))  # So that one is the first for training, if any.
    is_first = np.diff(pairs[order], prepend=-1) != 0
    firsts, repeats = order[is_first], order[~is_first]
    is_across = sides[repeats] != sides[firsts[np.cumsum(is_first)[~is_first] - 1]]
    if count := np.sum(is_across & (sides[repeats] == TEST)):
        found.notes.append(
            f"Test rows dropped since their user has the same item for training: {count:,}."
        )
    if count := np.sum(~is_across):
        found.notes.append(f"Rows dropped since their user has the same item already: {count:,}.")
    rows = firsts[sides[firsts] != LEFT_OUT]
    salt = stream(seed, Draw.TEST_SPLIT).integers(2**64, dtype=np.uint64)
    draws = _scrambled(digests[rows] ^ salt)
    return rows[np.lexsort((draws, *(each[rows] for each in times), found.users[rows]))]


def _item_names(
    found: Interactions, trained: np.ndarray, max_items: int | None, options: Options
) -> tuple[str, ...]:
    """Returns the schema's items, or else those of `trained` from the commonest down."""
    if names := options.schema.items:
        if max_items is not None and max_items < len(names):
            raise ValueError(
                f"max_items is {max_items}, and the schema has {len(names):,} items; leave the "
                "option out, or change the schema."
            )
        return names
    found.decided_by_all.append("the items")
    counts = np.bincount(trained)
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if len(commonest) < 2:
        raise ValueError(
            f"{found.origin}: the training clients have only the item "
            f"{found.item_names[commonest[0]]!r}, so there is nothing to rank; check item_column."
        )
    return tuple(found.item_names[at] for at in commonest[:max_items])


def _account_for_items(found: Interactions, held: ClientRows, y: np.ndarray, total: int) -> None:
    """Notes the interactions whose item has no number, and refuses a test of nothing else."""
    tested = y[held.test.rows]
    if not tested.any():
        raise ValueError(
            f"{found.origin}: no test item is among those of the training clients or of the "
            "schema, so none could be recommended; check item_column, the split and any schema."
        )
    total -= len(held.validation.rows) if held.validation else 0
    if lost := total - len(held.train.rows):
        found.notes.append(f"Training interactions with other items, which are left out: {lost:,}.")
    if missed := np.sum(tested == NONE):
        found.notes.append(
            f"Test interactions with an item that the model lacks, which count as missed: "
            f"{missed:,} of {len(tested):,}."
        )
