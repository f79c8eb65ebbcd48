"""A client holds some rows of each large table, and of the rest what another slicer gives it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl._internal import keras_state
from tff_fl._internal.choices import keep_name
from tff_fl._internal.tensors import (
    along,
    eagerly,
    of_unknown_length,
    places_among,
    summed_at,
    with_shape,
)
from tff_fl.client.held_classes import HeldClasses
from tff_fl.client.keras_model import KerasModel
from tff_fl.client.messages import Slice, Upload
from tff_fl.client.model import ClientModel, fold
from tff_fl.client.objective import Batch
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import Delta, ModelFn, ModelWeights, View, Weights, build_model
from tff_fl.client.tiers import TierOf, Tiers
from tff_fl.selections.base import Selection
from tff_fl.slicing.inner import Inner
from tff_fl.slicing.keep import Keep
from tff_fl.slicing.plan import SubmodelPlan
from tff_fl.slicing.slicers import keyed_model
from tff_fl.slicing.slicers.keys import KeyedTable, Keys, listed_tiers
from tff_fl.slicing.tables import Tables


class KeyedIndices(NamedTuple):
    """A keyed slice's `indices`. Row i of a client's table is the server's row `keys[table][i]`."""

    units: Any  # The indices of the other slicer.
    keys: list[tf.Tensor]
    chances: list[tf.Tensor]  # They stay with the client.


class Rows(Slicer):
    """The slicer of keyed training. It cuts along the tables' rows, and `inner` across them.

    Attributes:
      tables: One for each of `keys`, by name.
    """

    selects_by_data = True
    tables: list[KeyedTable]

    def __init__(
        self,
        inner: Slicer,
        keys: Mapping[str, Keys],
        selection: Selection,
        tier_of: TierOf | None = None,
    ) -> None:
        """`tier_of` is for the case that only the keys have tiers."""
        super().__init__(inner.spec, inner.by_holders)
        self.inner, self.model_spec, self.by_tier = inner, inner.model_spec, inner.by_tier
        self.chooser, self.widths, self.rescale = inner.chooser, inner.widths, inner.rescale
        if len(lengths := listed_tiers(keys) | {inner.listed_tiers} - {0}) > 1:
            raise ValueError(
                f"keys and keep list {' and '.join(map(str, sorted(lengths)))} tiers. Give each "
                "layer one number, or one for each tier."
            )
        self.listed_tiers, self.dealing = max(lengths, default=0), inner.dealing
        if self.listed_tiers and not inner.listed_tiers:
            self.dealing = Tiers(self.listed_tiers, tier_of, self.spec.seed, "keys")
        elif tier_of is not None:
            raise ValueError("tier_of needs tiers. Give keys by tier, as in {'words': [100, 500]}.")

        graph = Tables(self.spec.keras_model)
        self.tables = [
            KeyedTable(self.model_spec, graph, name, keys[name], selection, self.by_holders)
            for name in sorted(keys, key=str)
        ]
        self._cuts: dict[int, list[tuple[int, int]]] = {}
        for number, keyed in enumerate(self.tables):
            for at, axis in keyed.table.axes.items():
                self._cuts.setdefault(at, []).append((number, axis))
        self.fetched_by = {at: cuts[0] for at, cuts in self._cuts.items()}
        self._trained = {at for at, x in enumerate(self.spec.flat(self.spec.delta_specs)) if x}
        self._require_sound()

    def _require_sound(self) -> None:
        for at, cuts in self._cuts.items():
            if len({axis for _, axis in cuts}) < len(cuts):
                names = " and ".join(repr(self.tables[number].table.name) for number, _ in cuts)
                raise ValueError(f"{names} are the same rows. Give them keys once.")
            if any(self.spec.order[at] is weight for weight in self.by_tier):
                raise ValueError("A layer cannot both have keys and be in tier_layers. Choose one.")
        x_spec = Batch.of(self.spec.input_spec).x
        for keyed in self.tables:
            tier, table = min(self.tiers, key=keyed.size), keyed.table
            if not keyed.is_whole(tier):
                keyed_model.require_separable(
                    self.spec.keras_model, table, keyed.size(tier), x_spec
                )
            if table.outputs:
                [short] = self.trained_models(tier)
                keyed_model.require_shorter_outputs(short, table, keyed.size(tier), x_spec)

    # What the parts are like.

    @property
    def without_keys(self) -> Slicer:
        return self.inner

    def recorded_plans(self) -> Sequence[SubmodelPlan]:
        return self.inner.recorded_plans()

    @property
    def cuts_classes(self) -> bool:
        return bool(self._cut_outputs)

    @property
    def _cut_outputs(self) -> set[int]:
        cut = (keyed for keyed in self.tables if not all(map(keyed.is_whole, self.tiers)))
        return {at for keyed in cut for at in keyed.table.outputs}

    @property
    def _trains_some_rows(self) -> bool:
        tables = (self.tables[n] for at in self._trained & {*self._cuts} for n, _ in self._cuts[at])
        return not all(keyed.is_whole(tier) for keyed in tables for tier in self.tiers)

    @property
    def slices_differ(self) -> bool:
        return self.inner.slices_differ or self._trains_some_rows

    @property
    def units_move(self) -> bool:
        return self.inner.units_move

    @property
    def mixes_statistics(self) -> bool:
        return self.inner.mixes_statistics

    def why_chances_are_unknown(self) -> str:
        if not self._trains_some_rows:
            return self.inner.why_chances_are_unknown()
        return (
            "the rows of a keyed client follow from its data. Train the whole table with "
            "build_fed_avg, or correct the drift with Proximal, FedNova, or FedDyn under "
            "average='cohort'."
        )

    def chances(self, tier: int) -> Sequence[Any]:
        return self.inner.chances(self.inner_tier(tier))

    # Tiers.

    def tier_names(self) -> Sequence[str]:
        """They have the counts of keys only if the units do not tell the tiers apart."""
        if len(set(of_units := self.inner.tier_names())) >= self.listed_tiers:
            return of_units
        counts = ({x.table.name: x.count(tier) for x in self.tables} for tier in self.tiers)
        if not self.inner.listed_tiers:
            return list(map(keep_name, counts))
        return [f"{name}_{keep_name(own)}" for name, own in zip(of_units, counts, strict=True)]

    def inner_tier(self, tier: int) -> int:
        return tier if self.inner.listed_tiers else 0

    def kept(self, tier: int) -> dict[str, int]:
        return self.inner.kept(self.inner_tier(tier))

    def inside(self, tier: int) -> list[int]:
        return self.inner.inside(self.inner_tier(tier))

    def narrower(self, tier: int) -> list[Keep]:
        return self.inner.narrower(self.inner_tier(tier))

    # A client's request, and the slice that it makes of the answer.

    def requester(self) -> Callable[[Any, tf.Tensor], tuple[Weights, Weights]]:
        """From a client and the round to its keys and chances, padded to the widest tier's."""
        counters = [keyed.counter() for keyed in self.tables]

        def request(client: Any, number: tf.Tensor) -> tuple[Weights, Weights]:
            def count(seen: Any, batch: Any) -> Any:
                return [add(own, Batch.of(batch)) for add, own in zip(counters, seen, strict=True)]

            none = tuple(of_unknown_length(tf.zeros([0], kind)) for kind in (tf.int32, tf.int64))
            counted = fold(client.data, count, [none] * len(counters))

            def of_tier(tier: int) -> tuple[Weights, Weights]:
                keys, chances = [], []
                for keyed, own in zip(self.tables, counted, strict=True):
                    chosen = keyed.choose(tier, own, number, client.id, self.spec.seed)
                    spare = [[0, max(map(keyed.size, self.tiers)) - keyed.size(tier)]]
                    keys.append(tf.pad(chosen[0], spare, constant_values=keyed.table.rows))
                    chances.append(tf.pad(chosen[1], spare))
                return keys, chances

            return self.in_tier(client.id, of_tier)

        return request

    def completed(
        self, rest: Slice, fetched: Mapping[int, tf.Tensor], request: Any, client_id: tf.Tensor
    ) -> Slice:
        """A client's slice, from that of `inner` and each keyed weight's rows, stacked as asked."""

        def of_tier(tier: int) -> tuple[Weights, Weights, Weights]:
            keys, chances = (
                [x[: keyed.size(tier)] for keyed, x in zip(self.tables, part, strict=True)]
                for part in request
            )
            indices, weights = KeyedIndices(rest.indices, keys, chances), []
            for at, (number, axis) in self.fetched_by.items():
                rows = fetched[at][: self.tables[number].size(tier)]
                rows = self._zero_if_spare(tf.transpose(rows) if axis else rows, number, axis, keys)
                weights.append(self._gather_across(at, rows, indices))
            return weights, keys, chances

        weights, keys, chances = self.in_tier(client_id, of_tier)
        own = dict(zip(self.fetched_by, weights, strict=True))
        whole = self._mapped(rest.weights, lambda at, _: own[at])
        return Slice(whole, KeyedIndices(rest.indices, keys, chances), rest.round)

    # Moving weights between the server's size and a client's.

    def _gather(self, flat: list[Any], indices: KeyedIndices) -> list[Any]:
        def own(at: int, weight: tf.Tensor) -> tf.Tensor:
            rows = self._take(weight, *self.fetched_by[at], indices.keys)
            return self._gather_across(at, rows, indices)

        return self._beside(self.inner._gather, own, flat, indices)

    def _scatter(self, flat: list[Any], indices: KeyedIndices) -> list[Any]:
        def full(at: int, weight: tf.Tensor) -> tf.Tensor:
            rows = self._scatter_across(at, weight, indices)
            return self._spread(rows, *self.fetched_by[at], indices.keys)

        return self._beside(self.inner._scatter, full, flat, indices)

    def _held(self, indices: KeyedIndices) -> list[Any]:
        return self._masks(indices, lambda _: ())

    def listed(self, delta: Delta, indices: KeyedIndices) -> Delta:
        """Like `scatter`, but a keyed weight keeps only the client's rows, along `fetched_by`."""
        across = functools.partial(self._scatter_across, indices=indices)

        def listed(flat: list[Any]) -> list[Any]:
            moved = self._beside(self.inner._scatter, across, flat, indices)
            for at, weight in enumerate(self.spec.order):
                _, axis = self.fetched_by.get(at, (0, None))
                shape = [None if n == axis else size for n, size in enumerate(weight.shape)]
                moved[at] = None if moved[at] is None else with_shape(moved[at], shape)
            return moved

        return self.spec.mapped(listed, delta)

    def listed_held(self, indices: KeyedIndices) -> Delta:
        """Like `held`, for what `listed` gives."""
        masks = self._masks(indices, lambda at: [self.fetched_by[at]])
        return self.spec.view(masks, self.spec.delta_specs)

    def _masks(self, indices: KeyedIndices, listed: Callable[[int], Any]) -> list[Any]:
        masks = self.inner._held(indices.units)
        for at in self._trained & {*self._cuts}:  # A frozen table's keys are not sent back.
            for number, axis in self._cuts[at]:
                keys, rows = indices.keys[number], self.tables[number].table.rows
                mask = keys < rows
                if (number, axis) not in listed(at):
                    mask = places_among(tf.concat([keys, [rows]], 0), tf.range(rows))[1]
                masks[at] &= along(mask, axis, self.spec.order[at].shape.rank)
        return masks

    def _beside(
        self,
        of_inner: Callable[[list[Any], Any], list[Any]],
        of_keyed: Callable[[int, tf.Tensor], tf.Tensor],
        flat: list[Any],
        indices: KeyedIndices,
    ) -> list[Any]:
        """Moves the keyed weights by one function, and all others by one of `inner`."""
        moved = of_inner(
            [None if at in self._cuts else x for at, x in enumerate(flat)], indices.units
        )
        return [
            of_keyed(at, x) if at in self._cuts and x is not None else other
            for at, (x, other) in enumerate(zip(flat, moved, strict=True))
        ]

    def _mapped(self, view: View, change: Callable[[int, Any], Any]) -> View:
        """Changes the keyed weights that a view has."""

        def changed(flat: list[Any]) -> list[Any]:
            return [
                change(at, x) if at in self._cuts and x is not None else x
                for at, x in enumerate(flat)
            ]

        return self.spec.mapped(changed, view)

    def _gather_across(self, at: int, rows: tf.Tensor, indices: KeyedIndices) -> tf.Tensor:
        for cut in self._cuts[at][1:]:
            rows = self._take(rows, *cut, indices.keys)
        return self.inner.gather_one(at, rows, indices.units)

    def _scatter_across(self, at: int, rows: tf.Tensor, indices: KeyedIndices) -> tf.Tensor:
        for cut in self._cuts[at][1:]:
            rows = self._spread(rows, *cut, indices.keys)
        return self.inner.scatter_one(at, rows, indices.units)

    def _take(self, weight: tf.Tensor, number: int, axis: int, keys: Weights) -> tf.Tensor:
        inside = tf.minimum(keys[number], self.tables[number].table.rows - 1)
        return self._zero_if_spare(tf.gather(weight, inside, axis=axis), number, axis, keys)

    def _spread(self, rows: tf.Tensor, number: int, axis: int, keys: Weights) -> tf.Tensor:
        size = self.tables[number].table.rows
        return summed_at(rows, tf.where(keys[number] < size, keys[number], -1), size, axis)

    def _zero_if_spare(self, rows: tf.Tensor, number: int, axis: int, keys: Weights) -> tf.Tensor:
        table = self.tables[number].table
        if table.outputs:  # Draws leave no key spare.
            return rows
        is_key = along(keys[number] < table.rows, axis, rows.shape.rank)
        return tf.where(is_key, rows, tf.zeros([], rows.dtype))

    def _with_all_rows(self, view: View, indices: KeyedIndices) -> View:
        """The client's weights as `inner` knows them, with zeros in the rows that it lacks."""

        def spread(at: int, rows: tf.Tensor) -> tf.Tensor:
            for cut in self._cuts[at]:
                rows = self._spread(rows, *cut, indices.keys)
            return rows

        return self._mapped(view, spread)

    def positions(self, tier: int, layer: str, indices: Any) -> tuple[tf.Tensor, int] | None:
        for keyed, keys in zip(self.tables, indices.keys, strict=True):
            if layer in keyed.table.output_layers:
                return with_shape(keys, [keyed.size(tier)]), keyed.table.rows
        return self.inner.positions(self.inner_tier(tier), layer, indices.units)

    def group_units(self, tier: int, indices: Any) -> dict[str, tf.Tensor]:
        return self.inner.group_units(self.inner_tier(tier), indices.units)

    def unit_norms(self, tier: int, weights: Weights, indices: Any) -> dict[str, tf.Tensor]:
        whole = self._with_all_rows(weights, indices)
        return self.inner.unit_norms(self.inner_tier(tier), whole, indices.units)

    def in_use(self, tier: int, weights: Weights, indices: Any) -> Weights:
        def of_keys(at: int, mask: tf.Tensor) -> tf.Tensor:
            used = mask
            for cut in self._cuts[at]:
                used = self._zero_if_spare(used, *cut, indices.keys)
            return with_shape(used, mask.shape)

        return self._mapped(super().in_use(tier, weights, indices), of_keys)

    def spare_keys(self, indices: Any) -> tf.Tensor | None:
        counts = [
            tf.math.count_nonzero(keys >= keyed.table.rows)
            for keyed, keys in zip(self.tables, indices.keys, strict=True)
            if not (keyed.table.outputs or self._trained.isdisjoint(keyed.table.axes))
        ]
        return tf.add_n(counts) if counts else None

    def packed(self, upload: Upload) -> Upload:
        """The upload without the spare keys and their rows, and without a frozen table's keys."""
        keys = list(upload.indices.keys)
        for number, keyed in enumerate(self.tables):
            if self._trained.isdisjoint(keyed.table.axes):
                keys[number] = keys[number][:0]
            elif not keyed.table.outputs:
                used = tf.math.count_nonzero(keys[number] < keyed.table.rows, dtype=tf.int32)
                keys[number] = keys[number][:used]

        def used_rows(at: int, rows: tf.Tensor) -> tf.Tensor:
            # Only a table that is read has spare keys, and its rows lie along the first axis.
            read = [number for number, _ in self._cuts[at] if not self.tables[number].table.outputs]
            return rows[: tf.size(keys[read[0]])] if read else rows

        indices = KeyedIndices(upload.indices.units, keys, [])
        return Upload(self._mapped(upload.delta, used_rows), upload.weight, indices)

    def traffic(self, tier: int, received: Slice, upload: Any) -> tuple[Any, Any]:
        sent = upload and upload._replace(indices=upload.indices._replace(chances=[]))
        return received._replace(indices=received.indices.units), (received.indices.keys, sent)

    # Models.

    def model(self, tier: int, indices: Any, model_fn: ModelFn | None = None) -> ClientModel:
        own = self.fitted(model_fn or self.model_fn(tier), tier, indices)
        return self.inner.model(self.inner_tier(tier), indices.units, own)

    def model_fn(self, tier: int) -> ModelFn:
        return self.inner.model_fn(self.inner_tier(tier))

    def fitted(self, model_fn: ModelFn, tier: int, indices: Any) -> ModelFn:
        """It takes the server's tokens and labels, so masks and rules see them unchanged."""
        keys, chances = (
            [with_shape(x, [keyed.size(tier)]) for keyed, x in zip(self.tables, part, strict=True)]
            for part in (indices.keys, indices.chances)
        )

        def keyed_model_fn() -> KerasModel:
            whole = build_model(model_fn, 0)
            keyed_model.shorten(whole.parts.model, self.tables, tier, keys)
            # Among a client's few classes, a metric such as the accuracy would flatter the model.
            model = whole.without_metrics_of(self._cut_outputs)
            for keyed, *own in zip(self.tables, keys, chances, strict=True):
                for at in keyed.table.outputs:
                    losses = model.objective.losses
                    losses[at] = HeldClasses(losses[at], keyed.table.rows, *own)
            return model

        return keyed_model_fn

    def trained_models(self, tier: int, narrower: int | None = None) -> list[tf.keras.Model]:
        with eagerly(), keras_state.initializers_seeded(0):
            [model] = self.inner.trained_models(self.inner_tier(tier), narrower)
            if model is self.spec.keras_model:
                model = build_model(self.spec.model_fn, 0).parts.model
            keyed_model.shorten(model, self.tables, tier, None)
            return [model]

    def _plan_for(self, keep: Keep) -> SubmodelPlan:
        return self.inner._plan_for(keep)

    def _cut_inside(
        self, tier: int, kept: dict[str, int], flat: list[Any], inner: Inner
    ) -> list[Any]:
        others = [None if at in self._cuts else x for at, x in enumerate(flat)]
        narrow = self.inner._cut_inside(self.inner_tier(tier), kept, others, inner)
        return [
            inner.gather_one(at, flat[at]) if at in self._cuts else x for at, x in enumerate(narrow)
        ]

    def as_keras(self, weights: ModelWeights, indices: Any, client_id: int) -> tf.keras.Model:
        """Its whole table has, for each token, the row that the client reads."""

        def as_read(at: int, rows: tf.Tensor) -> tf.Tensor:
            number, _ = self.fetched_by[at]
            keyed = self.tables[number]
            if keyed.oov_row is None:
                return rows
            keys = tf.convert_to_tensor(indices.keys[number])
            return tf.gather(rows, tf.gather(keys, keyed.places_of(keys, tf.range(len(rows)))[0]))

        whole = self._mapped(self._with_all_rows(weights, indices), as_read)
        return self.inner.as_keras(whole, indices.units, client_id)

    def as_model(self, stored: ModelWeights) -> ModelWeights:
        return self.inner.as_model(stored)

    def from_model(self, weights: ModelWeights) -> ModelWeights:
        return self.inner.from_model(weights)
