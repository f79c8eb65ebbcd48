"""Makes `FederatedData` of raw examples: classes, test split, partition, validation, scaling."""

import dataclasses
from typing import Any

import numpy as np

from tff_fl._internal.checks import refuse_given, whole_number
from tff_fl.data.clients import partitions
from tff_fl.data.clients.classes import check_tested_classes, settle_classes
from tff_fl.data.clients.examples import arrays_of
from tff_fl.data.clients.federated_data import FederatedData, with_source
from tff_fl.data.clients.forming import form_examples
from tff_fl.data.clients.groups import Groups, narrow
from tff_fl.data.clients.names import POOLED, Names
from tff_fl.data.clients.partitions import ClientRows
from tff_fl.data.clients.population import Population
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.data.copies import refuse_repeats
from tff_fl.data.decisions import tie_without_privacy
from tff_fl.data.options import Options

_OF_CLASSES = "labels_are_classes", "test_only_classes"


def deal(raw: RawData, options: Options) -> FederatedData:
    """Splits the examples, deals them to clients, and scales them by the training clients' rows."""
    seed, fraction = options.seed, options.validation_fraction
    raw.settings |= options.given("keep_repeats")
    _settle_task(raw, options)
    sides = _split_rows(raw, options)
    _check_tested_classes(raw, options, *sides)
    if options.refuses_copies:
        refuse_repeats(raw)
    held = _partition_rows(raw, *sides, options)
    if options.test_clients is not None:
        held = _with_fewer_tested(held, options.test_clients, seed)
        raw.settings["test_clients"] = options.test_clients
    raw.settings |= {"validation_fraction": fraction, "seed": seed} | options.given(*_OF_CLASSES)
    held = held.with_validation(fraction, seed)
    examples, described = form_examples(raw, options, held.train.rows)
    concluded = raw.conclude(options, _tie_in_dealing(raw, options))
    train, test, validation = held.populations(examples)
    data = FederatedData(train, test, validation, **described, **concluded)
    optional = {"owners": raw.owners, "is_test": raw.is_test, "kept": raw.kept}
    given = {name: array for name, array in optional.items() if array is not None}
    names = Names.of(raw.client_names)
    if raw.mapped:
        source: list[Any] = [raw.class_names, raw.mapped.x.identity, list(given)]
        return with_source(data, source, [raw.y, names.as_array(), *given.values()])
    source = [raw.class_names, names.as_list(), list(given)]
    further = arrays_of(raw.parts) if raw.parts else []
    return with_source(data, source, [raw.x, raw.y, *given.values(), *further])


def undealt(raw: RawData, options: Options) -> FederatedData:
    """Makes data that is not dealt: `test` has what the source marks so, and `train` any others."""
    _settle_task(raw, options)
    examples, described = form_examples(raw, options, None)
    rows = raw.rows
    is_test = np.zeros(len(rows), bool) if raw.is_test is None else raw.is_test[rows]
    names = [POOLED] if raw.owners is None else raw.client_names

    def population(own: np.ndarray) -> Population:
        owners = np.zeros(len(own), np.int64) if raw.owners is None else raw.owners[own]
        groups = Groups.by_owner(own, owners, len(names))
        return Population(examples, names, groups.only(groups.sizes() > 0))

    concluded = raw.conclude(options)
    described |= {name: concluded[name] for name in ("notes", "settings", "schema")}
    return FederatedData(population(rows[~is_test]), population(rows[is_test]), None, **described)


def _settle_task(raw: RawData, options: Options) -> None:
    if raw.class_names is not None:
        raw.schema_fields.setdefault("task", "classification")
        settle_classes(raw, options)
    elif task := raw.settings.get("task"):
        raw.schema_fields["task"] = task
    if raw.class_names is None and raw.parts.y is None:
        refuse_given("a task without classes", **options.given(*_OF_CLASSES))


def _check_tested_classes(
    raw: RawData, options: Options, train_rows: np.ndarray, test_rows: np.ndarray
) -> None:
    # A random fifth may well take all of a rare class.
    if raw.is_test is None or raw.class_names is None or raw.schema_fields["task"] == "tokens":
        return
    is_meant = options.test_only_classes or options.schema.classes or options.schema.earlier_rules
    refuse = not is_meant and not raw.is_public
    raw.notes += check_tested_classes(raw.origin, raw.labels, train_rows, test_rows, refuse=refuse)


def _tie_in_dealing(raw: RawData, options: Options) -> str | None:
    """Describes how the split or the partition ties clients together.

    In a built-in set, which is public, the clients to protect are the ones that it is dealt to.
    """
    partition = raw.settings["partition"]
    if partition == "natural":
        by_draw = "One draw over all clients' rows decided the test split."
        return tie_without_privacy(options, by_draw if raw.is_test is None else None)
    if raw.is_public:
        return None
    if raw.owners is not None:
        return (
            f"The partition {partition!r} spreads each client of the source over many, so epsilon "
            "would protect none of them. Use the natural partition."
        )
    if partition != "iid":
        return (
            f"The partition {partition!r} deals by all examples' labels, so one client's labels "
            "change what the others hold. Use 'iid', or name each example's client in the data."
        )
    return None


def _with_fewer_tested(held: ClientRows, count: int, seed: int) -> ClientRows:
    test = held.test
    tested = test.ids()[test.sizes() > 0]
    if whole_number("test_clients", count, minimum=1) > len(tested):
        raise ValueError(
            f"test_clients is {count}, and the test examples belong to {len(tested)}. Ask for "
            "fewer, or deal a pooled test set to the clients with test_by_client."
        )
    chosen = stream(seed, Draw.TEST_CLIENTS).choice(tested, count, replace=False)
    is_chosen = np.isin(np.arange(test.ids()[-1] + 1), chosen)
    return dataclasses.replace(held, test=test.only(is_chosen))


def _split_rows(raw: RawData, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training rows and the test rows: the source's own, or with a fifth held out."""
    rows = narrow(raw.rows)
    if raw.is_test is not None:
        is_test = raw.is_test[rows]
        if is_test.all() or not is_test.any():
            raise ValueError(
                f"{raw.origin}: {'every' if is_test.any() else 'no'} example is a test example; "
                "give both kinds, or give no split and a fifth is held out."
            )
    else:
        owners = np.zeros(len(rows), np.int64) if raw.owners is None else raw.owners[rows]
        if options.private and raw.owners is not None:
            is_test = partitions.hold_out_fifth_by_name(owners, raw.client_names, options.seed)
        else:
            is_test = partitions.hold_out_fifth(owners, options.seed)
        if not is_test.any():
            raise ValueError(
                f"{raw.origin}: no client has the three examples that it takes to hold one out "
                "for testing; add examples, or check which column or array names the clients."
            )
    return rows[~is_test], rows[is_test]


def _partition_rows(
    raw: RawData, train_rows: np.ndarray, test_rows: np.ndarray, options: Options
) -> ClientRows:
    """Gives the rows to clients, and notes the options that applied."""
    partition = options.partition or ("iid" if raw.owners is None else "natural")
    settings = raw.settings
    settings["partition"] = partition
    if partition == "natural":
        return _natural_clients(raw, train_rows, test_rows, options)

    most = len(train_rows) // (2 if partition == "shards" else 1)
    count = options.num_clients or min(most, 20 if len(train_rows) < 10_000 else 100)
    if count > most:
        raise ValueError(
            f"num_clients={count} is too many for the {len(train_rows)} training examples of "
            f"{raw.origin}; use at most {most}."
        )
    settings["num_clients"] = count
    if partition == "iid":
        owners = partitions.deal_iid(len(train_rows), count, options.seed)
    elif raw.class_names is None or raw.y.ndim > 1:
        raise ValueError(f"partition={partition} needs one class per example; use iid or natural.")
    elif partition == "shards":
        owners = partitions.deal_shards(raw.y[train_rows], count, options.seed)
    else:
        alpha = settings["dirichlet_alpha"] = options.dirichlet_alpha or 0.5
        owners = partitions.deal_dirichlet(raw.y[train_rows], count, alpha, options.seed)
    names = Names(np.append(np.arange(count).astype(f"U{len(str(count))}"), POOLED))
    train = Groups.by_owner(train_rows, owners, count)
    if not options.test_by_client:
        return ClientRows(names, train, Groups.of({count: test_rows}))
    settings["test_by_client"] = True
    takers = _test_owners(raw, train_rows, owners, test_rows, options.seed)
    return ClientRows(names, train, Groups.by_owner(test_rows, takers, count))


def _test_owners(
    raw: RawData, train_rows: np.ndarray, owners: np.ndarray, test_rows: np.ndarray, seed: int
) -> np.ndarray:
    has_classes = raw.class_names is not None and raw.y.ndim == 1
    labels = raw.y if has_classes else np.zeros(len(raw.y), np.int8)
    return partitions.deal_alike(labels[test_rows], labels[train_rows], owners, seed)


def _natural_clients(
    raw: RawData, train_rows: np.ndarray, test_rows: np.ndarray, options: Options
) -> ClientRows:
    if raw.owners is None:
        raise ValueError(
            f"{raw.origin} names no clients, so partition=natural does not apply; "
            "use iid, dirichlet or shards (or, for a table, set client_column)."
        )
    if options.num_clients is not None:
        raise ValueError(
            f"num_clients does not apply to the natural clients of {raw.origin}; "
            "leave it out, or set partition to iid, dirichlet or shards."
        )
    if options.test_by_client:
        raise ValueError(
            f"test_by_client does not apply to the natural clients of {raw.origin}, who have "
            "their own test examples; leave it out, or set partition to iid, dirichlet or shards."
        )
    sides = train_rows, test_rows
    return ClientRows.of_owners(raw.client_names, raw.owners, sides, raw.notes, options.private)
