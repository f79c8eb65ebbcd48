"""Who holds which rows: artificial partitions, the test split and the validation clients."""

import numpy as np

from tff_fl.data.clients.streams import Draw, stream


def group_rows(rows: np.ndarray, owners: np.ndarray, count: int) -> list[np.ndarray]:
    """For each of `count` owners, its `rows` in their given order."""
    ends = np.cumsum(np.bincount(owners, minlength=count))
    return np.split(rows[np.argsort(owners, kind="stable")], ends[:-1])


def hold_out_fifth(owners: np.ndarray, seed: int) -> np.ndarray:
    """Marks a fifth of each owner's rows, to the nearest row: none of one or two."""
    shuffled = stream(seed, Draw.TEST_SPLIT).permutation(len(owners))
    is_test = np.zeros(len(owners), bool)
    for rows in group_rows(shuffled, owners[shuffled], owners.max() + 1):
        is_test[rows[: round(len(rows) / 5)]] = True
    return is_test


def choose_validation(count: int, fraction: float, seed: int) -> set[int]:
    """The ids to hold out of `count` training clients: at least one, unless `fraction` is 0."""
    if not 0 <= fraction < 1:
        raise ValueError(f"validation_fraction must be at least 0 and below 1, not {fraction}.")
    held = max(1, round(fraction * count)) if fraction else 0
    if held >= count:
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {count} clients to train; lower it."
        )
    return set(stream(seed, Draw.VALIDATION).permutation(count)[:held].tolist())


def deal_iid(size: int, count: int, seed: int) -> np.ndarray:
    """Each row's client. Sizes differ by at most one."""
    return stream(seed, Draw.PARTITION).permutation(size) % count


def deal_shards(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's client, as in McMahan et al.: sort by label, cut 2 x count shards, deal two."""
    generator = stream(seed, Draw.PARTITION)
    shuffled = generator.permutation(len(labels))
    by_label = shuffled[np.argsort(labels[shuffled], kind="stable")]
    shard_owners = generator.permutation(2 * count) // 2
    owners = np.empty(len(labels), np.int64)
    owners[by_label] = shard_owners[np.arange(len(labels)) * 2 * count // len(labels)]
    return owners


def deal_dirichlet(labels: np.ndarray, count: int, alpha: float, seed: int) -> np.ndarray:
    """Each row's client. Every class is shared out in proportions drawn from Dirichlet(alpha)."""
    generator = stream(seed, Draw.PARTITION)
    owners = np.empty(len(labels), np.int64)
    for rows in group_rows(np.arange(len(labels)), labels, labels.max() + 1):
        shares = generator.dirichlet(np.full(count, alpha))
        owners[rows] = generator.choice(count, len(rows), p=shares)
    # A client that drew nothing takes one row of the largest, so that all `count` can train.
    sizes = np.bincount(owners, minlength=count)
    for empty in np.flatnonzero(sizes == 0):
        largest = sizes.argmax()
        owners[generator.choice(np.flatnonzero(owners == largest))] = empty
        sizes[largest] -= 1
    return owners
