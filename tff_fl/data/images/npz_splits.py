"""Finds the split in named arrays: in arrays for each of its parts, or in ones that mark them."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from tff_fl._internal.checks import listed
from tff_fl.data.clients.names import POOLED, as_text
from tff_fl.data.splits import SPLITS, VALIDATION_NOTE, split_named

Arrays = dict[str, np.ndarray]

_ROLES = {
    **dict.fromkeys(["x", "pixels", "images", "data", "features", "inputs"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "y"),
    **dict.fromkeys(["client", "clients", "client_id"], "client"),
    "client_index": "client_index",
    **dict.fromkeys(["", "is", "mask", "idx", "index", "indices", "rows"], "marks"),
}
_ANY_SPLIT, _ANY_ROLE = "|".join(SPLITS), "|".join(_ROLES)
_NAME = re.compile(rf"({_ANY_ROLE})[-_ ]?({_ANY_SPLIT})|({_ANY_SPLIT})[-_ ]?({_ANY_ROLE})")
_ABOUT_A_SPLIT = re.compile(rf"(?<![a-z])({_ANY_SPLIT}|split)(?![a-z])")


def _role_and_split(name: str) -> tuple[str, str] | None:
    """Parses an array's name: x_test gives ("x", "test"), and is_train ("marks", "train")."""
    if not (match := _NAME.fullmatch(name)):
        return None
    role, split = match.group(1, 2) if match[2] else match.group(4, 3)
    return _ROLES[role], SPLITS[split]


def is_marks(name: str) -> bool:
    """Whether an array of this name says which examples belong to which part of a split."""
    return name in ("split", "set", "subset") or (_role_and_split(name) or "-")[0] == "marks"


def join_parts(path: Path, arrays: Arrays, notes: list[str]) -> Arrays | None:
    """Takes arrays such as x_train and x_test out of `arrays`, as `x`, `y` and `is_test`.

    Arrays without a split in their names are the training part, unless that has its own or they
    are marked. Returns None unless there are labelled examples to train on and others to test on.
    """
    parts: dict[str, dict[str, str]] = {split: {} for split in SPLITS.values()}
    for name in arrays:
        role, split = _role_and_split(name) or ("marks", "")
        if role != "marks" and parts[split].setdefault(role, name) != name:
            raise ValueError(f"{path} holds {listed([parts[split][role], name])}; remove one.")
    plain = {_ROLES[name]: name for name in reversed(_ROLES) if name in arrays}
    if "x" in parts["train"] or any(map(is_marks, arrays)):
        plain = {role: name for role, name in plain.items() if role.startswith("client")}
    parts["train"] = {r: name for r, name in plain.items() if r != "marks"} | parts["train"]
    labelled = [split for split, names in parts.items() if {"x", "y"} <= names.keys()]
    if "train" not in labelled or len(labelled) < 2:
        return None
    train, test = ({r: arrays.pop(n) for r, n in parts[split].items()} for split in labelled[:2])
    if labelled[1] == "validation":
        notes.append("There are no test arrays, so the validation arrays serve as the test set.")
    elif [arrays.pop(name) for name in parts["validation"].values()]:
        notes.append(VALIDATION_NOTE)
    return _joined(path, train, test, arrays)


def _joined(path: Path, train: Arrays, test: Arrays, others: Arrays) -> Arrays:
    for part, noun in (train, "training"), (test, "test"):
        if not part["x"].ndim or part["x"].shape[:1] != part["y"].shape[:1]:
            raise ValueError(
                f"{path}: the {noun} inputs have shape {part['x'].shape}, and their labels "
                f"{part['y'].shape}; give one per example."
            )
    forms = [(part["x"].shape[1:], part["x"].dtype, part["y"].shape[1:]) for part in (train, test)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"{path}: the training and test arrays differ in shape or type; align them."
        )
    count = len(train["x"])
    joined = {role: np.concatenate([train[role], test[role]]) for role in train if role in test}
    for role in test.keys() - train.keys():
        raise ValueError(f"{path} has {role!r} only for its test examples; give it for all.")
    for role in train.keys() - test.keys():
        joined[role] = clients = train[role]
        if clients.shape != (count,):
            continue
        if len(np.unique(clients)) == 1:
            owner = clients[0]
        elif role == "client_index" and "client_ids" in others:
            owner = others["client_ids"].size
            others["client_ids"] = np.array([*map(as_text, others["client_ids"].flat), POOLED])
        else:
            owner, clients = POOLED, np.array(list(map(as_text, clients.tolist())))
        joined[role] = np.append(clients, np.full(len(test["x"]), owner))
    return joined | {"is_test": np.arange(len(joined["x"])) >= count}


def read_marks(path: Path, arrays: Arrays, count: int, notes: list[str]) -> Arrays:
    """Takes the arrays that mark the split of `count` examples out of `arrays`.

    Returns `is_test`, with `is_left_out` if some examples belong to neither part, or nothing.
    """
    found: dict[str, tuple[str, np.ndarray]] = {}
    for name in list(arrays):
        for split, marks in _marks_in(path, name, arrays[name], count).items():
            first, known = found.setdefault(split, (name, marks))
            if not np.array_equal(known, marks):
                raise ValueError(f"{path}: {listed([first, name])} give two splits; remove one.")
            arrays.pop(name, None)
    if not found:
        return {}
    if list(found) == ["validation"] and re.search("valid(?!ation)", found["validation"][0]):
        raise ValueError(
            f"{path}: the array {found['validation'][0]!r} may mark a validation set, or the "
            "examples that are sound; name it is_test if those are for testing, or else remove it."
        )
    parts = {split: marks for split, (_, marks) in found.items()}
    if (memberships := np.sum(list(parts.values()), axis=0)).max() > 1:
        raise ValueError(
            f"{path}: {listed(name for name, _ in found.values())} put example "
            f"{memberships.argmax()} into two parts of the split; give each example one."
        )
    is_train = parts.get("train", memberships == 0)
    is_test = parts.get("test", parts.get("validation", ~is_train))
    if "validation" in parts and "test" not in parts:
        notes.append("No example is marked for testing, so those for validation serve instead.")
    if (is_train | is_test).all():
        return {"is_test": is_test}
    notes.append(VALIDATION_NOTE if "validation" in parts else "Unmarked examples are left out.")
    return {"is_test": is_test, "is_left_out": ~(is_train | is_test)}


def _marks_in(path: Path, name: str, array: np.ndarray, count: int) -> Arrays:
    """The examples that one array puts into each part of the split."""
    array = array[:, 0] if array.shape == (count, 1) else array
    role, split = _role_and_split(name) or ("", "")
    if role == "marks" and array.ndim == 1:
        if len(array) == count and np.isin(array, (0, 1)).all():
            return {split: array.astype(bool)}
        is_index = array.dtype.kind in "iu" and not name.startswith("is")
        if is_index and len(np.unique(array)) == len(array) == np.sum(
            (array >= 0) & (array < count)
        ):
            return {split: np.isin(np.arange(count), array)}
        raise ValueError(
            f"{path}: {name} must hold only True and False, or 1 and 0, for each of the {count} "
            "examples" + ("." if name.startswith("is") else ", or else their distinct positions.")
        )
    is_about_others = name in _ROLES or name in ("class_names", "client_ids")
    if array.shape == (count,) and array.dtype.kind in "US" and not is_about_others:
        codes, texts = pd.factorize(array)
        splits = np.array([split_named(as_text(text).strip()) for text in texts])
        if all(splits) and (len(set(splits)) > 1 or name == "split"):
            return {split: (splits == split)[codes] for split in dict.fromkeys(splits)}
    return {}


def refuse_unread(path: Path, arrays: Arrays) -> None:
    """Refuses an array that seems to be meant as a split, in a source that gave none."""
    for name, array in arrays.items():
        is_unlabelled = _role_and_split(name) == ("x", "test")
        if _ABOUT_A_SPLIT.search(name) and array.size > 3 and not is_unlabelled:
            raise ValueError(
                f"{path}: the array {name!r} looks like part of a split, but does not say which "
                "examples are for testing; mark those with True in an array 'is_test', or save "
                "x_train, y_train, x_test and y_test, or rename it."
            )


def refuse_parts(folder: Path, names: Iterable[str]) -> None:
    """Refuses separate test arrays in a folder, since only one file of inputs is mapped."""
    found = {_role_and_split(name): name for name in names}
    for split in "test", "validation":
        if ("x", split) in found and ("y", split) in found:
            raise ValueError(
                f"{folder} holds {found['x', split]}.npy, and only one file of inputs is mapped; "
                "save all inputs as x.npy and all labels as y.npy, and mark the test examples in "
                "is_test.npy, or save the arrays as one .npz."
            )
