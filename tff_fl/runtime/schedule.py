"""Groups steps into stages: the server's steps, then one pass over the clients.

A pass does all that a client can do, for every aggregation at once, so that the client's values
can be dropped straight away. A further pass is needed only where clients read an aggregate.
"""

import collections
import dataclasses
import uuid
from typing import NamedTuple

from tff_fl.runtime import fusion
from tff_fl.runtime.compiler import Dataflow
from tff_fl.runtime.steps import Fold, Slots, Step


@dataclasses.dataclass(frozen=True, eq=False)
class ClientPass:
    """What each client does. It reads `shared` slots, and its own `inputs`; `kept` outlive it."""

    shared: Slots
    inputs: Slots
    steps: tuple[Step, ...]
    folds: tuple[Fold, ...]
    kept: Slots
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


class Stage(NamedTuple):
    server_steps: tuple[Step, ...]
    client_pass: ClientPass | None
    needed_later: frozenset[int]


def schedule(flow: Dataflow) -> list[Stage]:
    numbers = _stage_numbers(flow)
    needed = set(flow.results)
    stages = []
    for number in range(max(numbers.values(), default=-1), -1, -1):
        steps = [step for step in flow.steps if numbers[step] == number]
        folds = tuple(step for step in steps if isinstance(step, Fold))
        client = tuple(step for step in steps if _runs_at_clients(step, flow))
        server = tuple(step for step in steps if step not in folds and step not in client)
        written = {slot for step in client for slot in step.outputs}
        read = {slot for step in client + folds for slot in step.reads} - written
        client_pass = ClientPass(
            shared=tuple(read - flow.at_clients),
            inputs=tuple(read & flow.at_clients),
            steps=fusion.fused(client, needed.union(*(fold.reads for fold in folds))),
            folds=fusion.one_fold(folds),
            kept=tuple(written & needed),
        )
        server = fusion.fused(server, needed | read)
        stages.append(Stage(server, client_pass if client or folds else None, frozenset(needed)))
        needed.update(*(step.reads for step in steps))
    return stages[::-1]


def _runs_at_clients(step: Step, flow: Dataflow) -> bool:
    return step.outputs[0] in flow.at_clients


def _stage_numbers(flow: Dataflow) -> dict[Step, int]:
    """Folds come as early as they can, and other client work as late, to hold the least."""
    ready: dict[int, int] = collections.defaultdict(int)
    numbers = {}
    for step in flow.steps:
        numbers[step] = max((ready[slot] for slot in step.reads), default=0)
        ready.update(dict.fromkeys(step.outputs, numbers[step] + isinstance(step, Fold)))

    first_use = {slot: ready[slot] for slot in flow.results}
    for step in reversed(flow.steps):
        if _runs_at_clients(step, flow):
            numbers[step] = min(first_use[slot] for slot in step.outputs if slot in first_use)
        for slot in step.reads:
            first_use[slot] = min(first_use.get(slot, numbers[step]), numbers[step])
    return numbers
