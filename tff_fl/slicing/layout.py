"""A model's groups of units, and where they lie in its weights. Independent of `keep`."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Set

import tensorflow as tf

from tff_fl.slicing import axes
from tff_fl.slicing.adapter import RANK
from tff_fl.slicing.axes import Axes, Axis, Counts, Units
from tff_fl.slicing.names import stable_names
from tff_fl.slicing.rebuild import Changes, rebuild
from tff_fl.slicing.recipes import (
    ModelRecipe,
    Recipe,
    callable_losses,
    snapshot,
    whole_layers,
    with_sublayers,
)
from tff_fl.slicing.walk import walk


@dataclasses.dataclass(frozen=True)
class Maker:
    """A layer that makes units, and so can be named in `keep`."""

    name: str
    aliases: tuple[str, ...]
    axes: Axes

    @property
    def runs(self) -> list[Units]:
        return list(dict.fromkeys(run for axis in self.axes for run in axes.cuttable_runs(axis)))

    @property
    def why_whole(self) -> str:
        reasons = [run.reason for axis in self.axes for run in axes.runs(axis) if run.reason]
        if all(axis.size == 1 for axis in self.axes):
            return "it has a single unit"
        return reasons[-1] if reasons else "it is tied to an axis of fixed size"


class Layout:
    def __init__(
        self,
        model: tf.keras.Model,
        frozen: Collection[str] | None = None,
        without_rule: Collection[str] = (),
    ) -> None:
        """A stored run names the frozen layers that it keeps whole, and those that had no rule."""
        self.recipe: ModelRecipe = snapshot(model)
        self.names = stable_names(model)
        whole = [x for x in whole_layers(model) if frozen is None or self.names[id(x)] in frozen]
        self.frozen = [self.names[id(layer)] for layer in whole]
        findings = walk(self.recipe, self.names, whole, without_rule)
        self.weight_names = [weight.name for weight in model.weights]
        self.shapes = [tuple(weight.shape) for weight in model.weights]
        self.weights: list[Axes] = [
            tuple(map(axes.resolve, findings.weights.get(position) or map(axes.fixed, shape)))
            for position, shape in enumerate(self.shapes)
        ]
        self.unit_axes = findings.unit_axes
        self.outputs = {name: axes.resolve(axis) for name, axis in findings.outputs.items()}
        self.sums = list(findings.sums.values())
        self.hidden = findings.hidden
        self.pooled = {run for axis in findings.pooled for run in axes.runs(axis)}
        self.unfollowed = {self.names[id(r.source)]: why for r, why in findings.unfollowed.items()}
        self.unfollowed_learners = [
            why for recipe, why in findings.unfollowed.items() if recipe.source.trainable_weights
        ]
        # The runs that release 1 kept whole. They are named last, since names seed stored runs.
        self.recent = {run for axis in findings.recent for run in axes.cuttable_runs(axis)}
        self.makers = _makers(model, findings.units, self.names)
        if ranks := tuple(dict.fromkeys(map(axes.resolve, findings.ranks.values()))):
            self.makers.insert(0, Maker(RANK, (), ranks))
        self.groups = _named_groups(self.makers, self.recent)
        self.trainable = trainable_flags(model)
        self._settings = dict(findings.settings)
        self._positions = {
            id(layer): [findings.positions.get(id(weight)) for weight in layer.weights]
            for layer in with_sublayers(model)
            if layer.built
        }
        self._loss_count = callable_losses(model)

    def counts(self, kept: Mapping[str, int]) -> Counts:
        return {self.groups[name]: count for name, count in kept.items()}

    def narrow_shapes(self, counts: Counts) -> list[tuple[int, ...]]:
        return [tuple(axes.narrow_size(axis, counts) for axis in w) for w in self.weights]

    def changes(self, counts: Counts) -> Changes:
        return {
            recipe: {
                path: size
                for path, axis in settings.items()
                if axis.size is not None and (size := axes.narrow_size(axis, counts)) != axis.size
            }
            for recipe, settings in self._settings.items()
        }

    def build(self, counts: Counts) -> tf.keras.Model:
        """A fresh model of these widths, checked to hold the weights that the rules describe."""
        built, shapes = rebuild(self.recipe, self.changes(counts)), self.narrow_shapes(counts)
        model = built[self.recipe]
        positions = {id(weight): position for position, weight in enumerate(model.weights)}
        for recipe, layer in built.items():
            places = self._positions.get(id(recipe.source), [])
            expected = [(place, shapes[place]) for place in places if place is not None]
            found = [(positions.get(id(weight)), tuple(weight.shape)) for weight in layer.weights]
            if found != expected:
                raise ValueError(
                    f"The narrow copy of '{layer.name}' ({type(layer).__name__}) has weights "
                    f"(position, shape) {found[:6]}, and the plan expects {expected[:6]}. Its rule "
                    "must describe every weight, and it must not borrow another layer's."
                )
        if trainable_flags(model) != self.trainable:
            raise ValueError(
                "The narrow copy trains other weights than the full model. "
                "Freeze whole layers, by setting `trainable` on them."
            )
        if callable_losses(model) < self._loss_count:
            raise ValueError(
                "The model has a loss from add_loss(callable), which is bound to the full weights. "
                "Use the layers' regularizer arguments, such as kernel_regularizer."
            )
        return model


def trainable_flags(model: tf.keras.Model) -> list[bool]:
    trainable = {id(weight) for weight in model.trainable_weights}
    return [id(weight) in trainable for weight in model.weights]


def _makers(
    model: tf.keras.Model, units: Mapping[Recipe, list[Axis]], names: Mapping[int, str]
) -> list[Maker]:
    made = {id(recipe.source): found for recipe, found in units.items()}
    makers = []
    for layer in with_sublayers(model)[1:]:
        # A wrapper and the layer in it are one to the user, who may have named either.
        nest = [layer]
        while isinstance(nest[-1], tf.keras.layers.Wrapper):
            nest.append(nest[-1].layer)
        found = [axis for member in nest for axis in made.pop(id(member), [])]
        if found:
            name, *aliases = (names[id(member)] for member in nest if id(member) in names)
            makers.append(
                Maker(name, tuple(aliases), tuple(dict.fromkeys(map(axes.resolve, found))))
            )
    return makers


def _named_groups(makers: list[Maker], recent: Set[Units]) -> dict[str, Units]:
    """Names a group after its first layer, passing over layers that span several groups."""
    names: dict[Units, str] = {}
    numbers: collections.Counter[str] = collections.Counter()
    for left_out in (recent, set()):
        spans = [(m.name, [run for run in m.runs if run not in left_out]) for m in makers]
        for name, runs in spans:
            if len(runs) == 1:
                names.setdefault(runs[0], name)
        for name, runs in spans:
            for run in runs:
                if run not in names:
                    numbers[name] += 1
                    names[run] = f"{name}:{numbers[name]}"
    return {names[run]: run for maker in makers for run in maker.runs}
