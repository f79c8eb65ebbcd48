"""From what a client receives to what it answers: train, apply the rules, check, count, send."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tff_fl._internal.tensors import bytes_of
from tff_fl.client.finite import all_finite, chosen, has_no_nan, norm_of, zeros_unless
from tff_fl.client.messages import (
    ClientOutput,
    ClientResult,
    PartialUpload,
    Report,
    RuleSums,
    Summand,
    UpdateSize,
    Upload,
    size_in_bytes,
)
from tff_fl.client.rule import Update
from tff_fl.client.rule_chain import SELECTION
from tff_fl.client.rule_states import WeightShaped
from tff_fl.client.setup import ClientSetup
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import Delta, Weights
from tff_fl.client.work import ClientWork, is_passed_on

_SYNCHRONOUS = "which assumes synchronous rounds. Leave out the rule or buffer_size."


def client_result(setup: ClientSetup, inputs: Any, total: Any = None) -> ClientResult | Summand:
    """One client's round, in plain TensorFlow. Call it in a trace.

    Args:
      setup: What all clients share.
      inputs: This client's, from `setup.inputs`.
      total: The sum of the cohort's `Summand`s, if a first call has given those.
    """
    slicer, client_id = setup.slicer, inputs["client"].id
    are_countable: list[bool] = []  # The bytes of each tier's upload.
    result = slicer.in_tier(
        client_id, lambda tier: _answer(ClientWork(setup, tier, inputs, total), are_countable)
    )
    if isinstance(result, Summand):
        return result
    output, sums = result.output, result.sums

    def shown(report: Report) -> Report:
        unknown = tf.constant(float("nan"), tf.float64)
        return report if all(are_countable) else report._replace(bytes_up=unknown)

    if slicer.listed_tiers:
        own = slicer.tier(client_id)
        reports = [shown(zeros_unless(tf.equal(own, t), output.report)) for t in slicer.tiers]
        output = output._replace(report=reports)
    else:
        output = output._replace(report=shown(output.report))
    tallies = {each.name: each.tallies for each in setup.rules.bound if each.tallies}
    tallies = tf.nest.map_structure(lambda tally: tf.where(sums.clients > 0, tally, 0), tallies)
    if slicer.by_holders and setup.rules.has("mean"):
        masks = held_in(slicer, output.update).trainable
        sums = sums._replace(holders=[tf.cast(mask, tf.float32) * sums.weight for mask in masks])
    return result._replace(output=output, sums=sums._replace(tallies=tallies))


def held_in(slicer: Slicer, upload: Upload | PartialUpload) -> Delta:
    """Masks of the server's entries of which the upload's client counts as a holder."""
    held = slicer.held(upload.indices)
    if not isinstance(upload, PartialUpload):
        return held
    return held._replace(trainable=list(map(tf.logical_and, held.trainable, upload.trained)))


def _answer(work: ClientWork, are_countable: list[bool]) -> ClientResult | Summand:
    setup, local = work.setup, work.rules.local
    work.call("begin")
    if work.awaits_sum:
        _require_fit(work)
        return _summand(work, work.has_data() & all_finite(work.to_sum))
    trained = (setup.train or ClientWork.train)(work)
    before, after = map(work.slicer.spec.changeable, (work.received, work.model.weights()))
    statistics = list(map(tf.subtract, after.statistics, before.statistics))
    change = local.zeroed_in(Delta(trained, statistics))

    given = _first_update(work, change)
    update = _within_bounds(work, work.call("update", given))
    work.report_to_selection(update)
    _require_fit(work)
    is_encoded = not is_passed_on(update.bytes, given.bytes)
    full_shapes = [spec.shape for spec in work.slicer.spec.delta_specs.trainable]
    is_undone = is_encoded and setup.terms.is_padded and [d.shape for d in trained] != full_shapes
    are_countable.append(setup.terms.sends_plain_values and not is_undone)

    states, metrics, norm = work.states(), work.model.metrics(), norm_of(update.delta)
    others = [change.statistics, metrics["loss"], work.messages, work.to_sum, update.weight]
    others += [] if update is given else change.trainable  # A rule could hide that they diverged.
    usable = (work.progress.examples > 0) & (update.weight > 0) & tf.math.is_finite(norm)
    usable &= all_finite(others + local.among(after)) & has_no_nan(states)
    if work.awaits_sum:
        return _summand(work, usable)
    if update is not given:
        _check_at_run_time(work, usable, given, update)
    sent = Delta(update.delta, change.statistics), update.weight, norm, metrics, work.messages
    delta, weight, norm, metrics, messages = zeros_unless(usable, sent)

    upload: Any = _upload(work, delta, weight)
    down, up, down_without_frozen = _traffic(work, upload, update)
    if setup.sends_masks:
        masks, full = _trained_masks(work, given, update)
        upload = PartialUpload(upload.delta, upload.weight, upload.indices, full)
        up += tf.add_n(list(map(_bytes_of_mask, masks)))
    setup.rule_bytes[work.tier] = _bytes_of_rules(work, states)
    dropped, size = tf.cast(~usable, tf.int64), UpdateSize(norm, work.id)
    at_most = _with_spare_keys(work, up, given, update)
    report = Report(metrics, down, up, dropped, size, down_without_frozen, at_most)
    loss = tf.truediv(*metrics["loss"])
    if work.rms_loss is not None:
        loss = tf.where(usable, tf.stack([tf.cast(loss, tf.float64), work.rms_loss]), float("nan"))
    outsider = tf.cast(work.rules.presence.is_outsider(work.id), tf.int64)
    return ClientResult(
        ClientOutput(upload, report, loss),
        RuleSums(_at_full_size(work, messages), {}, 1 - dropped, weight, outsider),
        _states_to_keep(work, states, usable),
    )


def _trained_masks(work: ClientWork, given: Update, update: Update) -> tuple[Weights, Weights]:
    """Where the client trained, at its own size and at the server's. Both may be scalars."""
    if work.is_trained and is_passed_on(update.trained, given.trained):
        flags = list(map(tf.convert_to_tensor, work.is_trained))
        return flags, flags
    masks = [tf.cast(m, d.dtype) for m, d in zip(update.trained, update.delta, strict=True)]
    return update.trained, [mask > 0 for mask in work.slicer.scatter(masks, work.indices)]


def _bytes_of_rules(work: ClientWork, states: list[Any]) -> int:
    """The size of what the rules hold while the client trains, besides the weights received."""
    own = states, work.carried, work.downloads, work.sum_received
    known = set(map(id, work.received.trainable))
    tensors = {id(each): each for each in tf.nest.flatten(own) if id(each) not in known}
    return bytes_of(tensors)


def _summand(work: ClientWork, usable: tf.Tensor) -> Summand:
    return Summand(_at_full_size(work, zeros_unless(usable, work.to_sum)))


def _first_update(work: ClientWork, change: Delta) -> Update:
    """What the first rule's `update` hook is given."""
    terms, local, weights = work.setup.terms, work.rules.local, work.received.trainable
    weight = tf.cast(work.progress.examples if terms.weighting == "examples" else 1, tf.float32)
    size = _bytes_of_trained(work, _upload(work, change, weight).delta)
    in_use = change._replace(trainable=work.slicer.in_use(work.tier, weights, work.indices))
    masks = local.zeroed_in(in_use).trainable
    if work.is_trained:
        masks = [mask & flag for mask, flag in zip(masks, work.is_trained, strict=True)]
    return Update(list(change.trainable), weight, size, masks, tf.zeros([], tf.int64), list(masks))


def _bytes_of_trained(work: ClientWork, delta: Delta) -> tf.Tensor:
    """The bytes of the shared weights that the client trains, less those that stand for nothing."""
    shared = work.rules.local.left_out_of(delta).trainable
    if work.setup.terms.is_padded:  # TFF's aggregator gets every entry.
        return size_in_bytes(shared)
    if not work.is_trained:
        return size_in_bytes(shared) - _spare_bytes(work)
    spare = work.slicer.spare_bytes(work.tier, work.received.trainable)
    sizes = (
        tf.cast(flag, tf.int64) * (size_in_bytes(weight) - unused)
        for flag, weight, unused in zip(work.is_trained, shared, spare, strict=True)
        if tf.is_tensor(weight)
    )
    return tf.add_n([tf.zeros([], tf.int64), *sizes])


def _within_bounds(work: ClientWork, update: Update) -> Update:
    """The rules' update, with zeros at local weights and at what the client did not train."""
    if work.rules.trains_part:
        pairs = zip(update.trained, update.delta, strict=True)
        update = update._replace(delta=[tf.where(mask, d, 0) for mask, d in pairs])
    if not work.rules.local:
        return update
    statistics = work.slicer.spec.changeable(work.received).statistics
    return update._replace(delta=work.rules.local.zeroed_in(Delta(update.delta, statistics))[0])


def _upload(work: ClientWork, delta: Delta, weight: tf.Tensor) -> Upload:
    if work.setup.terms.is_padded:
        return Upload(work.slicer.scatter(delta, work.indices), weight, work.indices)
    return work.slicer.packed(Upload(delta, weight, work.indices))


def fetched(work: ClientWork, upload: Any = ()) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """The bytes of a client's slice, of its request with any `upload`, and of its frozen weights.

    The last is None if the model has no frozen weights.
    """
    spec, local, received = work.slicer.spec, work.rules.local, work.slice
    shared = spec.with_changed(
        received.weights, local.left_out_of(spec.changeable(received.weights))
    )
    travelled = work.slicer.traffic(work.tier, received._replace(weights=shared), upload)
    got, sent = map(size_in_bytes, travelled)
    # A keyed table's rows differ from round to round, so a device cannot have them beforehand.
    untrained = enumerate(spec.without(work.received, work.slicer.fetched_by, None).non_trainable)
    frozen = [x for at, x in untrained if at not in spec.statistic_positions and x is not None]
    return got - _spare_bytes(work), sent, size_in_bytes(frozen) if frozen else None


def _traffic(work: ClientWork, upload: Upload, update: Update) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """The bytes down, the bytes up, and the former without frozen weights if there are any."""
    # `update.bytes` stands for the trainable weights.
    rest = upload._replace(delta=work.rules.local.left_out_of(upload.delta)._replace(trainable=[]))
    got, sent, frozen = fetched(work, rest)
    given, summed = (work.to_sum, work.sum_received) if work.counts_sum else ({}, {})
    spare = _spare_bytes(work)

    def extra(values: Any, saved: Callable[[Any], int]) -> tf.Tensor:
        lists = WeightShaped(values, work.received.trainable).count
        return size_in_bytes(values) - saved(values) - spare * lists

    def on_the_wire(by_rule: dict[str, Any]) -> dict[str, Any]:
        return {name: work.averaged.get(name, values) for name, values in by_rule.items()}

    down = got + extra((work.downloads, on_the_wire(summed)), work.savings.down)
    others = on_the_wire(work.messages), on_the_wire(given)
    up = sent + update.bytes + extra(others, work.savings.up)
    return down, up, () if frozen is None else down - frozen


def _with_spare_keys(work: ClientWork, up: tf.Tensor, given: Update, update: Update) -> Any:
    """The bytes up if spare keys sent rows too, which the rules compress like the others."""
    if work.setup.terms.is_padded or (spare := work.slicer.spare_keys(work.indices)) is None:
        return ()
    rows = _bytes_of_trained(work, work.slicer.spec.changeable(work.received)) - given.bytes
    return up + spare * tf.int32.size + rows * update.bytes // tf.maximum(given.bytes, 1)


def _spare_bytes(work: ClientWork) -> int:
    """The bytes of the client's shared weights that stand for nothing, as between its blocks."""
    weights = work.slicer.spec.changeable(work.received)
    spare = weights._replace(trainable=work.slicer.spare_bytes(work.tier, weights.trainable))
    return sum(tf.nest.flatten(work.rules.local.left_out_of(spare).trainable))


def _bytes_of_mask(mask: tf.Tensor) -> tf.Tensor:
    """A byte says "all", "none" or "some", and only for the last does a bit an entry follow."""
    is_mixed = tf.reduce_any(mask) & ~tf.reduce_all(mask)
    return 1 + tf.cast(is_mixed, tf.int64) * -(-mask.shape.num_elements() // 8)


def _require_fit(work: ClientWork) -> None:
    """Refuses what the rules turn out to exchange, if the round cannot honour it."""
    terms = work.setup.terms

    def refuse(names: Iterable[str], fault: str) -> None:
        for name in names:
            raise ValueError(f"The {'' if name == SELECTION else 'rule '}{name} {fault}")

    if terms.has_noise:
        for name in work.messages:
            refuse(
                [name],
                "sends a message, to which differential privacy adds no noise. Leave out "
                f"{'it' if name == SELECTION else 'the rule'} or the noise.",
            )
        refuse(
            work.rules.client_states,
            "keeps state on clients, which ties together rounds that the accountant takes for "
            "independent. Leave out the rule or the noise.",
        )
    if terms.is_asynchronous:
        refuse(work.messages, f"sends a message, {_SYNCHRONOUS}")
        refuse(work.downloads, f"reads the server's state, {_SYNCHRONOUS}")
        refuse(work.averaged, f"takes a mean over the cohort, {_SYNCHRONOUS}")
    if work.rules.local:
        exchanged = (*work.messages.items(), *work.downloads.items(), *work.averaged.items())
        refuse(
            (name for name, x in exchanged if WeightShaped(x, work.received.trainable).count),
            "exchanges a tensor for every weight with the server, so the local layers would not "
            "stay on the client. Leave out the one or the other.",
        )


def _check_at_run_time(work: ClientWork, usable: tf.Tensor, given: Update, update: Update) -> None:
    """Fails the round for what only the running hooks show."""
    if not work.setup.terms.takes_weights:
        message = (
            "A rule changed an update's weight, and the aggregator takes no weights. Use a "
            "weighted aggregator, or have the rule scale the update itself."
        )
        tf.Assert(~usable | tf.equal(given.weight, update.weight), [message])
    if not (work.rules.trains_part or is_passed_on(update.trained, given.trained)):
        are_same = map(tf.reduce_all, map(tf.equal, update.trained, given.trained))
        message = (
            "A rule changes update.trained, which the server must know beforehand. Give the rule's "
            "class `trains_part: ClassVar[bool] = True`."
        )
        tf.Assert(tf.reduce_all(list(are_same)), [message])
    if not is_passed_on(update.sent, given.sent):
        parts = zip(update.delta, given.sent, update.sent, strict=True)
        are_filled = [tf.reduce_any(tf.not_equal(d, 0) & own & ~sent) for d, own, sent in parts]
        message = (
            "A rule put values at entries that update.sent leaves out, so bytes_up would miss "
            "them. Put that rule before the one that chooses the entries."
        )
        tf.Assert(~usable | ~tf.reduce_any(are_filled), [message])


def _at_full_size(work: ClientWork, messages: dict[str, Any]) -> dict[str, Any]:
    shaped = WeightShaped(messages, work.received.trainable)
    return shaped.map(lambda narrow: work.slicer.scatter(narrow, work.indices), messages)


def _states_to_keep(work: ClientWork, states: list[Any], usable: tf.Tensor) -> list[tf.Tensor]:
    """A state stays at the server's size, so that an entry outlasts the rounds it is cut in."""
    slicer, indices, old = work.slicer, work.indices, work.own_states

    def merged(narrow: Weights, before: Weights) -> Weights:
        masks = slicer.held(indices).trainable
        return list(map(tf.where, masks, slicer.scatter(narrow, indices), before))

    if not old:
        return []
    new = {
        each.name: each.client_state.map(merged, state, old[each.name])
        for each, state in zip(work.rules.bound, states, strict=True)
        if each.name in old
    }
    for name, now in work.copies_now().items():
        new[name] = work.rules.copies[name].put_back(now, old[name], slicer, indices)
    pairs = zip(tf.nest.flatten(chosen(usable, new, old)), tf.nest.flatten(old), strict=True)
    return [tf.ensure_shape(state, before.shape) for state, before in pairs]
