"""Numbers the names of clients and classes, whatever the order of the rows."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def as_text(value: Any) -> str:
    """A name as text, "" if missing. 7.0 is "7": pandas makes floats of integers beside a gap."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def as_array(values: Any) -> np.ndarray:
    """As `np.asarray`, which would turn a NaN in a list of text into the name "nan"."""
    array = np.asarray(values)
    is_converted_text = array.dtype.kind in "US" and array is not values
    return np.array(values, object) if is_converted_text else array


def number_names(values: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each value's position among the distinct names, and those names in order."""
    codes, distinct = pd.factorize(as_array(values), use_na_sentinel=False)
    texts = [as_text(value) for value in distinct]
    names = sorted(set(texts), key=_counting_order)
    position = {name: index for index, name in enumerate(names)}
    return np.array([position[text] for text in texts], np.int64)[codes], tuple(names)


def find_lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names such as "cat" and "Cat.". Short ones are exempt: "Aa" and "aa" are genotypes."""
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
    """Numbers first and 2 before 10, so that clients named 0 to n - 1 keep those ids."""
    is_number = name.isascii() and name.isdigit()
    return not is_number, len(name) if is_number else 0, name
