"""FedProx with SCAFFOLD on tiers of `problems.mlp`, in NumPy."""

import numpy as np

import tff_fl
from tests.algorithms import problems as p


def places(indices):
    """Where each weight of the narrow `mlp` lies in the full one."""
    first = np.asarray(indices.get("first", range(8)))
    second = np.asarray(indices.get("second", range(6)))
    return [np.s_[:, first], first, np.ix_(first, second), second, second, np.s_[:]]


def proximal_scaffold(start, cohorts, keep, rate, strength, population, seed=0):
    """A cohort is {id: its batches}. Gives the weights, the server's variate and the clients'."""
    x = [np.float64(weight) for weight in start]
    c, own = [0 * weight for weight in x], {}
    plans = [tff_fl.plan_submodel(p.mlp(), each) for each in keep]
    for number, cohort in enumerate(cohorts, 1):
        sums, holders, changes = ([0 * weight for weight in x] for _ in range(3))
        for id, batches in cohort.items():
            at = places(plans[id % len(keep)].indices(seed, number, id))
            c_i = own.setdefault(id, [0 * weight for weight in x])
            received = y = [weight[place] for weight, place in zip(x, at, strict=True)]
            scales, seen = np.sqrt([8 / len(y[1]), 6 / len(y[3])]), []
            for batch in batches:
                raw = p.numpy_gradients(y, *batch, scales)
                seen.append([g + strength * (y[k] - received[k]) for k, g in enumerate(raw)])
                y = [
                    y[k] - rate * (g - c_i[k][at[k]] + c[k][at[k]]) for k, g in enumerate(seen[-1])
                ]
            size = sum(len(labels) for _, labels in batches)
            for k, place in enumerate(at):
                variate = np.mean([gradients[k] for gradients in seen], 0)
                changes[k][place] += variate - c_i[k][place]
                c_i[k][place] = variate
                sums[k][place] += size * (y[k] - received[k])
                holders[k][place] += size
        x = [w + s / np.maximum(h, 1) for w, s, h in zip(x, sums, holders, strict=True)]
        c = [old + change / population for old, change in zip(c, changes, strict=True)]
    return x, c, own
