"""Settles a data set's classes: a schema's, matched by name, or else the source's own, checked."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from tff_fl._internal.checks import listed
from tff_fl.data.clients.labels import REGRESSION, Labels, are_counting, truth_of
from tff_fl.data.clients.names import find_lookalikes
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.options import Options
from tff_fl.data.tables.table import tidy

_WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?", re.ASCII)

_FEW_CLASSES = 20
_MANY_CLASSES = 100
_FIRST_CLASSES = 4  # A small sample may lack so many.
_EMNIST_LETTERS = (10, 35), (36, 61), (10, 61), (10, 46)  # First and last, without the digits.
_AMOUNT = r"^[^\w-]*(-?\d+(?:[.,]\d+)?)\s*\D{0,6}$"  # 12, <5, $3.50 or 70 kg.
_AS_THEY_ARE = "set labels_are_classes (--labels_are_classes)"
_INITIALS = {"y": True, "t": True, "n": False, "f": False}
# How seldom a random split may leave some class without a training example, to be believed.
_LEAST_CHANCE = 0.01
_FEW_EXAMPLES = 5


def settle_classes(raw: RawData, options: Options) -> None:
    """Numbers the labels of `raw` by the schema's classes, or else checks its own."""
    labels = settle_labels(raw, raw.labels, raw.where_label, options, options.schema.classes)
    if labels.indices is not raw.y and raw.mapped:
        places = np.zeros(int(raw.y.max()) + 1, np.int32)
        places[raw.y] = labels.indices
        raw.mapped = dataclasses.replace(raw.mapped, class_places=places)
    raw.y, raw.class_names = labels.indices, labels.names
    raw.schema_fields["classes"] = labels.names


def settle_labels(
    raw: RawData,
    labels: Labels,
    where: Callable[[int], str],
    options: Options,
    classes: tuple[str, ...] | None,
) -> Labels:
    """Settles the classes of one output. `classes` are the schema's, if it has any."""
    if classes:
        return _as_classes(raw, labels, where, classes)
    if labels.kind != "named" and not raw.is_public:
        raw.decided_by_all.append("the classes")
    if not raw.survey.get("classes_are_checked"):
        check_own_classes(raw, labels, where, options)
    return labels


def check_own_classes(
    raw: RawData, labels: Labels, where: Callable[[int], str], options: Options
) -> None:
    """Refuses a source's own labels if they are probably not the classes that they would become."""
    if len(labels.names) < 2:
        raise ValueError(
            f"{where(0)}: this and every other label is {labels.names[0]!r}; "
            "classification needs at least two classes."
        )
    if raw.is_public or labels.indices.ndim > 1:
        return
    raw.notes += [note for note in _numbering_notes(labels) if note not in raw.notes]
    if options.labels_are_classes or options.schema.earlier_rules:
        return
    _refuse_two_spellings(labels, where, raw.owners)
    if raw.schema_fields.get("task") != "tokens":
        column = raw.schema_fields.get("label_column")
        subject = f"{raw.origin}: the label" + (f" column {column!r}" if column else "")
        _refuse_quantity(subject, labels, has_rows=raw.x.ndim == 2)


def _as_classes(
    raw: RawData, labels: Labels, where: Callable[[int], str], classes: tuple[str, ...]
) -> Labels:
    if labels.names == classes:
        return labels
    # An array's numbers are places, as in Keras. A table's 1 could be any of the classes.
    are_numbers = labels.kind == "numbers" or (
        labels.kind == "named" and are_counting(labels.names)
    )
    are_words = any(not name.isdecimal() and truth_of(name) is None for name in classes)
    if are_numbers and are_words and raw.feature_names is None:
        raw.notes.append(f"The labels are read as places among the classes {listed(classes, 5)}.")
        found = [int(name) if int(name) < len(classes) else -1 for name in labels.names]
    else:
        found = places_among(labels.names, classes)
    # Examples that are not in use may have classes beyond the names.
    indices = np.array([*found, -1], np.int32)[np.minimum(labels.indices, len(found))]
    rows = raw.rows
    if (is_unknown := indices[rows] < 0).any():
        strange = [labels.names[label] for label in np.unique(labels.indices[rows][is_unknown])]
        raise ValueError(
            f"{where(rows[np.argwhere(is_unknown)[0][0]])}: the data has the classes "
            f"{listed(strange, 5)}, and the schema knows only {listed(classes)}; spell them as "
            "the schema does, remove their examples, or, for a new model, add them to its classes."
        )
    return Labels(indices, classes, labels.kind)


def places_among(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Finds each name's place in `known`, or -1. Failing an exact match, 1.0 and "yes" may be 1."""
    are_truths = all(truth_of(name) is not None for name in known if name)

    def meaning(name: str) -> object:
        if are_truths and (truth := truth_of(name)) is not None:
            return truth
        return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else tidy(name)

    exact = {name: place for place, name in enumerate(known)}
    alike = {meaning(name): place for name, place in exact.items()}
    return [exact.get(name, alike.get(meaning(name), -1)) for name in names]


def _numbering_notes(labels: Labels) -> list[str]:
    names = labels.names
    if labels.kind != "numbers":
        return []
    if not are_counting(names):
        return [
            f"The {len(names)} labels run up to {names[-1]}, so they are taken as class names "
            "and numbered from 0."
        ]
    if not (unused := np.flatnonzero(np.bincount(labels.indices)[: len(names)] == 0).tolist()):
        return []
    shown = listed(unused, 10).replace("'", "")
    which = f"class {shown} has" if len(unused) == 1 else f"classes {shown} have"
    return [f"The labels number the classes 0 to {names[-1]}, and {which} no example."]


def _refuse_two_spellings(
    labels: Labels, where: Callable[[int], str], owners: np.ndarray | None
) -> None:
    """Refuses a class that is written in two ways, and so would become two."""
    if labels.kind != "text":
        return
    if pair := find_lookalikes(labels.names):
        cause = "differs from {!r} only in letter case, width or a full stop"
    elif pair := same_truth(labels.names):
        cause = "seems to mean the same as {!r}"
    elif pair := _codes_of_other_clients(labels, owners):
        cause = "is of another kind than {!r}, and no client has both numbers and words as labels"
    else:
        return
    rows = {name: np.flatnonzero(labels.indices == labels.names.index(name)) for name in pair}
    rare, usual = sorted(pair, key=lambda name: len(rows[name]))
    raise ValueError(
        f"{where(rows[rare][0])}: the label {rare!r} {cause.format(usual)}; spell them alike, or, "
        f"if they are different classes, {_AS_THEY_ARE}."
    )


def same_truth(names: Sequence[str]) -> tuple[str, str] | None:
    """Finds two names for one truth, as "True" and "1". Among other letters, "Y" is a letter."""
    truths = [truth_of(name) for name in names]
    with_initials = [_INITIALS.get(n.lower(), t) for n, t in zip(names, truths, strict=True)]
    seen: dict[bool, str] = {}
    for name, truth in zip(names, truths if None in with_initials else with_initials, strict=True):
        if truth is not None and seen.setdefault(truth, name) != name:
            return seen[truth], name
    return None


def _codes_of_other_clients(labels: Labels, owners: np.ndarray | None) -> tuple[str, str] | None:
    """Finds a number and a word, if some clients number their classes and the rest name them."""
    is_number = np.array([name.isdecimal() for name in labels.names])
    if owners is None or min(is_number.sum(), (~is_number).sum()) < 2:
        return None
    has_number = is_number[labels.indices]
    if len(np.intersect1d(owners[has_number], owners[~has_number])):
        return None
    if len(np.unique(owners * len(is_number) + labels.indices)) == len(np.unique(owners)):
        return None  # Each client has one class, so none could have both.
    return labels.names[is_number.argmax()], labels.names[is_number.argmin()]


def _refuse_quantity(subject: str, labels: Labels, *, has_rows: bool) -> None:
    """Refuses measurements. Unlike those, classes count from 0 or 1 and have several examples each.

    Rows of features seldom have many classes at all. Images do, and rare ones in a small sample.
    """
    if labels.kind == "named":
        return
    counts = np.bincount(labels.indices, minlength=len(labels.names))[: len(labels.names)]
    used = pd.Series(labels.names, dtype=object)[counts > 0]
    amounts = used.str.extract(_AMOUNT, expand=False).dropna().str.replace(",", ".").astype(float)
    if len(amounts) <= max(_FEW_CLASSES, len(used) / 2):
        return
    if not has_rows and len(amounts) <= _MANY_CLASSES and not _is_a_scale(amounts, counts):
        return
    is_counted = amounts.min() in (0, 1) and amounts.isin(range(int(1.1 * len(used)))).all()
    has_rare_values = np.sum(counts == 1) >= len(used) / 20
    if is_counted and not has_rare_values and not (has_rows and len(used) > _MANY_CLASSES):
        return
    raise ValueError(
        f"{subject} looks like a regression target: it has {len(used)} different values, from "
        f"{amounts.min():g} to {amounts.max():g}; {REGRESSION}, or, to make each value a class, "
        f"{_AS_THEY_ARE}."
    )


def _is_a_scale(amounts: pd.Series, counts: np.ndarray) -> bool:
    """Tells whether the amounts fill a range that starts well above 0, as ages do.

    A choice of a larger set's classes is scattered, or has equally many examples of each.
    """
    low, high = amounts.min(), amounts.max()
    is_filled = low > _FIRST_CLASSES and len(amounts) >= 0.75 * (high - low)
    return bool(is_filled and np.ptp(counts[counts > 0]) > 1 and (low, high) not in _EMNIST_LETTERS)


def check_tested_classes(
    origin: str, labels: Labels, train_rows: np.ndarray, test_rows: np.ndarray, *, refuse: bool
) -> list[str]:
    """Notes on the test classes that training lacks, on which a model can only be wrong.

    With `refuse` they are an error, unless they are numbered or listed, so that no misspelling
    made them, and so rare that a random split explains them.
    """
    trained, tested = (
        np.bincount(labels.indices[rows], minlength=len(labels.names))
        for rows in (train_rows, test_rows)
    )
    if not len(untrained := np.flatnonzero((trained == 0) & (tested > 0))):
        return []
    shown = listed([labels.names[label] for label in untrained], 5)
    share = len(test_rows) / (len(train_rows) + len(test_rows))
    chance = len(labels.names) * share ** int(tested[untrained].max())
    is_most = tested[untrained].sum() > max(_FEW_EXAMPLES, len(test_rows) / 2)
    if refuse and (labels.kind == "text" or chance < _LEAST_CHANCE or is_most):
        known = listed([labels.names[label] for label in np.flatnonzero(trained)], 5)
        raise ValueError(
            f"{origin}: the classes {shown} have only test examples, and training has {known}; "
            "spell them alike, remove test examples that have no label, or, if that is meant, set "
            "test_only_classes (--test_only_classes)."
        )
    return [f"Classes that have only test examples: {shown}."]
