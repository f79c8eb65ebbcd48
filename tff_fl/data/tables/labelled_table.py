"""Reads a table that has a label in each row: a class, quantities, or columns of yes and no."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tff_fl._internal.checks import listed, refuse_given
from tff_fl.data.clients.labels import TRUTHS, Labels, are_counting, encode_labels, truth_of
from tff_fl.data.clients.names import lookalike_notes, number_names
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.decisions import Decisions
from tff_fl.data.options import Options
from tff_fl.data.schemas import columns as schema_columns
from tff_fl.data.schemas.columns import Column, names_of
from tff_fl.data.tables import column_roles, feature_columns, nested_cells, numeric
from tff_fl.data.tables.feature_columns import own_categories
from tff_fl.data.tables.split_column import Split, read_split
from tff_fl.data.tables.table import Table


def expected_columns(options: Options) -> list[str]:
    """Lists the names by which a file's header is told from any titles above it."""
    labels = options.named_labels or names_of(options.schema.targets) or ["label"]
    labels = [] if options.task == "tokens" else labels
    return [name for name in (options.client_column, *labels, *options.named_features) if name]


def read_labelled_table(table: Table, options: Options) -> RawData:
    """Finds the clients, the labels, the split and the inputs among a table's columns."""
    schema, task, numbers = options.schema, options.task, numeric.NumberReader(options)
    client = column_roles.find_client_column(table, options.client_column, schema.client_column)
    labels = label_columns(table, client, options)
    table, has_text_labels = labelled_rows(table, labels, task, schema.classes)
    chosen = _named_features(table, options)
    table, split, owners, client_names, decisions = assign_rows(
        table, client, labels, chosen, options
    )
    if task:
        y, own = _read_targets(table, labels, task, numbers), None
    else:
        own = read_classes(table, labels[0], has_text_labels, numbers, options)
        y = own.indices

    taken, columns = {client, *labels, *split.columns}, None
    if image := nested_cells.find_image_column(table, taken, chosen, schema):
        x, names = nested_cells.read_image_column(table, image, options, decisions), [image]
        decisions.notes += [] if chosen else nested_cells.unused_column_notes(table, image, taken)
        decisions.schema_fields["image_column"] = image
    else:
        refuse_given(f"{table.origin}, whose inputs are no images", image_size=options.image_size)
        label = None if task or schema.earlier_rules else labels[0]
        chosen = chosen or feature_columns.choose(table, taken, label, owners, numbers, decisions)
        names = table.find_all(chosen, "feature_columns")
        column_roles.refuse_overlap("feature_columns", names, taken)
        columns = _columns(table, names, options, decisions)
        x, columns = feature_columns.encode(table, names, columns, numbers, decisions.notes)
    decisions.decided_by_all += ["the decimal mark"] * numbers.is_guess
    decisions.schema_fields["label_column"] = None if task else labels[0]
    is_one_label = not options.label_columns and len(labels) == 1
    used = {"label_column": labels[0]} if is_one_label else {"label_columns": tuple(labels)}
    column_roles.record_roles(
        decisions, options, client, split, numbers, **used, task=task, feature_columns=tuple(names)
    )
    label_of = Table(table.origin, {}, table.places, table.place_noun)  # It holds no cells.
    return RawData(
        table.origin,
        x,
        y,
        own and own.names,
        owners=None if client is None else owners,
        client_names=client_names,
        is_test=split.is_test,
        feature_names=schema_columns.input_names(columns) if columns else None,
        columns=columns,
        target_names=tuple(labels) if task else None,
        survey={"labels": own.kind} if own else {},
        label_place=lambda row: label_of.where(row, labels[0]),
        places=table.places,
        **vars(decisions),
    )


def assign_rows(
    table: Table, client: str | None, taken: Sequence[str], chosen: Sequence[str], options: Options
) -> tuple[Table, Split, np.ndarray, tuple[str, ...], Decisions]:
    """Finds each row's client and side of the split, and drops the rows that have none.

    `taken` are the columns of other roles, and `chosen` the named features. It returns the rows
    that are left, their split, their owners, the clients' names, and what was decided.
    """
    if client is not None:
        table = table.without(table.is_blank(client), f"without a client in {client!r}")
    split = read_split(
        table, {client, *taken}, options.split_column, options.test_cell, options.schema, chosen
    )
    if split.is_test is not None and split.is_left_out is not None:
        table = table.without(split.is_left_out, "validation")
        is_test = split.is_test[~split.is_left_out]
        split = dataclasses.replace(split, is_test=is_test, is_left_out=None)
    decisions = Decisions(notes=table.all_notes())
    split.record(decisions)
    if client is None:
        return table, split, np.zeros(len(table), np.int64), (), decisions
    owners, names = number_names(table.cells(client).by_row())
    decisions.notes += lookalike_notes("clients", names)
    return table, split, owners, names, decisions


def _named_features(table: Table, options: Options) -> list[str]:
    names = names_of(options.schema.features) or ()
    wanted = list(dict.fromkeys(_column_of(table, name) for name in names))
    return column_roles.find_named(
        table, "feature_columns", options.feature_columns, wanted, "features"
    )


def _column_of(table: Table, feature: str) -> str:
    """The vector of which the feature is an entry, or else its own name."""
    vector = schema_columns.vector_of(feature)
    found = table.matching(vector) if vector and not table.matching(feature) else []
    return found[0] if found and table.first_nested(found[0]) is not None else feature


def _columns(
    table: Table, names: list[str], options: Options, decisions: Decisions
) -> tuple[Column, ...]:
    """Describes the features as the schema does, with any categories that it leaves to the data."""
    schema = options.schema
    is_named = schema.features and names_of(schema.features)
    stated = {
        table.find(str(column.name), "the schema's features"): column
        for column in schema.features or ()
        if is_named and table.matching(str(column.name))
    }
    columns = [stated.get(name) or Column(name) for name in names]
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        is_open = not column.categories and column.mean is None and column.fill is None
        # A schema that says how its features are scaled was written of a table that was read.
        if not is_open or (is_named and schema.scale_features is not None):
            continue
        declared = table.declared.get(name)
        if name in table.class_names:
            found = declared = table.class_names[name]
        elif declared and options.private and table.columns[name].dtype != bool:
            found = declared
        elif numeric.column_kind(table, name) == "text":
            found = own_categories(table, name, decisions.notes, checked=not schema.earlier_rules)
        else:
            continue
        if found != declared:
            decisions.decided_by_all.append(f"the categories of {name!r}")
        columns[place] = dataclasses.replace(column, categories=found)
    return tuple(columns)


def label_columns(table: Table, client: str | None, options: Options) -> list[str]:
    """Finds the columns of labels: by the options, by the schema, or by their usual names."""
    one, many, task, schema = (
        options.label_column,
        options.label_columns,
        options.task,
        options.schema,
    )
    if one is None and many is None:
        one, many = schema.label_column, None if schema.label_column else names_of(schema.targets)
    if many is not None:
        refuse_given("a table that has label_columns", label_column=one)
        labels = table.find_all(many, "label_columns")
        column_roles.refuse_overlap("label_columns", labels, [client])
        if len(labels) > 1 and not task:
            raise ValueError(
                "An example has one class, so give one label_column; for several, set task to "
                "'multi_label' or 'regression'."
            )
        return labels
    label = column_roles.find_or_default(table, "label_column", one, *column_roles.USUAL_LABELS)
    if label is None or label == client:
        others = listed([name for name in table.columns if name != client], 30)
        choice = "label_columns to some" if task == "multi_label" else "label_column to one"
        if len(table.columns) == 1 and len(next(iter(table.columns)).split()) > 2:
            raise ValueError(
                f"{table.origin} seems to have spaces between its cells; save it with commas or "
                "tabs and a header, or read it yourself and call tff_fl.data.from_arrays."
            )
        raise ValueError(
            f"{table.origin}: set {choice} of {others}. If the labels are elsewhere, as in the "
            "files' names, add a column of them, or join them in pandas and call from_frame."
        )
    return [label]


def labelled_rows(
    table: Table, labels: Sequence[str], task: str | None, known: Sequence[str] | None
) -> tuple[Table, bool]:
    """Drops rows that lack a label, and tells whether labels are words. `known` are a schema's."""
    known = table.class_names.get(labels[0]) or known or table.declared.get(labels[0])
    if known:
        are_words = not task and not all(map(str.isdecimal, known))
    else:
        are_words = not task and _has_text_labels(table, labels[0])
    for label in labels:
        # Among words, "NA" and "None" may well be classes.
        is_unlabelled = table.is_blank(label) if are_words else numeric.is_missing(table, label)
        if task == "multi_label" and is_unlabelled.any():
            raise ValueError(
                f"{table.where(int(is_unlabelled.argmax()), label)}: the label is missing, which "
                "could mean 'no' or 'unknown'; write 0 in such cells, or remove their rows."
            )
        table = table.without(is_unlabelled, f"without a label in {label!r}")
    return table, are_words


def read_classes(
    table: Table, label: str, are_words: bool, numbers: numeric.NumberReader, options: Options
) -> Labels:
    """Encodes the labels by the classes that the file names, or under privacy its type, if any."""
    private, known = options.private, options.schema.classes
    if named := table.class_names.get(label):
        own = encode_labels(table.cells(label).by_row(), lambda row: table.where(row, label), named)
        # A model that knows only the classes' numbers gets the numbers that the file stores.
        if known and are_counting(known) and not all(map(str.isdecimal, named)):
            return own._replace(names=tuple(map(str, range(len(named)))))
        return own
    declared = table.declared.get(label)
    if are_words or (declared and private) or _has_text_labels(table, label):
        cells = table.cells(label).by_row()
    else:
        cells = numbers.labels(table, [label])[:, 0]
    own = encode_labels(cells, lambda row: table.where(row, label), declared if private else None)
    return own._replace(kind="named") if own.names == declared else own


def _read_targets(
    table: Table, labels: Sequence[str], task: str, numbers: numeric.NumberReader
) -> np.ndarray:
    if task == "regression":
        return numbers.labels(table, labels)
    return np.column_stack([_truths(table, label) for label in labels])


def _truths(table: Table, label: str) -> np.ndarray:
    cells = table.cells(label)
    if None in (truths := list(map(truth_of, cells.texts))):
        wrong = truths.index(None)
        raise ValueError(
            f"{table.where(cells.first_row(wrong), label)}: {cells.texts[wrong][:60]!r} is "
            f"none of {listed(TRUTHS)}; give each label a column of those."
        )
    return np.array(truths, np.int64)[cells.codes]


def _has_text_labels(table: Table, label: str) -> bool:
    """Tells whether labels are text. A word that repeats is a class, and a lone one is a slip."""
    codes, texts = table.cells(label)
    counts = np.bincount(codes[~numeric.is_missing(table, label)], minlength=len(texts))
    return numeric.column_kind(table, label) == "text" or any(
        count > 1 and not numeric.is_number(text) for text, count in zip(texts, counts, strict=True)
    )
