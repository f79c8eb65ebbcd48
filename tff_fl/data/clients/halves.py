"""Parts each client's examples, so that a model tuned on one part is tested on the other."""

import numpy as np

from tff_fl.data.clients.population import Population
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.data.series.windows import Windows


def crossed_halves(population: Population, seed: int) -> list[tuple[Population, Population]]:
    """Two pairs of what to tune on and what to test on. Every example is tested once."""
    examples, names = population._examples, population._names
    tuned: list[dict[int, np.ndarray]] = [{}, {}]
    tested: list[dict[int, np.ndarray]] = [{}, {}]
    for id, rows in population._rows.items():
        if isinstance(examples, Windows):
            # Neighbouring windows share readings, so cut in time, and leave a gap.
            early, late = np.array_split(np.sort(rows), 2)
            span = examples.window + examples.horizon
            tested[0][id], tuned[0][id] = early, late[late >= early[-1] + span]
            tested[1][id], tuned[1][id] = late, early[early <= late.min(initial=rows.max()) - span]
        else:
            first, second = np.array_split(stream(seed, Draw.HALVES, id).permutation(rows), 2)
            tested[0][id], tested[1][id] = tuned[1][id], tuned[0][id] = first, second
    return [
        (Population(examples, names, tuning), Population(examples, names, test))
        for tuning, test in zip(tuned, tested, strict=True)
    ]


def without_examples(population: Population) -> Population:
    """One client, of id 0, whose datasets are empty."""
    return Population(population._examples, population._names, {0: np.zeros(0, np.int64)})
