"""Pooled examples -> FederatedData: test split, partition, validation clients, then scaling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_fl.choices import PARTITIONS
from tff_fl.data.checks import listed, refuse_given, whole_number
from tff_fl.data.clients import partitions
from tff_fl.data.clients.examples import StoredExamples
from tff_fl.data.clients.federated_data import FederatedData, with_source
from tff_fl.data.clients.pool import Pool
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.scaling import Scaling, measure_scaling


@dataclasses.dataclass(frozen=True)
class Dealing:
    """The options that all sources of labelled examples share."""

    partition: str | None
    num_clients: int | None
    dirichlet_alpha: float | None
    validation_fraction: float
    scale_features: bool
    seed: int

    def __post_init__(self) -> None:
        if self.partition not in (None, *PARTITIONS):
            raise ValueError(
                f"partition must be one of {listed(PARTITIONS)}, not {self.partition!r}."
            )
        if self.num_clients is not None:
            whole_number("num_clients", self.num_clients, minimum=1)
        if self.partition != "dirichlet":
            refuse_given("any partition but 'dirichlet'", dirichlet_alpha=self.dirichlet_alpha)
        elif self.dirichlet_alpha is not None and not 0 < self.dirichlet_alpha < math.inf:
            raise ValueError(f"dirichlet_alpha must be above 0, not {self.dirichlet_alpha}.")


@dataclasses.dataclass(frozen=True)
class Holdings:
    """Who holds which rows. The clients that have training rows come first in `names`."""

    names: Sequence[str]
    train: list[np.ndarray]
    test: dict[int, np.ndarray]

    @classmethod
    def of_clients(
        cls, names: Sequence[str], train: list[np.ndarray], test: list[np.ndarray], notes: list[str]
    ) -> "Holdings":
        """From each client's rows. One with nothing to train on must never fill a cohort's seat."""
        training = [index for index, rows in enumerate(train) if len(rows)]
        idle = [index for index, rows in enumerate(train) if not len(rows)]
        if idle:
            notes.append(
                f"Clients with no training example, which are never sampled: {len(idle)} "
                f"({listed((names[index] for index in idle), 3)})."
            )
        order = training + [index for index in idle if len(test[index])]
        return cls(
            [names[index] for index in order],
            [train[index] for index in training],
            {id: test[index] for id, index in enumerate(order)},
        )

    def hold_out(
        self, fraction: float, seed: int
    ) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """The rows of the clients that train, and those of the validation clients."""
        held = partitions.choose_validation(len(self.train), fraction, seed)
        training = {id: rows for id, rows in enumerate(self.train) if id not in held}
        return training, {id: self.train[id] for id in held}


def deal(pool: Pool, options: Dealing) -> FederatedData:
    train_rows, test_rows = _split(pool, options.seed)
    holdings, settings = _partition(pool, train_rows, test_rows, options)
    train, validation = holdings.hold_out(options.validation_fraction, options.seed)
    settings |= {"validation_fraction": options.validation_fraction, "seed": options.seed}

    x, scaling = pool.x, None
    imputed = pool.has_feature_rows and bool(np.isnan(x).any())
    if pool.has_feature_rows:
        x, scaling = _prepare_features(pool, np.concatenate(list(train.values())), options)
        settings["scale_features"] = options.scale_features
    elif not options.scale_features:
        refuse_given(f"{pool.origin}, which holds no rows of features", scale_features=False)

    examples = StoredExamples(x, pool.y)
    data = FederatedData(
        train=Population(examples, holdings.names, train),
        test=Population(examples, holdings.names, holdings.test),
        validation=Population(examples, holdings.names, validation) if validation else None,
        input_shape=x.shape[1:],
        class_names=pool.class_names,
        feature_names=pool.feature_names,
        scaling=scaling,
        notes=tuple(pool.notes),
        settings=pool.settings | settings,
        imputed=imputed,
    )
    optional = {"owners": pool.owners, "is_test": pool.is_test, "kept": pool.kept}
    given = {name: array for name, array in optional.items() if array is not None}
    names = [pool.class_names, pool.client_names, list(given)]
    return with_source(data, names, [pool.x, pool.y, *given.values()])


def _split(pool: Pool, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rows = np.arange(len(pool.x)) if pool.kept is None else pool.kept
    if pool.is_test is not None:
        is_test = pool.is_test[rows]
        if is_test.all() or not is_test.any():
            raise ValueError(
                f"{pool.origin}: {'every' if is_test.any() else 'no'} example is a test example; "
                "give both kinds, or give no split and a fifth is held out."
            )
    else:
        owners = np.zeros(len(rows), np.int64) if pool.owners is None else pool.owners[rows]
        is_test = partitions.hold_out_fifth(owners, seed)
        if not is_test.any():
            raise ValueError(
                f"{pool.origin}: no client has the three examples that it takes to hold one out "
                "for testing; add examples, or check which column or array names the clients."
            )
    return rows[~is_test], rows[is_test]


def _partition(
    pool: Pool, train_rows: np.ndarray, test_rows: np.ndarray, options: Dealing
) -> tuple[Holdings, dict[str, Any]]:
    partition = options.partition or ("iid" if pool.owners is None else "natural")
    settings: dict[str, Any] = {"partition": partition}
    if partition == "natural":
        return _natural_holdings(pool, train_rows, test_rows, options), settings

    most = len(train_rows) // (2 if partition == "shards" else 1)
    count = options.num_clients or min(most, 20 if len(train_rows) < 10_000 else 100)
    if count > most:
        raise ValueError(
            f"num_clients={count} is too many for the {len(train_rows)} training examples of "
            f"{pool.origin}; use at most {most}."
        )
    settings["num_clients"] = count
    if partition == "iid":
        owners = partitions.deal_iid(len(train_rows), count, options.seed)
    elif pool.class_names is None or pool.y.ndim > 1:
        raise ValueError(f"partition={partition} needs one class per example; use iid or natural.")
    elif partition == "shards":
        owners = partitions.deal_shards(pool.y[train_rows], count, options.seed)
    else:
        alpha = settings["dirichlet_alpha"] = options.dirichlet_alpha or 0.5
        owners = partitions.deal_dirichlet(pool.y[train_rows], count, alpha, options.seed)
    names = [*map(str, range(count)), "all"]
    train = partitions.group_rows(train_rows, owners, count)
    return Holdings(names, train, {count: test_rows}), settings


def _natural_holdings(
    pool: Pool, train_rows: np.ndarray, test_rows: np.ndarray, options: Dealing
) -> Holdings:
    if pool.owners is None:
        raise ValueError(
            f"{pool.origin} names no clients, so partition=natural does not apply; "
            "use iid, dirichlet or shards (or, for a table, set client_column)."
        )
    if options.num_clients is not None:
        raise ValueError(
            f"num_clients does not apply to the natural clients of {pool.origin}; "
            "leave it out, or set partition to iid, dirichlet or shards."
        )
    train, test = (
        partitions.group_rows(rows, pool.owners[rows], len(pool.client_names))
        for rows in (train_rows, test_rows)
    )
    return Holdings.of_clients(pool.client_names, train, test, pool.notes)


def _prepare_features(
    pool: Pool, train_rows: np.ndarray, options: Dealing
) -> tuple[np.ndarray, Scaling | None]:
    """Fills gaps and standardises in float64, where a large offset costs no precision."""
    x = pool.x.astype(np.float64)
    pool.check_finite(x, "a feature", allow_nan=True)
    names = pool.feature_names or tuple(map(str, range(x.shape[1])))
    scaling = measure_scaling([x[train_rows]], names)
    is_missing = np.isnan(x)
    if is_missing.any():
        np.copyto(x, scaling.mean, where=is_missing)
        pool.notes.append(
            f"Missing values replaced by their column's training mean: {is_missing.sum()}, "
            f"in {listed(np.array(names)[is_missing.any(axis=0)])}."
        )
    if not options.scale_features:
        return x.astype(np.float32), None
    x -= scaling.mean
    x /= scaling.std
    return x.astype(np.float32), scaling
