"""Finds a few widths that suit a fleet of devices."""

import itertools
import math

import numpy as np
import tensorflow as tf

from tff_fl.data import ClientTiers, Devices, FederatedData
from tff_fl.data.checks import whole_number
from tff_fl.local.model_spec import ModelFn, ModelSpec
from tff_fl.slicing import axes
from tff_fl.slicing.axes import Counts
from tff_fl.slicing.budget import counts_at
from tff_fl.slicing.layout import Layout
from tff_fl.slicing.operations import training_cost
from tff_fl.training.clock.times import Times, checked_deadline, examples_by_id, require_devices
from tff_fl.training.cohorts import Cohorts

# A stored run resumes only if these give the same tiers.
_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_SHARE_FOR_WHOLE = 0.01


def tiers_for_devices(
    model_fn: ModelFn,
    data: FederatedData,
    devices: Devices,
    *,
    deadline: float | None = None,
    max_tiers: int = 4,
    client_batch_size: int = 20,
    client_epochs_per_round: int | None = None,
    client_steps_per_round: int | None = None,
    max_client_epochs: int | None = None,
    seed: int = 0,
) -> tuple[list[float], ClientTiers]:
    """A builder's `keep` and `tier_of`, in which each client has the widest tier that it can train.

        keep, tiers = tiers_for_devices(model_fn, data, devices, deadline=10)
        process = build_submodel_fed_avg(model_fn, keep=keep, tier_of=tiers, ...)
        run(process, data, devices=devices, deadline=10, ...)

    The narrowest tier is the one that the weakest able client needs, and the whole model is a tier
    if a hundredth of the clients can train it. The others make the geometric mean of the clients'
    widths largest. A client that can train none gets the narrowest. What rules add to the work or
    take off the bytes is not foreseen.

    Args:
      model_fn: The server's model.
      data: From `tff_fl.data`.
      devices: The clients'.
      deadline: In seconds. Without one, only memory limits a client.
      max_tiers: At least 2. Each adds to the time that the process takes to build.

    The other arguments must be those of `run`.
    """
    require_devices(devices, data)
    whole_number("max_tiers", max_tiers, minimum=2)
    if deadline is None and devices.memory_mb is None:
        raise ValueError(
            "Nothing limits these clients' widths. Give a deadline, or devices with memory_mb."
        )
    work = client_batch_size, client_epochs_per_round, client_steps_per_round
    examples = examples_by_id(devices, data, Cohorts(1, *work, seed, None, None, max_client_epochs))
    spec, one_tier = ModelSpec(model_fn, seed, recheck=False), np.zeros(len(examples), np.int32)
    layout, limit = Layout(spec.keras_model), checked_deadline(deadline)
    # Of the fractions that round to one model, the last names it.
    fractions = sorted({tuple(counts_at(layout, f).items()): f for f in _FRACTIONS}.values())

    def times(fraction: float) -> Times:
        counts = counts_at(layout, fraction)
        cost = training_cost([layout.build(counts)], data.train.element_spec[0])
        sent = np.array([_traffic(spec, layout, counts)])
        return Times(devices, examples, one_tier, [cost], sent, client_batch_size, limit)

    widest = np.zeros(len(examples))
    for fraction in fractions:
        widest[times(fraction).is_able] = fraction
    if not widest[data.train.ids].any():
        fastest = times(fractions[0]).seconds[data.train.ids].min()
        raise ValueError(
            f"No client can train even keep={fractions[0]} within its memory and the deadline. The "
            f"fastest would take {fastest:.3g} s. Allow more, or use a smaller model."
        )
    keep = _best(widest[data.train.ids], max_tiers)
    return keep, ClientTiers(np.maximum(np.searchsorted(keep, widest, side="right") - 1, 0))


def _traffic(spec: ModelSpec, layout: Layout, counts: Counts) -> tuple[int, int]:
    """Down and up. Each way also has the units' indices and one number, of four bytes each."""
    changeable = set(map(id, tf.nest.flatten(spec.changeable(spec.variables))))
    pairs = zip(spec.keras_model.weights, layout.narrow_shapes(counts), strict=True)
    sizes = {id(weight): math.prod(shape) * weight.dtype.size for weight, shape in pairs}
    extra = 4 * (1 + sum(counts.get(run, axes.length(run)) for run in layout.groups.values()))
    return extra + sum(sizes.values()), extra + sum(sizes[each] for each in changeable)


def _best(widest: np.ndarray, max_tiers: int) -> list[float]:
    widths, clients = np.unique(widest[widest > 0], return_counts=True)
    if len(widths) <= max_tiers:
        return widths.tolist()

    def merit(keep: list[float]) -> float:
        given = np.take(keep, np.searchsorted(keep, widths, side="right") - 1)
        return round(clients @ np.log(given), 6)

    fixed = {widths[0], *[1.0] * bool(np.mean(widest == 1) >= _SHARE_FOR_WHOLE)}
    others = itertools.combinations(sorted(set(widths) - fixed), max_tiers - len(fixed))
    return max((sorted(map(float, (*fixed, *some))) for some in others), key=merit)
