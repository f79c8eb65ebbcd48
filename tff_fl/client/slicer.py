"""Which part of the server's model a client holds. The base class gives it all of it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.tensors import with_shape
from tff_fl.client.messages import Slice
from tff_fl.client.model import ClientModel
from tff_fl.client.spec import (
    Delta,
    ModelFn,
    ModelSpec,
    ModelWeights,
    View,
    Weights,
    keras_model_with,
)
from tff_fl.client.tiers import Tiers
from tff_fl.slicing.inner import Inner
from tff_fl.slicing.keep import Keep
from tff_fl.slicing.plan import SubmodelPlan, layout_of, plan_submodel
from tff_fl.slicing.selection import Chooser

Result = TypeVar("Result")


class Slicer:
    """Cuts weights to a client's part and puts them back, in plain TensorFlow.

    The subclasses in `slicing/slicers` write `_gather`, `_scatter` and `_held` on the flat list of
    `ModelSpec.order`, in which a weight that does not matter is None. `indices` are a `Slice`'s.

    Attributes:
      spec: Describes the weights in the server's state.
      model_spec: Describes those of the server's Keras model, which lacks any copies by tier.
      by_holders: Whether an entry is averaged over its holders, or over the cohort.
      widths: The full size of each group of units that is cut.
      by_tier: The weights that exist once per tier.
      fetched_by: For each weight that goes by key, by its place in the flat list, the number of the
        table whose keys fetch it, and the axis along those.
    """

    listed_tiers = 0  # How many tiers get a report of their own.
    rescale = "none"
    chooser: Chooser | None = None  # It picks the units, if any are cut.
    dealing: Tiers | None = None
    selects_by_data = False  # Whether a client's part follows from its training examples.
    tables: Sequence[Any] = ()  # A `KeyedTable` for each layer that has keys.

    def __init__(self, spec: ModelSpec, by_holders: bool = False) -> None:
        self.spec = self.model_spec = spec
        self.by_holders = by_holders
        self.widths: dict[str, int] = {}
        self.by_tier: list[tf.Variable] = []
        self.fetched_by: dict[int, tuple[int, int]] = {}

    # What the parts are like.

    @property
    def without_keys(self) -> "Slicer":
        """The slicer that cuts all but the rows that go by key."""
        return self

    def recorded_plans(self) -> Sequence[SubmodelPlan]:
        """What `keep` came to, which a run must find again when it resumes."""
        return ()

    @property
    def slices_differ(self) -> bool:
        """Whether a round's clients may hold different parts."""
        return False

    @property
    def cuts_classes(self) -> bool:
        """Whether a client's model may lack some classes of an output."""
        return False

    @property
    def units_move(self) -> bool:
        """Whether a client may hold other units in each round."""
        return False

    @property
    def mixes_statistics(self) -> bool:
        """Whether BatchNorm's statistics are a mean over models that differ."""
        return False

    @property
    def depends_on_cohort(self) -> bool:
        """Whether a client's part depends on who else is in the round."""
        return bool(self.chooser and self.chooser.has("for_cohort"))

    def chances(self, tier: int) -> Sequence[Any]:
        """The tier's chance to hold each trainable entry, up to a factor that all tiers share."""
        return [1.0] * len(self.spec.variables.trainable)

    def why_chances_are_unknown(self) -> str:
        """The reason and the way out, or "" if they are known."""
        return ""

    # Tiers.

    @property
    def tiers(self) -> range:
        return range(max(self.listed_tiers, 1))

    def tier_names(self) -> Sequence[str]:
        """What columns and files call each tier."""
        return ()

    def inner_tier(self, tier: int) -> int:
        """The tier of `without_keys` that goes with this one."""
        return tier

    def tier(self, client_id: tf.Tensor) -> tf.Tensor:
        return self.dealing.of(client_id) if self.dealing else tf.constant(0)

    def tiers_of(self, ids: np.ndarray) -> np.ndarray:
        return self.dealing.of_all(ids) if self.dealing else np.zeros(len(ids), np.int32)

    def in_tier(self, client_id: tf.Tensor, work: Callable[[int], Result]) -> Result:
        """Runs `work` for the client's tier. Dimensions that differ by tier come out unknown."""
        if not self.listed_tiers:
            return work(0)
        return tf.switch_case(self.tier(client_id), [lambda t=t: work(t) for t in self.tiers])

    def kept(self, tier: int) -> dict[str, int]:
        """How many units the tier holds of each group in `widths`."""
        return {}

    def places(self, tier: int) -> Sequence[int]:
        """The place in `get_weights()` of each weight of the tier's `trained_models`."""
        return range(len(self.model_spec.order))

    def exits(self, tier: int) -> list[str]:
        """The names of the layers that give the tier's exits, if the model is cut by them."""
        return []

    def inside(self, tier: int) -> list[int]:
        """The narrower tiers that fit into this one, each size once."""
        return []

    def narrower(self, tier: int) -> list[Keep]:
        """The `keep` of each of those tiers."""
        return []

    # Moving weights between the server's size and a client's.

    def gather(self, values: View, indices: Any) -> View:
        """The client's part of `ModelWeights`, a `Delta` or a list of the trainable weights."""
        return self.spec.mapped(lambda flat: self._gather(flat, indices), values)

    def scatter(self, values: View, indices: Any) -> View:
        """Undoes `gather`, with zeros where the client holds nothing."""

        def at_full_size(flat: list[Any]) -> list[Any]:
            pairs = zip(self._scatter(flat, indices), self.spec.order, strict=True)
            return [None if x is None else with_shape(x, weight.shape) for x, weight in pairs]

        return self.spec.mapped(at_full_size, values)

    def held(self, indices: Any) -> Delta:
        """Masks that broadcast to each of the server's weights, true where the client holds it."""
        return self.spec.view(self._held(indices), self.spec.delta_specs)

    def _gather(self, flat: list[Any], indices: Any) -> list[Any]:
        return flat

    def _scatter(self, flat: list[Any], indices: Any) -> list[Any]:
        return flat

    def _held(self, indices: Any) -> list[Any]:
        return [tf.constant(True)] * len(self.spec.order)

    def gather_one(self, at: int, weight: tf.Tensor, indices: Any) -> tf.Tensor:
        """Cuts one weight of the flat list, whose axes that have no units may be of any length."""
        return weight

    def scatter_one(self, at: int, weight: tf.Tensor, indices: Any) -> tf.Tensor:
        """Undoes `gather_one`."""
        return weight

    def positions(self, tier: int, layer: str, indices: Any) -> tuple[tf.Tensor, int] | None:
        """Where the last axis of a layer's output lies in the full model's, and that one's length.

        None if it is not cut.
        """
        return None

    def group_units(self, tier: int, indices: Any) -> dict[str, tf.Tensor]:
        """The client's units in each group of `widths`."""
        return {}

    def unit_norms(self, tier: int, weights: Weights, indices: Any) -> dict[str, tf.Tensor]:
        """The float32 L2 norm of each of those units' entries in a list of the client's size."""
        return {}

    def in_use(self, tier: int, weights: Weights, indices: Any) -> Weights:
        """Masks of the client's size, true where its weights stand for some of the server's."""
        return [tf.ones(weight.shape, tf.bool) for weight in weights]

    def spare_bytes(self, tier: int, weights: Weights) -> list[int]:
        """For each trainable weight, the bytes that stand for nothing and never travel."""
        return [0] * len(weights)

    def spare_keys(self, indices: Any) -> tf.Tensor | None:
        """How many keys `packed` leaves out for lack of tokens. None if it never does."""
        return None

    def packed(self, upload: Any) -> Any:
        """An upload without what need not travel."""
        return upload

    def traffic(self, tier: int, received: Slice, upload: Any) -> tuple[Any, Any]:
        """The tensors that went down, and those that go up."""
        return received, upload

    # Models.

    def model(self, tier: int, indices: Any, model_fn: ModelFn | None = None) -> ClientModel:
        """The model that a client trains, by default that of `model_fn(tier)`, yet to be loaded."""
        own = self.fitted(model_fn or self.model_fn(tier), tier, indices)
        with private_api.outside_the_trace():
            return ClientModel(own)

    def fitted(self, model_fn: ModelFn, tier: int, indices: Any) -> ModelFn:
        """From a model with all rows and layers, the one that has only the client's."""
        return model_fn

    def model_fn(self, tier: int) -> ModelFn:
        """Builds a model of the tier's size, as its clients train it."""
        return self.spec.model_fn

    def trained_models(self, tier: int, narrower: int | None = None) -> list[tf.keras.Model]:
        """Models like those that a client steps for each batch, to count what they cost.

        With a `narrower` tier from `inside`, they have its units, and the client's layers and rows.
        """
        return [self.spec.keras_model]

    def narrower_model(
        self, tier: int, indices: Any, own: ClientModel, weights: Weights, keep: Keep
    ) -> tuple[ClientModel, Weights]:
        """The model of size `keep` that is made of the client's first units, and its weights."""
        spec, held = self.model_spec, self.kept(tier)
        with private_api.outside_the_trace():
            plan = self._plan_for(keep)
        model_fn = self.fitted(
            lambda: spec.wrap(plan.scale_inputs(plan.submodel(), self.rescale)), tier, indices
        )
        with private_api.outside_the_trace():
            model = ClientModel(model_fn, own.side_generator)
        wanted = self.widths | plan.kept
        if wider := [group for group, count in held.items() if wanted[group] > count]:
            raise ValueError(
                f"predict(keep={keep}) needs more units of {wider[0]!r} than the {held[wider[0]]} "
                "that the client holds. Take the sizes from client.narrower."
            )
        inner = Inner(layout_of(plan), held, {group: range(n) for group, n in plan.kept.items()})
        flat = self.spec.flat(ModelWeights(weights, own.weights().non_trainable))
        trainable, others = spec.view(self._cut_inside(tier, wanted, flat, inner))
        model.load_untrained(others)
        shapes = (variable.shape for variable in model.variables.trainable)
        return model, list(map(with_shape, trainable, shapes))

    def _plan_for(self, keep: Keep) -> SubmodelPlan:
        return plan_submodel(self.spec.keras_model, keep)

    def _cut_inside(
        self, tier: int, kept: dict[str, int], flat: list[Any], inner: Inner
    ) -> list[Any]:
        """From a client's weights, those of the narrower model with `kept` units."""
        return inner.gather(flat)

    def as_keras(self, weights: ModelWeights, indices: Any, client_id: int) -> tf.keras.Model:
        """A plain Keras model that computes what this client's does with these weights."""
        return keras_model_with(self.spec.model_fn, weights)

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        """The weights of the server's Keras model, from those in its state."""
        return stored

    def from_model(self, weights: ModelWeights) -> ModelWeights:
        """Undoes `as_model`."""
        return weights
