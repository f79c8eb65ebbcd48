"""Checks of the options that callers pass, and the wording that their messages share."""

import numbers
from collections.abc import Iterable
from typing import Any, TypeGuard


def whole_number(option: str, value: Any, *, minimum: int) -> int:
    if type(value) is int and value >= minimum:  # The test for `Integral` is slow.
        return value
    if not is_integer(value) or value < minimum:
        raise ValueError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def refuse_given(subject: str, **options: Any) -> None:
    """Refuses the first option that is not None: ignoring it would hide a misunderstanding."""
    for option, value in options.items():
        if value is not None:
            raise ValueError(f"{option} does not apply to {subject}; leave it out.")


def listed(names: Iterable[Any], limit: int = 20) -> str:
    """Names for a message, quoted so that it stays on one line."""
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def is_integer(value: object) -> TypeGuard[int]:
    """Tells whether a value is Python's or NumPy's integer, and not True or False."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
