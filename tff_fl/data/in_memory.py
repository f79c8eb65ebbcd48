"""Makes clients of arrays, with one or several inputs and outputs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd
import tree

from tff_fl._internal.checks import listed, refuse_given
from tff_fl.data.clients.classes import settle_labels
from tff_fl.data.clients.dealing import deal
from tff_fl.data.clients.examples import Parts
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.labels import as_targets, check_indices, checked_task, encode_labels
from tff_fl.data.clients.names import as_array
from tff_fl.data.clients.raw_data import RawData
from tff_fl.data.images.pixels import prepare_array
from tff_fl.data.options import Options
from tff_fl.data.schemas import columns
from tff_fl.data.schemas.schema import Schema

Arrays: TypeAlias = npt.ArrayLike | Sequence[npt.ArrayLike] | Mapping[str, npt.ArrayLike]

# With as many entries in x as in y, a list could also be one of examples.
_MOST_DOUBTFUL_PARTS = 4


def from_arrays(
    x: Arrays,
    y: Arrays,
    clients: npt.ArrayLike | None = None,
    *,
    schema: Schema | str | os.PathLike[str] | None = None,
    private: bool = False,
    is_test: npt.ArrayLike | None = None,
    sample_weight: Arrays | None = None,
    task: str | Sequence[str] | Mapping[str, str] = "classification",
    class_names: Sequence[str] | None = None,
    labels_are_classes: bool = False,
    test_only_classes: bool = False,
    partition: str | None = None,
    num_clients: int | None = None,
    dirichlet_alpha: float | None = None,
    test_by_client: bool = False,
    test_clients: int | None = None,
    validation_fraction: float = 0.0,
    scale_features: bool = True,
    scale_channels: bool = False,
    scale_pixels: bool = True,
    keep_repeats: bool = False,
    seed: int = 0,
) -> FederatedData:
    """Makes clients of arrays that have one example per row.

    Args:
      x: Rows of features `[N, features]`, which are standardised, or anything of more axes, which
        keeps its shape and values, except that uint8 is taken as pixels and divided by 255.
        A frame's columns go by their names.
        Several inputs are a tuple, or a dict by the inputs' names, and none is standardised.
      y: Class numbers, text or one-hot rows. Several outputs are a tuple, or a dict by name.
      clients: Each example's client name, for the natural partition.
      is_test: Marks the test examples. By default a seeded fifth of each client's.
      sample_weight: Each example's weight in the loss: one array, or one for each output.
      task: "classification"; "regression", where `y` becomes float32 `[N, targets]`, unscaled;
        "multi_label", likewise for rows of 0 and 1; or "tokens", where `x` stays int32 and `y` is
        a class number per example or per position. Several outputs may each have their own.
      class_names: The names of classes 0, 1, 2..., which also fix their number.

    The other options are those of `load`.
    """
    options = Options.of(
        locals(), "x", "y", "clients", "is_test", "sample_weight", "task", "class_names"
    )
    if isinstance(task, str):
        task = options.with_task(task, "tokens").task or "classification"
    has_inputs, has_outputs = _are_parts(x, y, task == "tokens")
    inputs = _read_inputs(x, task == "tokens") if has_inputs else None
    first = np.asarray(x) if inputs is None else tree.flatten(inputs)[0]
    raw = RawData(
        "The data", first, np.zeros(first.shape[:1], np.int8) if has_outputs else as_array(y)
    )
    if clients is not None:
        raw.assign_clients(clients)
    if is_test is not None:
        raw.mark_test(is_test)
    if inputs is not None:
        raw.notes.append("There are several inputs, so none of them is standardised.")
        options = dataclasses.replace(options, scale_features=True)  # There is nothing to refuse.
    elif task == "tokens":
        _prepare_tokens(raw)
    elif raw.x.ndim == 2:
        if raw.x.dtype.kind in "iu" and options.scales("features"):
            raw.notes.append(
                "The inputs are whole numbers, and were standardised. If they are ids for an "
                "Embedding, set scale_features=False."
            )
        raw.x = raw.x.astype(np.float64, copy=False)
        if own := _column_names(x):
            _name_features(raw, own, options.schema)
    else:
        prepare_array(raw, options)

    outputs = names = None
    if has_outputs:
        refuse_given("several outputs", class_names=class_names)
        outputs, names = _read_outputs(raw, y, task, options)
    else:
        _prepare_labels(raw, task, class_names, options)
        if raw.class_names is None:
            raw.target_names = _column_names(y)
    weights = None if sample_weight is None else _read_weights(raw, sample_weight, outputs)
    raw.parts = Parts(inputs, outputs, weights, names)
    return deal(raw, options)


def _column_names(array: Any) -> tuple[str, ...] | None:
    """Returns a frame's column names, if they tell its columns apart."""
    names = tuple(array.columns) if isinstance(array, pd.DataFrame) else ()
    are_texts = all(isinstance(name, str) and name.strip() for name in names)
    return names if names and are_texts and len(set(names)) == len(names) else None


def _name_features(raw: RawData, names: tuple[str, ...], schema: Schema) -> None:
    """Puts them into the schema's order, if that has names."""
    if not (schema.features and columns.names_of(schema.features)):
        raw.columns = columns.columns_of(names, None)
        return
    wanted = columns.input_names(schema.features)
    places = columns.match(columns.columns_of(wanted, None), names)
    if absent := [name for name, place in zip(wanted, places, strict=True) if place is None]:
        raise ValueError(
            f"The schema has the features {listed(absent, 5)}, and x has only {listed(names, 30)}; "
            "give those columns the schema's names, or pass the table to tff_fl.data.from_frame."
        )
    raw.x = raw.x[:, np.array(places)]


def _prepare_labels(
    raw: RawData, task: Any, class_names: Sequence[str] | None, options: Options
) -> None:
    task = options.with_task(task, "tokens").task
    raw.schema_fields["task"] = task or "classification"
    if task is None:
        raw.classify(class_names)
    elif task == "tokens":
        _label_tokens(raw, class_names, options.schema.classes)
    else:
        refuse_given(task, class_names=class_names)
        raw.y = as_targets(raw.y, task, raw.where).astype(np.float32)


def _prepare_tokens(raw: RawData) -> None:
    check_indices(raw.x, raw.where, "token")
    if raw.x.max() > np.iinfo(np.int32).max:
        raise ValueError(f"The token {raw.x.max()} does not fit int32; number tokens from 0.")
    raw.x = raw.x.astype(np.int32, copy=False)


def _label_tokens(
    raw: RawData, class_names: Sequence[str] | None, of_schema: Sequence[str] | None
) -> None:
    shape = raw.y.shape
    if class_names is None and raw.y.ndim > 1:
        # Labels by position are tokens too, and must keep their numbers however sparse they are.
        check_indices(raw.y, raw.where, "label")
        count = int(max(raw.x.max(), raw.y.max())) + 1
        class_names = of_schema or [str(token) for token in range(count)]
        raw.decided_by_all += [] if of_schema else ["the number of tokens"]
    labels, raw.class_names, raw.survey["labels"] = encode_labels(
        raw.y.reshape(-1),
        lambda position: raw.where(position * shape[0] // raw.y.size),
        class_names,
    )
    raw.y = labels.reshape(shape)


def _in_parts(value: Any) -> dict[str, Any] | tuple[Any, ...]:
    """Returns several arrays as a tuple, or as a dict whose keys are sorted as `tf.data` does."""
    if not isinstance(value, Mapping):
        return tuple(value)
    if not value or not all(isinstance(key, str) for key in value):
        raise ValueError(
            "A dict of arrays needs the names of the model's inputs or outputs as keys."
        )
    return dict(sorted(value.items()))


def _are_parts(x: Any, y: Any, has_tokens: bool) -> tuple[bool, bool]:
    """Whether `x` and `y` each hold several arrays, and not one array's rows."""
    x_rows, y_rows = map(_rows_of_parts, (x, y))
    if isinstance(x, Mapping) or isinstance(y, Mapping):
        examples = x_rows if isinstance(x, Mapping) else y_rows
        return _is_parts(x, examples), _is_parts(y, examples)
    if not (x_rows or y_rows):
        return False, False
    are_few = len(x) != len(y) or (len(x) <= _MOST_DOUBTFUL_PARTS and not has_tokens)
    if x_rows == y_rows and are_few and _is_parts(x, x_rows) and _is_parts(y, y_rows):
        return True, True
    # The shorter cannot hold a row for each example.
    return bool(x_rows) and len(x) < len(y), bool(y_rows) and len(y) < len(x)


def _is_parts(value: Any, examples: int | None) -> bool:
    return isinstance(value, Mapping) or (
        _rows_of_parts(value) is not None and _rows_of_parts(value) == examples != len(value)
    )


def _rows_of_parts(value: Any) -> int | None:
    """The length of the first array in a dict, or in a tuple or list that holds only arrays."""
    if isinstance(value, Mapping):
        return len(np.atleast_1d(next(iter(value.values()), ())))
    if isinstance(value, tuple | list) and value and all(getattr(v, "ndim", 0) for v in value):
        return len(value[0])
    return None


def _read_inputs(x: Any, has_tokens: bool) -> Any:
    """Converts several inputs: pixels stay bytes, whole numbers become int32, the rest float32."""

    def converted(key: Any, part: Any) -> np.ndarray:
        array = _of_length(np.asarray(part), _rows_of_parts(x), f"x[{key!r}]")
        array = array[:, None] if array.ndim == 1 else array
        own = RawData(f"x[{key!r}]", array, array)
        own.check_finite(array, "an input")
        if array.dtype == np.uint8 and array.ndim > 2 and not has_tokens:
            return array
        is_int32 = array.dtype.kind in "iu" and np.array_equal(array, array.astype(np.int32))
        return array.astype(np.int32 if is_int32 else np.float32, copy=False)

    return _mapped(converted, _in_parts(x))


def _read_outputs(raw: RawData, y: Any, task: Any, options: Options) -> tuple[Any, Any]:
    """Converts several outputs, and returns their labels and class names, each shaped like `y`."""
    parts = _in_parts(y)
    tasks = _mapped(lambda *_: task, parts) if isinstance(task, str) else _like(parts, task, "task")

    def converted(key: Any, part: Any) -> tuple[np.ndarray, Any]:
        def where(row: int) -> str:
            return f"{raw.where(row)}, y[{key!r}]"

        labels = _of_length(as_array(part), len(raw.x), f"y[{key!r}]")
        if own := checked_task(tasks[key]):
            return as_targets(labels, own, where).astype(np.float32), None
        known = (options.schema.output_classes or {}).get(str(key))
        indices, names, _ = settle_labels(raw, encode_labels(labels, where), where, options, known)
        raw.schema_fields.setdefault("output_classes", {})[key] = names
        return indices, names

    both = _mapped(converted, parts)
    return _mapped(lambda _, pair: pair[0], both), _mapped(lambda _, pair: pair[1], both)


def _read_weights(raw: RawData, sample_weight: Any, outputs: Any) -> Any:
    def converted(key: Any, part: Any) -> np.ndarray:
        name = "sample_weight" if key is None else f"sample_weight[{key!r}]"
        array = _of_length(np.asarray(part, np.float32), len(raw.x), name)
        if array.ndim > 1 and outputs is None and array.shape[1:] not in _shapes_of_losses(raw):
            raise ValueError(
                f"{name} has shape {array.shape}, and the loss has one value for each example or "
                "position; give one weight for each of those."
            )
        if (is_bad := ~(np.isfinite(array) & (array >= 0))).any():
            row = int(np.argwhere(is_bad)[0][0])
            raise ValueError(f"{raw.where(row)}: {name} is negative or not finite; correct it.")
        return array

    if not _is_parts(sample_weight, len(raw.x)):
        return converted(None, sample_weight)
    if outputs is None:
        raise ValueError("y is one array, so sample_weight must be one too.")
    return _mapped(converted, _like(outputs, sample_weight, "sample_weight"))


def _shapes_of_losses(raw: RawData) -> list[tuple[int, ...]]:
    by_position = raw.y.shape[1:] if raw.class_names else raw.y.shape[1:-1]
    return [(1,), by_position, (*by_position, 1)]


def _like(y: Any, given: Any, name: str) -> Any:
    parts = _in_parts(given)
    if _part_keys(parts) != _part_keys(y):
        raise ValueError(
            f"{name} has the parts {_part_keys(parts)}; give it those of y, {_part_keys(y)}."
        )
    return parts


def _part_keys(parts: Any) -> list[Any]:
    return list(parts if isinstance(parts, Mapping) else range(len(parts)))


def _mapped(function: Callable[[Any, Any], Any], parts: Any) -> Any:
    results = {key: function(key, parts[key]) for key in _part_keys(parts)}
    return results if isinstance(parts, Mapping) else tuple(results.values())


def _of_length(array: np.ndarray, examples: int | None, name: str) -> np.ndarray:
    if array.shape[:1] != (examples,):
        raise ValueError(
            f"There are {examples} examples, and {name} has shape {array.shape}; give it a row "
            "for each example."
        )
    return array
