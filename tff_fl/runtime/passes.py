"""Runs a pass over the clients in blocks, and merges the blocks' aggregates in order."""

import collections
import concurrent.futures
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tff_fl.runtime import steps
from tff_fl.runtime.arguments import to_tensors
from tff_fl.runtime.cancellation import Cancellation
from tff_fl.runtime.schedule import ClientPass

# A block costs one merge. Small cohorts get a block per client, so that cores stay level.
_TARGET_BLOCKS = 64
_MAX_BLOCK_SIZE = 16
# Bounds the finished blocks that wait in memory behind a slow one.
_BLOCKS_AHEAD_PER_WORKER = 4
# The last zero that proved neutral for each fold. Most folds get the same tensors in every call.
_NEUTRAL: weakref.WeakKeyDictionary[steps.Fold, list[tf.Tensor]] = weakref.WeakKeyDictionary()


class Block(NamedTuple):
    """Consecutive clients. For a fold that is not `mergeable`, they return their values as is."""

    first: int
    clients: list[steps.Values]
    mergeable: list[bool]


class BlockResult(NamedTuple):
    partials: list[list[Any]]
    kept: list[steps.Values]


Submit = Callable[[Block], "concurrent.futures.Future[BlockResult]"]


class Workers(Protocol):
    """Where `run_block` runs."""

    def count(self) -> int: ...

    def prepare(
        self, client_pass: ClientPass, shared: steps.Values, cancellation: Cancellation
    ) -> Submit: ...


def run_pass(
    client_pass: ClientPass,
    values: steps.Values,
    clients: list[steps.Values],
    workers: Workers,
    cancellation: Cancellation,
) -> None:
    """Adds the aggregates to `values`, and what each client keeps to its entry in `clients`."""
    folds = client_pass.folds
    totals = [[values[slot] for slot in fold.zero] for fold in folds]
    mergeable = [_zero_is_neutral(fold, values, cancellation) for fold in folds]
    size = min(max(math.ceil(len(clients) / _TARGET_BLOCKS), 1), _MAX_BLOCK_SIZE)
    inputs = [{slot: client[slot] for slot in client_pass.inputs} for client in clients]
    blocks = [Block(i, inputs[i : i + size], mergeable) for i in range(0, len(clients), size)]
    shared = {slot: values[slot] for slot in client_pass.shared}
    submit = workers.prepare(client_pass, shared, cancellation)

    for block, result in _in_order(blocks, submit, workers.count() * _BLOCKS_AHEAD_PER_WORKER):
        for i, kept in enumerate(result.kept, block.first):
            clients[i].update(kept)
        for i, (fold, partial) in enumerate(zip(folds, result.partials, strict=True)):
            if not mergeable[i]:
                for value in partial:
                    totals[i] = fold.accumulate([*totals[i], *value], values, cancellation)
            elif block.first == 0:
                totals[i] = partial
            else:
                totals[i] = fold.merge([*totals[i], *partial], values, cancellation)
    for fold, total in zip(folds, totals, strict=True):
        values.update(zip(fold.outputs, total, strict=True))


def run_block(
    client_pass: ClientPass, shared: steps.Values, block: Block, cancellation: Cancellation
) -> BlockResult:
    folds = list(zip(client_pass.folds, block.mergeable, strict=True))
    partials = [[shared[s] for s in fold.zero] if merges else [] for fold, merges in folds]
    kept = []
    for position, inputs in enumerate(block.clients, block.first):
        values = shared | to_tensors(inputs)
        try:
            steps.run(client_pass.steps, values, cancellation)
            for i, (fold, merges) in enumerate(folds):
                value = [values[slot] for slot in fold.inputs]
                if merges:
                    partials[i] = fold.accumulate([*partials[i], *value], values, cancellation)
                else:
                    partials[i].append(value)
        except tf.errors.OpError as error:
            raise type(error)(None, None, _blame(position, error.message)) from None
        except ValueError as error:
            raise ValueError(_blame(position, str(error))) from error
        kept.append({slot: values[slot] for slot in client_pass.kept})
    return BlockResult(partials, kept)


def _blame(position: int, cause: str) -> str:
    return f"The client at position {position} of the cohort failed: {cause}"


def _zero_is_neutral(fold: steps.Fold, values: steps.Values, cancellation: Cancellation) -> bool:
    """Whether each block may start from the zero. The stock runtime counts the zero only once."""
    zero = [values[slot] for slot in fold.zero]
    if not all(isinstance(leaf, tf.Tensor) for leaf in zero):
        return False
    if fold in _NEUTRAL and all(map(operator.is_, zero, _NEUTRAL[fold])):
        return True
    try:
        twice = fold.merge([*zero, *zero], values, cancellation.child())
    except tf.errors.OpError:
        return False
    neutral = all(np.array_equal(a.numpy(), b.numpy()) for a, b in zip(zero, twice, strict=True))
    if neutral and not fold.merge.captures:
        _NEUTRAL[fold] = zero
    return neutral


def _in_order(
    blocks: list[Block], submit: Submit, ahead: int
) -> Iterator[tuple[Block, BlockResult]]:
    """Yields each block with its result. An error in any block does not wait its turn."""
    running = collections.deque(submit(block) for block in blocks[:ahead])
    for i, block in enumerate(blocks):
        while not running[0].done():
            waiting = []
            for future in running:
                if future.done():
                    future.result()
                else:
                    waiting.append(future)
            if running[0] in waiting:
                concurrent.futures.wait(waiting, return_when=concurrent.futures.FIRST_COMPLETED)
        if i + ahead < len(blocks):
            running.append(submit(blocks[i + ahead]))
        yield block, running.popleft().result()
