"""Ties a process to the store in which its clients' states lie between rounds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_fl.stores.index import Arrays, Position
from tff_fl.stores.store import FirstState, MemoryStore, Store


class ClientStates:
    """A `ProcessInfo`'s `client_states`. In a store, a client's state is a flat list of arrays."""

    def __init__(
        self, first: dict[str, Any], population: int | None, store: Store | None, settings: Any
    ) -> None:
        """`settings` are plain values that tell apart runs with the same first state."""
        self._structure = tf.nest.map_structure(lambda _: None, first)
        self._first = FirstState(first, population)
        self.settings = settings
        self._reached: Position | None = None
        self._is_chosen = False
        self.store: Store = MemoryStore()
        if store is not None:
            self.choose(store)

    def choose(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(
                f"store is a {type(store).__name__}; pass tff_fl.DiskStore(path) or "
                "tff_fl.MemoryStore()."
            )
        self.store, self._is_chosen = store, True

    def default_to(self, store: Store) -> None:
        """Takes this store, unless the user has chosen one."""
        if not self._is_chosen:
            self.store, self._reached = store, None

    def require_room(self, state: Any, ids: Sequence[int]) -> None:
        self.store.require_room(self._first, ids, _position(state), self._reached)

    def read(self, state: Any, ids: Iterable[int]) -> list[Arrays]:
        return self.store.read(self._first, map(int, ids), _position(state))

    def write(self, state: Any, states: Mapping[int, Arrays]) -> int:
        """Records the round that began at `state`, and returns the next state's mark."""
        self._reached = self.store.write(self._first, states, _position(state), self._reached)
        return self._reached.mark

    def by_rule(self, arrays: Arrays) -> dict[str, Any]:
        return tf.nest.pack_sequence_as(self._structure, arrays)


def _position(state: Any) -> Position:
    return Position(int(state.next_round), int(state.store_mark))
