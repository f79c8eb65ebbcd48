"""What a round's clients computed, and the most memory that one of them needed."""

import numpy as np

from tff_fl._internal.csv_files import Row
from tff_fl.data import Population
from tff_fl.rounds.info import ProcessInfo
from tff_fl.training.clock.turns import Turn
from tff_fl.training.cohorts import Cohorts, tiers_of


class RoundCosts:
    """Gives the columns `operations` and `client_memory`, for a run with `count_operations`."""

    def __init__(self, info: ProcessInfo, train: Population, cohorts: Cohorts) -> None:
        if not (info.operations or info.client_costs):
            raise ValueError(
                "This process does not say what its clients compute. Leave out count_operations."
            )
        self._info, self._train, self._cohorts = info, train, cohorts
        x_spec = train.element_spec[0]
        self._of_client = info.client_costs(x_spec) if info.client_costs else None
        self._of_tiers = info.operations(x_spec) if info.operations and not self._of_client else ()

    def __call__(self, row: Row, turn: Turn) -> Row:
        """`row` has the process's own columns."""
        if self._of_client is None:
            costs = self._of_tiers
            tiers = [f"tiers_{n}_" for n in range(len(costs))] if len(costs) > 1 else [""]
            work = [(row[f"{t}train_examples"], row[f"{t}train_batches"]) for t in tiers]
        else:
            cohorts, began = self._cohorts, turn.downloaded or [int(row["round"])] * len(turn.ids)
            ids = np.array(list(map(cohorts.trains_as, turn.ids)), np.int32)
            moments = zip(tiers_of(self._info, ids).tolist(), began, ids.tolist(), strict=True)
            costs = [self._of_client(*moment) for moment in moments]
            work = [cohorts.work(self._train, id) for id in turn.ids.tolist()]
        pairs = [(cost, amounts) for cost, amounts in zip(costs, work, strict=True) if amounts[0]]
        memory = (cost.memory(self._cohorts.client_batch_size) for cost, _ in pairs)
        return {
            "operations": round(sum(cost.operations_for(*amounts) for cost, amounts in pairs)),
            "client_memory": max(memory, default=0),
        }
