"""What a user's functions and selection decide in fixed cases, by which a run knows them again."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl.client.setup import ClientSetup
from tff_fl.slicing.selection import Chooser
from tff_fl.slicing.slicers.keys import KeyedTable
from tff_fl.slicing.slicers.units import Units

# Runs store a digest of the choices in these cases, so they must never change.
_ROUNDS, _SELECTING_CLIENTS, _TIERED_CLIENTS, _TOKENS = (1, 2, 3, 10, 100, 1000), 3, 500, 2000


def choices_of(setup: ClientSetup, weights: Sequence[Any], clients: int) -> dict[str, Any]:
    slicer = setup.slicer
    choices, units = {}, slicer.without_keys
    cases = [
        (tier, number, id)
        for tier in slicer.tiers
        for number in _ROUNDS
        for id in range(min(clients, _SELECTING_CLIENTS))
    ]
    if slicer.dealing and slicer.dealing.is_own_function:
        ids = np.unique(np.linspace(0, clients - 1, _TIERED_CLIENTS, dtype=np.int32))
        choices["the tiers of tier_of"] = [_tried(slicer.tier, id) for id in ids]
    if isinstance(units, Units):
        chooser = units.chooser
        if not (chooser.is_built_in or "rules" in chooser.fields_read()):
            # With a seed of its own, since a run compares its seed by itself.
            probe = Chooser(chooser.selection, units.layout, chooser.tiers, seed=0)
            probe.rule_states, tensors = chooser.rule_states, list(map(tf.constant, weights))

            def chosen(tier: int, number: int, id: int) -> Any:
                counters = {"round": tf.constant(number), "client_id": tf.constant(id)}
                return probe.choose(tier, weights=tensors, **counters)

            own = (case for case in cases if case[0] in units.tiers)
            choices["the units of the selection"] = [_tried(chosen, *case) for case in own]
    for keyed in slicer.tables:
        if keyed.is_asked:
            requests = [_tried(_requested, keyed, *case) for case in cases]
            choices[f"the selection's keys of {keyed.table.name}"] = requests
    if layers := setup.layers:
        choices["the layers of train_layers"] = [sorted(layers.untrained(*x, 0)) for x in cases]
    return choices


def _requested(keyed: KeyedTable, tier: int, number: int, id: int) -> Any:
    rows = np.linspace(0, keyed.table.rows - 1, _TOKENS, dtype=np.int32)
    tokens = np.setdiff1d(rows, keyed.always).astype(np.int32)
    counted = tf.constant(tokens), tf.constant(tokens.astype(np.int64) * 7919 % 13 + 1)
    return keyed.choose(tier, counted, tf.constant(number), tf.constant(id), seed=0)


def _tried(choose: Callable[..., Any], *case: Any) -> Any:
    try:
        return choose(*case)
    except tf.errors.InvalidArgumentError:  # A table that ends before this case.
        return -1
