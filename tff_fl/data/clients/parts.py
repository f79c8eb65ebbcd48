"""Examples that have several inputs, several outputs or sample weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from tff_fl.data.clients.examples import Examples, as_model_input

# With as many entries in x as in y, a list could also be one of examples.
_MOST_DOUBTFUL_PARTS = 4


@dataclasses.dataclass(frozen=True)
class Parts:
    """Each field is an array, or a tuple or dict of them. None is what the pool itself has."""

    x: Any = None
    y: Any = None
    sample_weight: Any = None
    class_names: Any = None  # Shaped like `y`, with None for an output that has no classes.


@dataclasses.dataclass(frozen=True)
class PartedExamples:
    plain: Examples
    parts: Parts

    def take(self, rows: np.ndarray) -> tuple[Any, ...]:
        def taken(nest: Any) -> Any:
            return tree.map_structure(lambda array: array.take(rows, axis=0), nest)

        (x, y), parts = self.plain.take(rows), self.parts
        return (
            x if parts.x is None else tree.map_structure(as_model_input, taken(parts.x)),
            y if parts.y is None else taken(parts.y),
            *([] if parts.sample_weight is None else [taken(parts.sample_weight)]),
        )

    def content(self) -> tuple[np.ndarray, ...]:
        return *self.plain.content(), *arrays_of(self.parts)


def arrays_of(parts: Parts) -> list[np.ndarray]:
    """For a digest: all arrays, and one that says where each belongs."""
    nest = parts.x, parts.y, parts.sample_weight
    found = [(path, leaf) for path, leaf in tree.flatten_with_path(nest) if leaf is not None]
    described = repr([[path for path, _ in found], parts.class_names])
    return [*(leaf for _, leaf in found), np.array(described)]


def in_parts(value: Any) -> dict[str, Any] | tuple[Any, ...]:
    """Sorted, as `tf.data` would order the keys."""
    if not isinstance(value, Mapping):
        return tuple(value)
    if not value or not all(isinstance(key, str) for key in value):
        raise ValueError(
            "A dict of arrays needs the names of the model's inputs or outputs as keys."
        )
    return dict(sorted(value.items()))


def are_parts(x: Any, y: Any, has_tokens: bool) -> tuple[bool, bool]:
    """Whether `x` and `y` each hold several arrays, and not one array's rows."""
    x_rows, y_rows = map(rows_of_parts, (x, y))
    if isinstance(x, Mapping) or isinstance(y, Mapping):
        examples = x_rows if isinstance(x, Mapping) else y_rows
        return is_parts(x, examples), is_parts(y, examples)
    if not (x_rows or y_rows):
        return False, False
    are_few = len(x) != len(y) or (len(x) <= _MOST_DOUBTFUL_PARTS and not has_tokens)
    if x_rows == y_rows and are_few and is_parts(x, x_rows) and is_parts(y, y_rows):
        return True, True
    # The shorter cannot hold a row for each example.
    return bool(x_rows) and len(x) < len(y), bool(y_rows) and len(y) < len(x)


def is_parts(value: Any, examples: int | None) -> bool:
    return isinstance(value, Mapping) or (
        rows_of_parts(value) is not None and rows_of_parts(value) == examples != len(value)
    )


def rows_of_parts(value: Any) -> int | None:
    """The length of the first array in a dict, or in a tuple or list that holds only arrays."""
    if isinstance(value, Mapping):
        return len(np.atleast_1d(next(iter(value.values()), ())))
    if isinstance(value, tuple | list) and value and all(getattr(v, "ndim", 0) for v in value):
        return len(value[0])
    return None
