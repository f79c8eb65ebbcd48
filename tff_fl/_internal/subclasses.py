"""Checks a user's subclass of `Rule`, `Selection` or `Sampler` for slips that pass in silence."""

import dataclasses
import difflib
import inspect
from typing import Any

import tensorflow as tf


def overrides(instance: object, base: type, *hooks: str) -> bool:
    """Whether its class replaces any of these methods of `base`."""
    return any(getattr(type(instance), hook) is not getattr(base, hook) for hook in hooks)


def require_sound(instance: Any, base: type) -> None:
    """Refuses a setting that is no field, and a misspelt hook."""
    kind = type(instance).__name__
    hooks = [name for name, member in vars(base).items() if name[0] != "_" and callable(member)]
    fields = {field.name for field in dataclasses.fields(instance)}
    annotated = [
        name
        for owner in type(instance).__mro__
        for name, annotation in inspect.get_annotations(owner).items()
        if "ClassVar" not in str(annotation)
    ]
    if unlisted := [n for n in (*vars(instance), *annotated) if n not in fields and n[0] != "_"]:
        raise TypeError(
            f"{kind}.{unlisted[0]} is not a field, so a run would not record it. Decorate the "
            "class with @dataclasses.dataclass(frozen=True), and declare its settings."
        )
    if clashing := fields.intersection([*hooks, "name"]):
        raise TypeError(
            f"{kind}'s field {clashing.pop()!r} hides a member of {base.__name__}. Rename it."
        )
    own = [name for name in dir(instance) if name not in dir(base) and name not in fields]
    for name in (name for name in own if name[0] != "_" and callable(getattr(instance, name))):
        if near := difflib.get_close_matches(name, hooks, 1, cutoff=0.88):
            raise TypeError(
                f"{kind}.{name} is no hook and would never be called. Rename it to {near[0]}, or "
                "start its name with an underscore."
            )
    if not overrides(instance, base, *hooks):
        raise TypeError(f"{kind} overrides no hook. The hooks are {', '.join(hooks)}.")


def as_tensors(owner: object, what: str, values: Any) -> Any:
    """What a hook of `owner` gave, in the same containers, if it is all numbers."""
    try:
        tensors = tf.nest.map_structure(tf.convert_to_tensor, values)
        if all(leaf.dtype != tf.string for leaf in tf.nest.flatten(tensors)):
            return tensors
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"The {what} of {type(owner).__name__} is {form_of(values)}. Give numbers or tensors "
        "of numbers, in lists, tuples or dicts."
    )


def in_form_of(wanted: Any, values: Any, what: str, if_empty: str) -> Any:
    """`values` as tensors in the containers of `wanted`, whose types and shapes they need."""

    def like(value: Any, model: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.convert_to_tensor(value, model.dtype), model.shape)

    models = tf.nest.flatten(wanted)
    try:
        tf.nest.assert_same_structure(wanted, values, check_types=False)
        shaped = list(map(like, tf.nest.flatten(values), models))
    except (TypeError, ValueError) as error:
        fix = "Keep the structure, the types and the shapes." if models else if_empty
        raise ValueError(
            f"{what} is {form_of(values)}, and must be {form_of(wanted)}. {fix}"
        ) from error
    return tf.nest.pack_sequence_as(wanted, shaped)


def form_of(values: Any) -> str:
    """A nest's containers, types and shapes, for a message."""

    def of(leaf: Any) -> str:
        if tf.is_tensor(leaf):
            return f"{leaf.dtype.name}{list(leaf.shape) if leaf.shape.rank is not None else ''}"
        return repr(leaf)

    return str(tf.nest.map_structure(of, values)).replace("'", "")
