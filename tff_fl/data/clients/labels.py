"""Labels as people store them -> int32 class indices and class names."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from tff_fl.data.checks import listed
from tff_fl.data.clients.names import as_text, find_lookalikes, number_names

_LARGEST_SPARSE_INDEX = 1000
_FEW_CLASSES = 20
_MANY_CLASSES = 100
_AMOUNT = r"^[^\w-]*(-?\d+(?:[.,]\d+)?)\s*\D{0,6}$"  # 12, <5, $3.50 or 70 kg.
_REGRESSION = "to predict a quantity, set task='regression' (--task=regression)"


def encode_labels(
    labels: np.ndarray,
    where: Callable[[int], str],
    notes: list[str],
    class_names: Sequence[str] | None = None,
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Takes whole numbers, text or one-hot rows. `where` names an example for a message."""
    names = None if class_names is None else tuple(map(as_text, class_names))
    if labels.dtype == object and not any(isinstance(label, str | bytes) for label in labels.flat):
        labels = np.where(pd.isna(labels), np.nan, labels).astype(np.float64)
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf":
        names = names or tuple(map(str, range(labels.shape[1])))
        labels = _from_one_hot(labels, where)
    if labels.size != len(labels):
        raise ValueError(
            f"{where(0)}: the label has shape {labels.shape[1:]}; "
            "give one number, text or one-hot row per example."
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind in "biuf":
        indices, names = _from_numbers(labels, where, notes, names)
    else:
        indices, names = _from_text(labels, where, names)
    if len(names) < 2:
        raise ValueError(
            f"{where(0)}: this and every other label is {names[0]!r}; "
            "classification needs at least two classes."
        )
    return indices.astype(np.int32), names


def check_indices(values: np.ndarray, where: Callable[[int], str], noun: str) -> None:
    """Refuses what cannot index a class or a token."""
    is_bad = ~np.isfinite(values) | (values < 0)
    if values.dtype.kind == "f":
        is_bad |= values != np.floor(values)
    if is_bad.any():
        first = tuple(np.argwhere(is_bad)[0])
        raise ValueError(
            f"{where(first[0])}: the {noun} {values[first]:g} is not a whole number of at least 0; "
            "number them 0, 1, 2 and so on."
        )


def warn_of_measurements(
    subject: str,
    indices: np.ndarray,
    names: Sequence[str],
    notes: list[str],
    *,
    has_rows: bool = True,
) -> None:
    """Classes count up from 0 or 1 and have several examples each. Measurements seldom do.

    Rows of features seldom have many classes at all. Images do, and rare ones in a small sample.
    """
    counts = np.bincount(indices)
    used = pd.Series(names[: len(counts)])[counts > 0]
    amounts = used.str.extract(_AMOUNT, expand=False).dropna().str.replace(",", ".").astype(float)
    if len(amounts) <= max(_FEW_CLASSES if has_rows else _MANY_CLASSES, len(used) / 2):
        return
    is_counted = amounts.min() in (0, 1) and amounts.isin(range(int(1.1 * len(used)))).all()
    has_rare_values = np.sum(counts == 1) >= len(used) / 20
    if is_counted and not has_rare_values and not (has_rows and len(used) > _MANY_CLASSES):
        return
    notes.append("The labels look like a regression target, but are taken as classes.")
    warnings.warn(
        f"{subject} looks like a regression target: it has {len(used)} different values, from "
        f"{amounts.min():g} to {amounts.max():g}, and each becomes a class of its own. Check that "
        f"it is the label; {_REGRESSION}.",
        stacklevel=2,
    )


def _refuse_measurements(
    labels: np.ndarray, distinct: np.ndarray, where: Callable[[int], str]
) -> None:
    distinct = distinct[np.isfinite(distinct)].astype(np.float64)
    is_no_class = (distinct < 0) | (distinct % 1 != 0)
    # A single odd value is a slip or a code for "unknown", which `check_indices` points out.
    if is_no_class.sum() > 1:
        row = int(np.isin(labels, distinct[is_no_class]).argmax())
        raise ValueError(
            f"{where(row)}: the label {labels[row]:g} is no class number, and the labels look like "
            f"a regression target; number classes 0, 1, 2 and so on, or, {_REGRESSION}."
        )


def _from_one_hot(labels: np.ndarray, where: Callable[[int], str]) -> np.ndarray:
    is_one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
    if not is_one_hot.all():
        raise ValueError(
            f"{where(int(is_one_hot.argmin()))}: the label is a row of {labels.shape[1]} numbers "
            "but not one-hot; give it a single 1 among zeros, or give class numbers, or set "
            "task to 'multi_label' or 'regression'."
        )
    return labels.argmax(axis=1)


def _from_numbers(
    labels: np.ndarray, where: Callable[[int], str], notes: list[str], names: tuple[str, ...] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    distinct = np.unique(labels)
    _refuse_measurements(labels, distinct, where)
    check_indices(labels, where, "label")
    largest = int(labels.max())
    if names is not None:
        if largest >= len(names):
            raise ValueError(
                f"{where(int(labels.argmax()))}: the label {largest} is beyond the "
                f"{len(names)} class_names; name every class."
            )
        return labels, names
    if len(distinct) == 1:
        return np.zeros(len(labels), np.int32), (str(largest),)
    # Codes such as 2019 and 2020 would ask for a model with thousands of idle outputs.
    if largest > max(_LARGEST_SPARSE_INDEX, 10 * len(distinct)):
        notes.append(
            f"The {len(distinct)} labels run up to {largest}, so they are taken as class names "
            "and numbered from 0."
        )
        return distinct.searchsorted(labels), tuple(str(int(label)) for label in distinct)
    if unused := np.setdiff1d(np.arange(largest + 1), distinct).tolist():
        shown = listed(unused, 10).replace("'", "")
        which = f"class {shown} has" if len(unused) == 1 else f"classes {shown} have"
        notes.append(f"The labels number the classes 0 to {largest}, and {which} no example.")
    return labels, tuple(map(str, range(largest + 1)))


def _from_text(
    labels: np.ndarray, where: Callable[[int], str], names: tuple[str, ...] | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    positions, found = number_names(labels)
    if names is None and (pair := find_lookalikes(found)):
        rows = {name: np.flatnonzero(positions == found.index(name)) for name in pair}
        rare, usual = sorted(pair, key=lambda name: len(rows[name]))
        raise ValueError(
            f"{where(rows[rare][0])}: the label {rare!r} differs from {usual!r} only in letter "
            "case, width or a full stop; spell them alike, or give two classes distinct names."
        )
    names = names or tuple(name for name in found if name)
    index = {name: position for position, name in enumerate(names)}
    indices = np.array([index.get(name, -1) for name in found])[positions]
    if indices.min() < 0:
        row = int(indices.argmin())
        raise ValueError(
            f"{where(row)}: the label {found[positions[row]]!r} is none of the classes "
            f"{listed(names)}; correct it or remove the example."
        )
    return indices, names
