"""Gives objects other attributes for the length of a block."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Makes each change, given as an object, a name and a value, and undoes it afterwards.

    It bypasses `setattr`, through which a Keras layer would track the value as a part of itself.
    """
    with contextlib.ExitStack() as undo:
        for holder, name, value in changes:
            own = vars(holder)
            if name in own:
                undo.callback(own.__setitem__, name, own[name])
            else:
                undo.callback(own.pop, name, None)
            own[name] = value
        yield
