"""Notices a model that diverges, collapses or loses its clients, and keeps the last healthy one."""

import collections
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal.csv_files import Row
from tff_fl.aggregators.robust import RobustAggregator
from tff_fl.client.spec import ModelSpec
from tff_fl.data import FederatedData
from tff_fl.data.clients.population import spaced_examples
from tff_fl.evaluation.scorer import batch_size
from tff_fl.rounds.info import Variant
from tff_fl.training.callbacks import Callback
from tff_fl.training.output.results import LAST_HEALTHY, Output
from tff_fl.training.participants import Participants
from tff_fl.training.progress import say

_PROBE_CLIENTS, _PROBE_EXAMPLES = 16, 128
_IDLE_ROUNDS_TO_STOP = 5
# A loss this many times that of an untrained model has diverged. Regressions' vary far more.
_DIVERGED_CLASSIFIER, _DIVERGED_REGRESSION = 5, 100
_LOWER_THE_RATE = "Try a client or server learning rate ten times lower."
_NORM, _CLIENT = "largest_update_norm", "largest_update_client"
_HIGH_ROUNDS = 3
# An update is outsized at this many times the median of the last rounds' largest.
_OUTSIZED, _USUAL_ROUNDS = 10, 20
# After such an update or a divergence, a model is worse if its loss or its error rate has grown by
# this factor, and its accuracy, if it has one, has fallen by this much.
_WORSE_FACTOR, _WORSE_ACCURACY = 2, 0.05
# At any time, it is worse if it had a clear lead over guessing and keeps only this share of it.
_CLEAR_LEAD, _SHARE_LEFT = 0.3, 0.2
_CLIP = "bound the updates with --clip_norm (in Python, a clipping aggregator)"
_DEFEND = "set the aggregator for more attackers"


class Health(Callback):
    """The callback that every run has. It warns of damage, and writes `model_last_healthy.keras`.

    It takes over the weights of `spec`'s model.
    """

    def __init__(
        self, spec: ModelSpec, data: FederatedData, participants: Participants, output: Output
    ) -> None:
        self._spec, self._data, self._output = spec, data, output
        self._cohort_size, self._name_of = participants.cohort_size, participants.name_of
        self._is_robust = isinstance(participants.info.settings.get("aggregator"), RobustAggregator)
        count = min(_PROBE_EXAMPLES, batch_size(spec.keras_model, data.train.element_spec[0]))
        examples = spaced_examples(data.test, _PROBE_CLIENTS, count)
        self._x, self._y = examples[:2]
        if data.num_classes is None:
            untrained = spec.model.forward_pass(examples, training=False).loss
            highest_loss = _DIVERGED_REGRESSION * float(untrained)
        else:
            highest_loss = _DIVERGED_CLASSIFIER * math.log(max(data.num_classes, 2))
        weighting = spec.model.objective.class_weighting
        self._diagnosis = Diagnosis(
            highest_loss, data.num_classes, self._cohort_size, weighting.largest if weighting else 1
        )
        self._is_collapsed = False
        self._give_room(False)

    def _after_opening(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._diagnosis.see(row)
        self._output.kept_round = self._diagnosis.healthy_round
        is_lost = self._output.is_finished and not (self._output.path / LAST_HEALTHY).exists()
        if self._diagnosis.symptom and is_lost:
            self._write_last_healthy()

    def _after_measuring(self, row: Row, withheld: Row, state: Any) -> None:
        diagnosis, output, number = self._diagnosis, self._output, int(row["round"])
        if number > diagnosis.last_round:  # The last round comes again with its evaluation.
            if _all_dropped(withheld | row, self._cohort_size):
                # The summary keeps warnings, and must not show what the row withholds.
                (output.warn if "clients_dropped" in row else say)(
                    f"Round {number}: every client was dropped as empty or not finite, so none of "
                    "them changed the model."
                )
            self._diagnose(diagnosis.see_training, row)
            if diagnosis.outsized_round == number:
                output.save()  # It still holds the state before that update.
        if "test_loss" in row:
            self._diagnose(diagnosis.see_evaluation, row)
            if diagnosis.remark:
                output.warn(diagnosis.remark)
            self._check_collapse(number, output.evaluator.variants(state, number)[0])

    def _after_recording(self, rows: Sequence[Row]) -> None:
        stop_if_idle(rows, self._cohort_size)

    def _diagnose(self, see: Callable[[Row], None], row: Row) -> None:
        """Shows the row to the diagnosis, and reports any damage that is new."""
        known = self._diagnosis.symptom
        see(row)
        self._output.kept_round = self._diagnosis.healthy_round
        if self._diagnosis.symptom and not known:
            message = self._diagnosis.explanation(self._name_of, self._is_robust)
            if done := self._write_last_healthy():
                message += f" {LAST_HEALTHY} holds the model of round {done}."
            self._output.warn(message)

    def _write_last_healthy(self) -> int | None:
        """Returns the round of the model that it wrote, or None if no such checkpoint is left."""
        done = self._output.checkpoints.latest_up_to(self._diagnosis.healthy_round)
        return done if done and self._output.write_earlier_model(LAST_HEALTHY, done) else None

    def _check_collapse(self, number: int, variant: Variant) -> None:
        if self._data.num_classes is None or len(np.unique(self._y)) < 2:
            return
        is_collapsed = len(np.unique(self._predicted_classes(variant))) == 1
        if is_collapsed and not self._is_collapsed:
            self._output.warn(
                f"Round {number}: the model has collapsed to one class for all of "
                f"{len(self._y)} test examples. If that lasts, lower the learning rate."
            )
        self._is_collapsed = is_collapsed

    def _predicted_classes(self, variant: Variant) -> np.ndarray:
        shapes = [tuple(spec.shape) for spec in self._spec.weight_specs.trainable]
        if shapes != [tuple(weight.shape) for weight in variant.weights.trainable]:
            self._spec = ModelSpec(variant.model_fn, recheck=False)  # The headline is a tier's.
        self._give_room(True)
        self._spec.keras_model.set_weights(self._spec.flat(variant.weights))
        scores = np.asarray(tf.nest.flatten(self._spec.keras_model(self._x, training=False))[0])
        self._give_room(False)
        if scores.shape[-1] > 1:
            return scores.argmax(-1)
        from_logits = self._spec.parts.losses[0].get_config().get("from_logits")
        return scores > (0 if from_logits else 0.5)

    def _give_room(self, whole: bool) -> None:
        """Allocates or empties the model's weights, which would add to every round's peak."""
        for variable in self._spec.variables.trainable:
            zeros = tf.zeros(variable.shape if whole else [0], variable.dtype)
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=zeros)


class Diagnosis:
    """Tells from a run's rows whether its model is damaged, by whom, and when it was last healthy.

    It reads nothing but the rows, so a resumed run comes to the same verdicts. Only an evaluation
    vouches for a model, because damage may show many rounds late.

    Attributes:
      healthy_round: The round of the last good evaluation, or the one before an outsized update
        that followed it. 0 if there is neither.
      symptom: What shows that the model is damaged, until an evaluation is good again.
      remark: A warning of the first test loss that was very high although the model was accurate.
    """

    def __init__(
        self,
        highest_loss: float,
        classes: int | None,
        cohort_size: int | None,
        largest_class_weight: float = 1,
    ) -> None:
        self._highest_train_loss = highest_loss * max(1, largest_class_weight)
        self._highest_loss, self._classes, self._cohort_size = highest_loss, classes, cohort_size
        self._norms: collections.deque[float] = collections.deque(maxlen=_USUAL_ROUNDS)
        self._high_rounds = 0
        self._previous: Row = {}
        self.remark: str | None = None
        self._recover({"round": 0})

    @property
    def outsized_round(self) -> int | None:
        """The round of the first outsized update since the last good evaluation."""
        return self.healthy_round + 1 if self._usual_norm else None

    @property
    def last_round(self) -> int:
        """The last round whose training figures it has seen."""
        return int(self._previous.get("round", 0))

    def see(self, row: Row) -> None:
        self.see_training(row)
        if "test_loss" in row:
            self.see_evaluation(row)

    def see_training(self, row: Row) -> None:
        if _NORM in row and _CLIENT in row:
            self._see_update(row)
        loss = row.get("train_loss", 0)
        self._high_rounds = 0 if loss <= self._highest_train_loss else self._high_rounds + 1
        if self._high_rounds == _HIGH_ROUNDS:
            self._note(row, f"the training loss has diverged, to {loss:.3g}")
        elif self._usual_norm and _all_dropped(row, self._cohort_size):
            self._note(row, "no client can train the model any more")
        self._previous = row

    def see_evaluation(self, row: Row) -> None:
        loss, setback = row["test_loss"], self._setback(row)
        if not loss <= self._highest_loss:
            holds = math.isfinite(loss) and self._lead(row) > _CLEAR_LEAD
            if setback or not holds or self._loss_is_worse(row):
                setback = f"the test loss has diverged, to {loss:.3g}"
            elif not self.remark:
                self.remark = (
                    f"Round {row['round']}: the test loss has diverged, to {loss:.3g}, although "
                    "the accuracy holds. Look for test examples in other units, or lower the "
                    "learning rate."
                )
        if setback:
            self._note(row, setback)
        else:
            self._recover(row)

    def explanation(self, name_of: Callable[[int], str], is_robust: bool) -> str:
        """The symptom, its likely cause and a remedy. A robust aggregator takes no clipping."""
        if self._suspect is None:
            return f"{self.symptom}. {_LOWER_THE_RATE}"
        row, remedy = self._suspect, _DEFEND if is_robust else _CLIP
        update = f"client {name_of(int(row[_CLIENT]))!r} sent an update of norm {row[_NORM]:.3g}"
        if self._usual_norm:
            return (
                f"{self.symptom}. The damage began in round {row['round']}, when {update}, "
                f"against a usual {self._usual_norm:.3g}. Check that client's data, {remedy}, "
                "or lower the learning rate."
            )
        return (
            f"{self.symptom}. The largest update came in round {row['round']}, when {update}. "
            f"{_LOWER_THE_RATE} If that client's data is unusual, {remedy}."
        )

    def _recover(self, row: Row) -> None:
        self.healthy_round = int(row["round"])
        self.symptom: str | None = None
        self._good = row
        self._suspect: Row | None = None  # The first outsized update since, or else the largest.
        self._usual_norm = 0.0  # Set once an update is outsized.

    def _see_update(self, row: Row) -> None:
        usual = statistics.median(self._norms or [0])
        self._norms.append(row[_NORM])
        # Updates that follow the damage are its result, however large.
        if self.symptom or self._usual_norm or (self._high_rounds and self._suspect):
            return
        if row[_NORM] > _OUTSIZED * usual > 0:
            self._suspect, self._usual_norm = row, usual
            self.healthy_round = int(row["round"]) - 1
            if "test_loss" not in self._good:  # The training figures are all there is to go by.
                self._good = {n.replace("train_", "test_"): v for n, v in self._previous.items()}
        elif self._suspect is None or row[_NORM] > self._suspect[_NORM]:
            self._suspect = row

    def _setback(self, row: Row) -> str | None:
        if "test_loss" not in self._good:
            return None
        before, now = self._good["test_loss"], row["test_loss"]
        worse = self._loss_is_worse(row)
        if not (self._classes and "test_accuracy" in row and "test_accuracy" in self._good):
            return f"the test loss has risen from {before:.3g} to {now:.3g}" if worse else None
        before, now = self._good["test_accuracy"], row["test_accuracy"]
        worse |= self._is_suspected() and 1 - now > _WORSE_FACTOR * (1 - before)
        lead = self._lead(self._good)
        if (worse and now < before - _WORSE_ACCURACY) or (
            lead > _CLEAR_LEAD and self._lead(row) < _SHARE_LEFT * lead
        ):
            return f"the accuracy has fallen from {before:.1%} to {now:.1%}"
        return None

    def _is_suspected(self) -> bool:
        return bool(self.symptom or self._usual_norm)

    def _loss_is_worse(self, row: Row) -> bool:
        before = self._good.get("test_loss", math.inf)
        return self._is_suspected() and row["test_loss"] > _WORSE_FACTOR * abs(before)

    def _lead(self, row: Row) -> float:
        return row.get("test_accuracy", 0) - 1 / self._classes if self._classes else 0

    def _note(self, row: Row, symptom: str) -> None:
        self.symptom = self.symptom or f"Round {row['round']}: {symptom}"


def stop_if_idle(rows: Sequence[Row], cohort_size: int | None) -> None:
    """Raises if every client was dropped in each of the last few rounds."""
    idle = [_all_dropped(row, cohort_size) for row in rows[-_IDLE_ROUNDS_TO_STOP:]]
    if sum(idle) == _IDLE_ROUNDS_TO_STOP:
        raise FloatingPointError(
            f"Every client was dropped in {_IDLE_ROUNDS_TO_STOP} rounds in a row, up to round "
            f"{len(rows)}: training diverged, or the data is empty or not finite. {_LOWER_THE_RATE}"
        )


def _all_dropped(row: Row, cohort_size: int | None) -> bool:
    """Whether clients came and all were dropped. `cohort_size` is None if it varies."""
    if cohort_size is None:
        return bool(row.get("clients_dropped")) and row.get("train_examples") == 0
    return row.get("clients_dropped") == cohort_size
