"""A submodel plan: how many units of each group a client keeps, and all that follows from it."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tff_fl import keras_3
from tff_fl._internal.stacks import is_keras_3
from tff_fl._internal.tensors import Array
from tff_fl.slicing import axes, blocks, rescaling
from tff_fl.slicing.indexing import Consecutive, Cut
from tff_fl.slicing.keep import Keep, cost_of, kept_counts, widest_fraction
from tff_fl.slicing.layout import Layout
from tff_fl.slicing.operations import USUAL_BATCH, Cost
from tff_fl.slicing.selection import Chooser, SelectionLike, as_index_vector


def plan_submodel(
    keras_model: tf.keras.Model,
    keep: Keep | None = None,
    *,
    max_parameters: float | None = None,
    max_bytes: float | None = None,
    max_operations: float | None = None,
) -> SubmodelPlan:
    """Finds the weight axes of a model that must be cut together, and how far to cut each.

    Args:
        keras_model: A Sequential or functional model with an input shape. It is not changed.
        keep: The fraction to keep of every hidden layer, such as `0.8`, or a mapping from layer
            names to counts of units (integers) or fractions (floats), such as `{"dense": 410}`.
        max_parameters: A budget, in place of `keep`. The plan then has the largest fraction that
            meets every budget given, as its `keep`.
        max_bytes: Likewise, for the size of the weights.
        max_operations: Likewise, for those of training on one example.
    """
    limits = {
        "max_parameters": max_parameters,
        "max_bytes": max_bytes,
        "max_operations": max_operations,
    }
    keras_model = keras_3.converted(keras_model)
    layout = Layout(keras_model)
    if any(limit is not None for limit in limits.values()):
        if keep is not None:
            raise ValueError("Give the submodel's size in one way: keep, or a budget.")
        sizes = [weight.dtype.size for weight in keras_model.weights]
        keep = widest_fraction(layout, sizes, limits)
    return SubmodelPlan(layout, kept_counts(layout, keep), keep)  # type: ignore[arg-type]


class SubmodelPlan:
    """Made by `plan_submodel`. Every list of weights is in the order of `get_weights()`.

    `gather`, `scatter`, `held` and `export` cut exactly the groups in their `indices`, to the
    units given there, whatever this plan keeps.

    Attributes:
      keep: What `plan_submodel` was given, or found for a budget. Pass it to a builder.
    """

    def __init__(self, layout: Layout, kept: Mapping[str, int], keep: Keep | None = None) -> None:
        self._layout, self.keep = layout, keep
        # By name, as tf.data orders a mapping: TFF would swap the groups' indices otherwise.
        self._kept = dict(sorted(kept.items()))
        self._counts = layout.counts(kept)

    @property
    def widths(self) -> dict[str, int]:
        """The full number of units in each group that this plan cuts or that `keep` names."""
        return {group: axes.length(self._layout.groups[group]) for group in self._kept}

    @property
    def kept(self) -> dict[str, int]:
        """How many units of each of those groups a client gets."""
        return dict(self._kept)

    @property
    def operations(self) -> int:
        """The floating-point operations of training on one example, in batches of 20."""
        return int(self._cost.operations)

    def training_memory(self, batch_size: int) -> int:
        """An estimate in bytes, for plain SGD. See docs/costs.md."""
        return self._cost.memory(batch_size)

    @functools.cached_property
    def _cost(self) -> Cost:
        return cost_of(self._layout, self._counts)

    def indices(
        self,
        seed: int,
        round: int | tf.Tensor = 1,
        client_id: int | tf.Tensor = 0,
        selection: SelectionLike = "random",
        weights: Sequence[Array] | None = None,
    ) -> dict[str, tf.Tensor]:
        """An int32 vector of kept units for each group, eagerly or in a graph.

        Args:
            seed: The run's seed.
            round: Counts from 1.
            client_id: The client's place in the population.
            selection: As for a builder. One that keeps state is in its first, and one that looks
                at the cohort finds the client alone in its round.
            weights: The full model's, for a selection that reads them.
        """
        if not isinstance(seed, numbers.Integral):
            raise TypeError(f"seed must be an integer, and is {seed!r}.")
        chooser = Chooser(selection, self._layout, [self._kept], int(seed))
        if chooser.selection.forms_ensemble:
            blocks.block_count(self._layout, self._kept)
        return chooser.choose(
            0,
            round=_counter("round", round, first=1),
            client_id=_counter("client_id", client_id, first=0),
            weights=None if weights is None else self._tensors(weights, self._layout.shapes),
        )

    def gather(
        self, weights: Sequence[Array | None], indices: Mapping[str, npt.ArrayLike]
    ) -> list[tf.Tensor | None]:
        """The narrow weights, as tensors. An entry that is None stays None."""
        cut = self._cut(indices)
        tensors = self._tensors(weights, self._layout.shapes)
        return [
            None if tensor is None else cut.gather(tensor, weight)
            for tensor, weight in zip(tensors, self._layout.weights, strict=True)
        ]

    def scatter(
        self, narrow_weights: Sequence[Array | None], indices: Mapping[str, npt.ArrayLike]
    ) -> list[tf.Tensor | None]:
        """Full-size tensors, zero outside the kept units. An entry that is None stays None."""
        cut = self._cut(indices)
        tensors = self._tensors(narrow_weights, list(map(cut.narrow_shape, self._layout.weights)))
        return [
            None if tensor is None else cut.scatter(tensor, weight)
            for tensor, weight in zip(tensors, self._layout.weights, strict=True)
        ]

    def held(self, indices: Mapping[str, npt.ArrayLike]) -> list[tf.Tensor]:
        """Per weight, a bool mask of the kept entries, in the smallest shape that broadcasts."""
        return list(map(self._cut(indices).held, self._layout.weights))

    def submodel(self) -> tf.keras.Model:
        """A fresh, narrower Keras model, with new initial weights and no rescaling."""
        return self._layout.build(self._counts)

    def scale_inputs(self, narrow_model: tf.keras.Model, rescale: str) -> tf.keras.Model:
        """Has each layer that sums over a cut axis scale its input; changes and returns the model.

        The factor is full / kept units (`linear`), its square root (`sqrt`) or 1 (`none`). It is
        no part of the model's config, so save what `export` gives instead.
        """
        if is_keras_3(narrow_model):
            raise TypeError(
                "scale_inputs cannot change a Keras 3 model. Give it plan.submodel(), or the copy "
                "that tff_fl.models.as_tf_keras makes of your model."
            )
        self._check_shapes(narrow_model.weights, self._layout.narrow_shapes(self._counts))
        rescaling.scale_inputs(self._layout, self._counts, narrow_model, rescale)
        return narrow_model

    def export(
        self,
        weights: Sequence[Array | None],
        indices: Mapping[str, npt.ArrayLike],
        rescale: str = "sqrt",
    ) -> tf.keras.Model:
        """A plain Keras model of the kept units, with the factors folded into its kernels."""
        if any(weight is None for weight in weights):
            raise ValueError("export needs every weight of the full model, and one is None.")
        narrow = self.gather(weights, indices)
        counts = self._layout.counts({group: np.size(units) for group, units in indices.items()})
        if 0 in counts.values():
            raise ValueError("export needs at least one unit in every group of indices.")
        folded = rescaling.folded(self._layout, counts, narrow, rescale)
        model = self._layout.build(counts)
        model.set_weights(folded)
        return model

    def ensemble_factors(self, rescale: str = "sqrt") -> list[np.ndarray]:
        """Per weight, the factor that turns weights trained in `blocks` into their ensemble.

        Each broadcasts to its weight. It is zero between blocks and for units in none.
        """
        equal = blocks.equal_blocks(self._layout, self._kept)
        return blocks.ensemble_factors(self._layout, equal, rescale)

    def __repr__(self) -> str:
        layout = self._layout
        narrow = sum(map(math.prod, layout.narrow_shapes(self._counts)))
        full = sum(map(math.prod, layout.shapes))
        lines = [f"Submodel of '{layout.recipe.config['name']}': {narrow:,} of {full:,} parameters"]
        for group, run in layout.groups.items():
            members = [maker for maker in layout.makers if run in maker.runs]
            blocks = any(axis != run for maker in members for axis in maker.axes)
            layers = [
                f"{maker.name} ({self._sizes(maker.axes)})" if blocks else maker.name
                for maker in members
            ]
            kept = self._kept.get(group, run.size)
            lines.append(
                f"  {group}: keeps {kept} of {run.size} units; layers: {', '.join(layers)}"
            )
        whole: dict[axes.Axes, list[Any]] = {}
        for maker in layout.makers:
            if not maker.runs:
                whole.setdefault(maker.axes, []).append(maker)
        for first, *others in whole.values():
            names = ", ".join(maker.name for maker in [first, *others])
            lines.append(f"  {names}: stays whole, as {first.why_whole}")
        lines += [
            f"  {name}: stays whole, as {reason}"
            for name, reason in layout.unfollowed.items()
            if not any(reason in line for line in lines)
        ]
        return "\n".join([*lines, self._cost_line()])

    def _cost_line(self) -> str:
        try:
            operations, memory = self.operations, self.training_memory(USUAL_BATCH)
        except Exception:  # It runs the user's layers, and printing must not fail for them.
            return "  Its operations cannot be counted; plan.operations says why."
        return (
            f"  Training takes {operations:,} operations an example, and about "
            f"{memory / 1e6:,.2f} MB in batches of {USUAL_BATCH}."
        )

    def _sizes(self, along: axes.Axes) -> str:
        return ", ".join(f"{axes.narrow_size(axis, self._counts)} of {axis.size}" for axis in along)

    def _cut(self, indices: Mapping[str, Any]) -> Cut:
        groups = self._layout.groups
        if not isinstance(indices, Mapping):
            raise TypeError(
                f"indices must map groups to units, as plan.indices() does, and is {indices!r}."
            )
        kept = {}
        for group, units in indices.items():
            if group not in groups:
                raise ValueError(f"indices names {group!r}. The model's groups: {list(groups)}.")
            vector = as_index_vector(group, units, axes.length(groups[group]))
            kept[groups[group]] = tf.cast(vector, tf.int32)
        return Cut(kept, isinstance(indices, Consecutive))

    def _tensors(self, weights: Sequence[Any], shapes: Sequence[Sequence[int | None]]) -> list[Any]:
        tensors = [None if weight is None else tf.convert_to_tensor(weight) for weight in weights]
        self._check_shapes(tensors, shapes)
        return [
            x if x is None or x.shape.is_fully_defined() else tf.ensure_shape(x, shape)
            for x, shape in zip(tensors, shapes, strict=True)
        ]

    def _check_shapes(self, weights: Sequence[Any], shapes: Sequence[Sequence[int | None]]) -> None:
        advice = "Pass every weight, in the order of get_weights()."
        if len(weights) != len(shapes):
            raise ValueError(f"The model has {len(shapes)} weights, not {len(weights)}. {advice}")
        for name, weight, shape in zip(self._layout.weight_names, weights, shapes, strict=True):
            if weight is not None and not weight.shape.is_compatible_with(shape):
                raise ValueError(
                    f"'{name}' needs shape {tuple(shape)} here, and has {weight.shape}. {advice}"
                )


def layout_of(plan: SubmodelPlan) -> Layout:
    return plan._layout


def _counter(name: str, value: int | tf.Tensor, first: int) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    known = tf.get_static_value(tensor)
    if (
        not tensor.dtype.is_integer
        or tensor.shape.rank
        or (known is not None and not first <= known <= tf.int32.max)
    ):
        raise ValueError(f"{name} must be one int32 that counts from {first}, and is {value!r}.")
    return tf.cast(tensor, tf.int32)
