"""Who holds which rows: artificial partitions, the test split and the validation clients."""

import dataclasses
import heapq
from collections.abc import Sequence

import numpy as np

from tff_fl._internal.checks import listed
from tff_fl.data.clients.examples import Examples
from tff_fl.data.clients.groups import Groups, narrow
from tff_fl.data.clients.names import Names
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.streams import Draw, name_key, stream


@dataclasses.dataclass(frozen=True)
class ClientRows:
    """Which rows each client holds. With `private`, its name decides what is drawn for it."""

    names: Names
    train: Groups
    test: Groups
    private: bool = False
    validation: Groups | None = None

    @classmethod
    def of_owners(
        cls,
        names: Sequence[str],
        owners: np.ndarray,
        sides: tuple[np.ndarray, np.ndarray],
        notes: list[str],
        private: bool = False,
    ) -> "ClientRows":
        """Gives the training rows and the test rows, `sides`, to the clients that own them.

        A client with nothing to train on is only tested, so that it never fills a cohort's seat.
        """
        train, test = (Groups.by_owner(rows, owners[rows], len(names)) for rows in sides)
        names, trains = Names.of(names), train.sizes() > 0
        training, idle = np.flatnonzero(trains), np.flatnonzero(~trains)
        if len(idle):
            notes.append(
                f"Clients with no training example, which are never sampled: {len(idle)} "
                f"({listed(names[idle], 3)})."
            )
        if private:  # Each keeps its id, which would otherwise depend on the others' rows.
            return cls(names, train.only(trains), test.only(trains | (test.sizes() > 0)), True)
        order = np.concatenate([training, idle[test.sizes()[idle] > 0]])
        return cls(names[order], train.renumbered(training), test.renumbered(order))

    def with_validation(self, fraction: float, seed: int) -> "ClientRows":
        """Holds out that share of the training clients, and at least one unless it is 0."""
        if not 0 <= fraction < 1:
            raise ValueError(f"validation_fraction must be at least 0 and below 1, not {fraction}.")
        if not fraction:
            return self
        ids, is_held = self.train.ids(), np.zeros(len(self.names), bool)
        if self.private:
            is_held[ids] = _validation_by_name(self.names[ids], fraction, seed)
        else:
            is_held[ids[_validation_by_draw(len(ids), fraction, seed)]] = True
        train, validation = self.train.only(~is_held), self.train.only(is_held)
        return dataclasses.replace(self, train=train, validation=validation)

    def populations(self, examples: Examples) -> tuple[Population, Population, Population | None]:
        """Returns the clients for training, for testing and for validation."""

        def population(rows: Groups) -> Population:
            return Population(examples, self.names, rows, self.private)

        validation = population(self.validation) if self.validation else None
        return population(self.train), population(self.test), validation


def hold_out_fifth(owners: np.ndarray, seed: int) -> np.ndarray:
    """Marks a fifth of each owner's rows, to the nearest row: none of one or two."""
    shuffled = narrow(stream(seed, Draw.TEST_SPLIT).permutation(len(owners)))
    groups = Groups.by_owner(shuffled, owners[shuffled], int(owners.max()) + 1)
    fifths = (groups.sizes() + 2) // 5
    runs = np.column_stack([fifths, groups.sizes() - fifths]).reshape(-1)
    is_test = np.zeros(len(owners), bool)
    is_test[groups.rows] = np.tile([True, False], len(groups)).repeat(runs)
    return is_test


def hold_out_fifth_by_name(owners: np.ndarray, names: Sequence[str], seed: int) -> np.ndarray:
    """Marks a fifth of each owner's rows by its name's own draw, whatever rows the others have."""
    is_test = np.zeros(len(owners), bool)
    for owner, rows in Groups.of_owners(owners, len(names)).items():
        if fifth := (len(rows) + 2) // 5:
            generator = stream(seed, Draw.TEST_SPLIT, name_key(names[owner]))
            is_test[generator.permutation(rows)[:fifth]] = True
    return is_test


def hold_out_last_fifth(owners: np.ndarray) -> np.ndarray:
    """Marks the last fifth of each owner's rows, which must be sorted by owner."""
    sizes = np.bincount(owners)
    return np.arange(len(owners)) >= (np.cumsum(sizes) - (sizes + 2) // 5)[owners]


def _validation_by_name(names: Sequence[str], fraction: float, seed: int) -> np.ndarray:
    """Marks each client with the probability `fraction`, whoever else there is."""
    draws = np.array([stream(seed, Draw.VALIDATION, name_key(name)).random() for name in names])
    if (is_held := draws < fraction).all() or not is_held.any():
        raise ValueError(
            f"Under privacy each client is held out by a draw of its own, and validation_fraction="
            f"{fraction} took {'all' if is_held.any() else 'none'} of the {len(names)}; change it, "
            "or the seed."
        )
    return is_held


def _validation_by_draw(count: int, fraction: float, seed: int) -> np.ndarray:
    """Draws the places, among `count` training clients, of those to hold out."""
    if (held := max(1, round(fraction * count))) >= count:
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {count} clients to train; lower it."
        )
    return stream(seed, Draw.VALIDATION).permutation(count)[:held]


def deal_iid(size: int, count: int, seed: int) -> np.ndarray:
    """Draws each row's client at random. The clients' sizes differ by at most one."""
    return stream(seed, Draw.PARTITION).permutation(size) % count


def deal_shards(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Draws each row's client as McMahan et al. do: sort by label, cut shards, deal two each."""
    generator = stream(seed, Draw.PARTITION)
    shuffled = generator.permutation(len(labels))
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    shard_owners = generator.permutation(2 * count) // 2
    owners = np.empty(len(labels), np.int64)
    owners[by_label] = shard_owners[np.arange(len(labels)) * 2 * count // len(labels)]
    return owners


def deal_dirichlet(labels: np.ndarray, count: int, alpha: float, seed: int) -> np.ndarray:
    """Draws each row's client. Every class is shared out in proportions from Dirichlet(alpha)."""
    generator = stream(seed, Draw.PARTITION)
    owners = np.empty(len(labels), np.int64)
    for rows in Groups.of_owners(labels).values():
        shares = generator.dirichlet(np.full(count, alpha))
        owners[rows] = generator.choice(count, len(rows), p=shares)
    _fill_empty_clients(owners, count, generator)
    return owners


def deal_alike(
    labels: np.ndarray, dealt_labels: np.ndarray, dealt_owners: np.ndarray, seed: int
) -> np.ndarray:
    """Draws each row's client, which gets the same share of a class as of the dealt rows."""
    generator = stream(seed, Draw.TEST_PARTITION)
    classes = int(max(labels.max(), dealt_labels.max())) + 1
    holders = Groups.by_owner(dealt_owners, dealt_labels, classes)
    owners = np.empty(len(labels), np.int64)
    for label, rows in Groups.of_owners(labels, classes).items():
        if len(rows):
            # Even steps from a random start, so that rounding favours no client.
            line = np.sort(holders[label] if len(holders[label]) else dealt_owners)
            steps = np.arange(len(rows)) * len(line) + generator.integers(len(line))
            owners[generator.permutation(rows)] = line[steps // len(rows)]
    return owners


def _fill_empty_clients(owners: np.ndarray, count: int, generator: np.random.Generator) -> None:
    """Gives each client that drew nothing one row of the largest, so that all can train."""
    groups = Groups.of_owners(owners, count)
    sizes = groups.sizes()
    empty = np.flatnonzero(sizes == 0).tolist()
    givers = np.argsort(-sizes, kind="stable")[: len(empty)].tolist()
    largest_first = [(-int(sizes[id]), id) for id in givers]  # Being sorted, it is a heap.
    for taker in empty:
        negative_size, giver = largest_first[0]
        rows, at = groups[giver], generator.integers(-negative_size)
        owners[rows[at]] = taker
        rows[at:-1] = rows[at + 1 :]
        heapq.heapreplace(largest_first, (negative_size + 1, giver))
