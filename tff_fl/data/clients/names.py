"""Numbers the names of clients and classes, whatever the order of the rows."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

POOLED = "all"  # The name of the one client that holds the examples which belong to none.


class Names(Sequence[str]):
    """Names in an array of text or of whole numbers, where a tuple would hold an object each."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    @classmethod
    def of(cls, names: Sequence[str]) -> "Names":
        return names if isinstance(names, Names) else cls(np.array(names, object))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, at: Any) -> Any:
        found = self.array[at]
        return Names(found) if isinstance(found, np.ndarray) else str(found)

    def as_array(self) -> np.ndarray:
        """Returns the names in an array without objects, whose bytes would be addresses."""
        return self.array.astype(str) if self.array.dtype == object else self.array

    def as_list(self) -> list[str]:
        return list(map(str, self.array.tolist()))


def as_text(value: Any) -> str:
    """Spells a name, or "" if it is missing. 7.0 is "7", as pandas makes floats beside a gap."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def as_array(values: Any) -> np.ndarray:
    """Converts like `np.asarray`, but never turns a NaN in a list of text into the name "nan"."""
    array = np.asarray(values)
    is_converted_text = array.dtype.kind in "US" and array is not values
    return np.array(values, object) if is_converted_text else array


def number_names(values: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns each value's position among the distinct names, and those names in order."""
    codes, distinct = pd.factorize(as_array(values), use_na_sentinel=False)
    texts = [as_text(value) for value in distinct]
    names = sorted(set(texts), key=_counting_order)
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[text] for text in texts], np.int64)[codes], tuple(names)


def number_clients(values: Any) -> tuple[np.ndarray, Names]:
    """Numbers like `number_names`, with no object per name for arrays of whole numbers or text."""
    array = as_array(values)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if not array.size or not (array.dtype.kind == "U" or _are_counts(array)):
        positions, names = number_names(array)
        return positions, Names.of(names)
    # A client's examples are mostly neighbours, so there is far less to sort.
    starts = np.flatnonzero(np.concatenate([[True], array[1:] != array[:-1]]))
    distinct, positions = np.unique(array[starts], return_inverse=True)
    if array.dtype.kind == "U":
        order = np.argsort(_digit_counts(distinct), kind="stable")
        distinct, positions = distinct[order], np.argsort(order)[positions]
    return positions.repeat(np.diff(starts, append=len(array))), Names(distinct)


def _are_counts(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu" and array.min() >= 0


def _digit_counts(texts: np.ndarray) -> np.ndarray:
    """The length of each text that is a number, and more than any length for the others."""
    characters = texts.view(np.uint32).reshape(len(texts), -1)
    counts = ((characters >= ord("0")) & (characters <= ord("9"))).sum(axis=1)
    lengths = characters.shape[1] - (characters[:, ::-1] != 0).argmax(axis=1)
    return np.where(counts == lengths, counts, characters.shape[1] + 1)


def find_lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Finds two names such as "cat" and "Cat.". Short ones are exempt: "Aa" is not "aa"."""
    seen: dict[str, str] = {}
    for name in names:
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(key) > 2 and seen.setdefault(key, name) != name:
            return seen[key], name
    return None


def lookalike_notes(kind: str, names: Iterable[str]) -> list[str]:
    pair = find_lookalikes(names)
    if pair is None:
        return []
    return [f"{pair[0]!r} and {pair[1]!r} count as two {kind}; spell them alike if they are one."]


def _counting_order(name: str) -> tuple[bool, int, str]:
    """Sorts numbers first and 2 before 10, so that clients named 0 to n - 1 keep those ids."""
    is_number = name.isascii() and name.isdigit()
    return not is_number, len(name) if is_number else 0, name
