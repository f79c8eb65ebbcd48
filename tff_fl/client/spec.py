"""Everything that a builder needs to know of a `model_fn`, read from an eager model."""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import keras_3
from tff_fl._internal import keras_state, private_api, raw_draws, seeds
from tff_fl._internal.checks import is_integer
from tff_fl._internal.tensors import eagerly
from tff_fl.client import model_checks
from tff_fl.client.keras_model import KerasModel
from tff_fl.slicing.recipes import frozen_ids

ModelFn = Callable[[], tff.learning.models.VariableModel]
ModelWeights: TypeAlias = tff.learning.models.ModelWeights
Weights: TypeAlias = list[tf.Tensor]  # A tensor for each trainable weight.
View = TypeVar("View", bound=Any)

_AT_START = seeds.Purpose.RAW_DRAWS_AT_START
# By id, since a callable object need not be hashable.
_PASSED: weakref.WeakValueDictionary[int, ModelFn] = weakref.WeakValueDictionary()


class Delta(NamedTuple):
    """One value for each weight that training can change; frozen weights have none."""

    trainable: list[Any]
    statistics: list[Any]


class ModelSpec:
    """A checked `model_fn`, with an eager model that holds the seeded initial weights.

    A model's weights have one order, that of `order`. `ModelWeights`, a `Delta` and a list of the
    trainable weights are views of it, which TFF's types and the rules need: `flat` and `view`
    convert between the two.
    """

    model_fn: ModelFn
    seed: int
    model: KerasModel
    parts: private_api.KerasParts
    keras_model: tf.keras.Model
    input_spec: Any
    order: list[tf.Variable]  # As in `get_weights()`, and then any copies by tier.
    variables: ModelWeights
    weight_specs: ModelWeights
    statistic_positions: list[int]
    delta_specs: Delta

    def __init__(self, model_fn: ModelFn, seed: int = 0, *, recheck: bool = True) -> None:
        """Without `recheck`, a function that has passed the checks is spared them."""
        if not is_integer(seed) or not 0 <= seed < 2**63:
            raise ValueError(f"seed is {seed!r}; give a whole number from 0 to 2**63 - 1.")
        self.model_fn = model_fn
        self.seed = int(seed)
        build = build_model if not recheck and _has_passed(model_fn) else checked_model
        self.model = build(model_fn, self.seed)
        self.parts = self.model.parts
        self.keras_model = self.parts.model
        self.input_spec = self.model.input_spec

        self.order = list(self.keras_model.weights)
        self.variables = ModelWeights(
            list(self.model.trainable_variables), list(self.model.non_trainable_variables)
        )
        self.weight_specs = tf.nest.map_structure(
            lambda variable: tf.TensorSpec(variable.shape, variable.dtype), self.variables
        )
        self.statistic_positions = statistic_positions(self.keras_model)
        self.delta_specs = self.changeable(self.weight_specs)

    def with_copies_of(self, weights: Sequence[tf.Variable]) -> "ModelSpec":
        """A spec whose trainable weights end in copies of these, which Keras's model lacks."""
        longer, (trainable, others) = copy.copy(self), self.variables
        with eagerly():
            copies = list(map(tf.Variable, weights))
        longer.order = [*self.order, *copies]
        longer.variables = ModelWeights([*trainable, *copies], others)
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in longer.variables.trainable]
        longer.weight_specs = self.weight_specs._replace(trainable=specs)
        longer.delta_specs = longer.changeable(longer.weight_specs)
        return longer

    def changeable(self, weights: ModelWeights) -> Delta:
        """The weights that training can change."""
        statistics = [weights.non_trainable[i] for i in self.statistic_positions]
        return Delta(list(weights.trainable), statistics)

    def with_changed(self, weights: ModelWeights, changed: Delta) -> ModelWeights:
        """`weights` with the changeable ones replaced."""
        non_trainable = list(weights.non_trainable)
        for position, value in zip(self.statistic_positions, changed.statistics, strict=True):
            non_trainable[position] = value
        return ModelWeights(list(changed.trainable), non_trainable)

    def flat(self, view: ModelWeights | Delta | Weights) -> list[Any]:
        """A view's values in the one order, with None for the weights that it leaves out."""
        value_of = dict(zip(map(id, _joined(self._variables_in(view))), _joined(view), strict=True))
        return [value_of.get(id(variable)) for variable in self.order]

    def view(self, values: Sequence[Any], like: Any = None) -> Any:
        """Undoes `flat`, into a view of the kind of `like`, or else into `ModelWeights`."""
        value_of = dict(zip(map(id, self.order), values, strict=True))
        variables = self.variables if like is None else self._variables_in(like)
        return tf.nest.map_structure(lambda variable: value_of[id(variable)], variables)

    def mapped(self, function: Callable[[list[Any]], Sequence[Any]], view: View) -> View:
        """Applies a function of the flat list to any view."""
        return self.view(function(self.flat(view)), view)

    def without(self, weights: ModelWeights, places: Collection[int], filler: Any) -> ModelWeights:
        """`weights`, with `filler` at these places of the one order."""
        return self.view([filler if at in places else x for at, x in enumerate(self.flat(weights))])

    def _variables_in(self, view: ModelWeights | Delta | Weights) -> Any:
        if isinstance(view, Delta):
            return self.changeable(self.variables)
        return (
            self.variables
            if isinstance(view, tff.learning.models.ModelWeights)
            else self.variables.trainable
        )

    def wrap(self, keras_model: tf.keras.Model) -> KerasModel:
        """Gives another Keras model, such as a narrower one, this one's loss and metrics."""
        parts = self.parts._replace(model=keras_model)
        objective = self.model.objective
        return KerasModel(parts, self.input_spec, objective.names, objective.class_weighting)


def checked_model(model_fn: ModelFn, seed: int, name: str = "model_fn") -> KerasModel:
    model = build_model(model_fn, seed, name)
    model_checks.require_plain_keras(model.parts.model)
    model_checks.require_fresh(model.parts.model, build_model(model_fn, seed).parts.model, name)
    model_checks.check_forward_pass(model)
    vouch_for(model_fn)
    return model


def require_checked(model_fn: ModelFn) -> None:
    if not _has_passed(model_fn):
        checked_model(model_fn, 0)


def vouch_for(model_fn: ModelFn) -> None:
    """Spares it the checks of a run, which cost two models and a trace. Builders always check."""
    with contextlib.suppress(TypeError):  # An object with slots has no weak references.
        _PASSED[id(model_fn)] = model_fn


def _has_passed(model_fn: ModelFn) -> bool:
    return id(model_fn) in _PASSED


def build_model(model_fn: ModelFn, seed: int, name: str = "model_fn") -> KerasModel:
    """Calls `model_fn` with initial weights that depend on `seed` alone."""
    fix = (
        "Pass a function that builds a new Keras model and returns "
        "tff.learning.models.from_keras_model(model, loss=..., input_spec=...)."
    )
    if keras_3.is_model(model_fn) or not callable(model_fn):
        raise TypeError(f"{name} is a {type(model_fn).__name__}, not a function. {fix}")
    with (
        keras_state.initializers_seeded(seed),
        keras_state.shapes_without_cudnn(),
        raw_draws.following(lambda: seeds.stream(seed, _AT_START), spares_seeded=True),
        private_api.fresh_layer_names(),
        keras_3.mix_ups_explained(),
        warnings.catch_warnings(),
    ):
        # TFF warns that BatchNorm's statistics are never updated; here they are.
        warnings.filterwarnings("ignore", "Batch Normalization contains non-trainable")
        model = model_fn()
    if isinstance(model, KerasModel):
        return model
    parts = private_api.keras_parts(model)
    if parts is None:
        kind = "bare Keras model" if keras_3.is_model(model) else type(model).__name__
        raise TypeError(f"{name} returned a {kind}. {fix}")
    if not parts.model.built:
        raise ValueError(
            f"{name} returned a model that has no weights yet. Start it with "
            "tf.keras.Input(shape), or call model.build(shape)."
        )
    return KerasModel(parts, model.input_spec)


def keras_model_with(model_fn: ModelFn, weights: ModelWeights) -> tf.keras.Model:
    """A new Keras model that holds these weights."""
    model = build_model(model_fn, 0)
    weights.assign_weights_to(model)
    return model.parts.model


def _joined(view: ModelWeights | Delta | Weights) -> list[Any]:
    is_pair = isinstance(view, tff.learning.models.ModelWeights | Delta)
    return [value for part in view for value in part] if is_pair else list(view)


def statistic_positions(model: tf.keras.Model) -> list[int]:
    """Which non-trainable weights a forward pass may change: the real-valued, unless frozen."""
    frozen = frozen_ids(model)
    return [
        position
        for position, variable in enumerate(model.non_trainable_variables)
        if variable.dtype.is_floating and id(variable) not in frozen
    ]
