"""What training costs a client, in operations and in memory."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_fl.client.setup import ClientSetup
from tff_fl.slicing.operations import Cost, training_cost

CostOf = Callable[[Sequence[tf.keras.Model], Any], Cost]


def training_operations(
    setup: ClientSetup, x_spec: Any, cost_of: CostOf | None = None
) -> list[Cost]:
    """The cost of training by tier. Where the trained layers vary, it is that of all layers.

    With `cost_of`, a model is counted by that alone, as some stored runs need.
    """
    costs, layers = _Costs(setup, x_spec, cost_of), setup.layers
    is_fixed = layers is not None and not layers.varies
    return [
        costs(tier, layers.untrained(tier, 1, 0, 0) if is_fixed else frozenset())
        for tier in setup.slicer.tiers
    ]


def client_costs(setup: ClientSetup, x_spec: Any) -> Callable[[int, int, int], Cost]:
    """From a tier, a round and a client's id to its cost, with the layers that it then trains."""
    costs, seed = _Costs(setup, x_spec), setup.slicer.spec.seed
    return lambda tier, number, id: costs(tier, setup.layers.untrained(tier, number, id, seed))


def forward_costs(setup: ClientSetup, x_spec: Any) -> list[Cost]:
    """The cost of a pass without gradients, by tier."""
    return [_Costs(setup, x_spec).of_model(tier, None) for tier in setup.slicer.tiers]


class _Costs:
    """A tier's cost, with what its optimizer and its rules add."""

    def __init__(self, setup: ClientSetup, x_spec: Any, cost_of: CostOf | None = None) -> None:
        self._setup, self._x_spec, self._cost_of = setup, x_spec, cost_of
        self._models = functools.cache(setup.slicer.trained_models)
        self.of_model = functools.lru_cache(4096)(self._count)

    def __call__(self, tier: int, untrained: frozenset[int]) -> Cost:
        setup, bound = self._setup, self._setup.rules.bound
        own = self.of_model(tier, untrained)
        # A second model that a rule trains has no frozen layers.
        whole = self.of_model(tier, frozenset()) if any(x.trains_aside for x in bound) else own
        nests = any(each.rule.trains_narrower for each in bound)
        asks = nests or any(each.has("operations") for each in bound)
        narrower = [self.of_model(tier, untrained, t) for t in setup.slicer.inside(tier) if asks]
        passes = sum(each.rule.forward_passes() for each in bound)
        forward = self.of_model(tier, None) if passes else own

        def operations(batches: int) -> float:
            """For one example and so many batches."""
            its, aside, *others = (x.operations_for(1, batches) for x in (own, whole, *narrower))
            added = sum(x.rule.operations(aside if x.trains_aside else its, others) for x in bound)
            return float(its + added + passes * forward.operations_for(1, batches))

        cost = dataclasses.replace(
            own, example_operations=operations(0), batch_operations=operations(1) - operations(0)
        )
        if self._cost_of:
            return cost
        return dataclasses.replace(
            cost,
            example_bytes=whole.example_bytes + sum(x.example_bytes for x in narrower if nests),
            fixed_bytes=whole.fixed_bytes + setup.rule_bytes.get(tier, 0),
        )

    def _count(
        self, tier: int, untrained: frozenset[int] | None, narrower: int | None = None
    ) -> Cost:
        """That of the model and its optimizer. For None, it is of the forward pass."""
        models, optimizer = self._models(tier, narrower), self._setup.optimizer
        if untrained is None:
            return training_cost(models, self._x_spec, lambda _: 1)
        if self._cost_of:
            return self._cost_of(models, self._x_spec)
        trained, frozen = [], set()
        for model in models:
            trainable = set(map(id, model.trainable_weights))
            for at, weight in zip(self._setup.slicer.places(tier), model.weights, strict=True):
                if at in untrained:
                    frozen.add(id(weight))
                elif id(weight) in trainable:
                    trained.append(weight)
        cost = training_cost(models, self._x_spec, untrained=frozen)
        slots = optimizer.slot_bytes(trained) if optimizer else 0
        return dataclasses.replace(cost, fixed_bytes=cost.fixed_bytes + slots)
