"""Trains a process round by round, in a folder from which it can always be resumed."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tff_fl.csv_files import MetricsFile, Row, holds_rows, write_table
from tff_fl.data import FederatedData
from tff_fl.local.model_spec import ModelSpec
from tff_fl.rounds.info import ProcessInfo, Variant, whole_model
from tff_fl.training import columns, events, folder, results, saved_model, unprobed
from tff_fl.training.checkpoints import Checkpoints, Snapshot
from tff_fl.training.cohorts import Cohorts
from tff_fl.training.curves import draw_curves
from tff_fl.training.damage import Damage
from tff_fl.training.evaluator import Evaluator
from tff_fl.training.health import Health, stop_if_idle
from tff_fl.training.progress import Messages, ProgressBar, say
from tff_fl.training.results import Result
from tff_fl.training.signals import Interruptions
from tff_fl.training.write_failures import require_present

_LAST_HEALTHY = "model_last_healthy.keras"


@dataclasses.dataclass(frozen=True)
class Schedule:
    total_rounds: int
    rounds_per_eval: int
    rounds_per_checkpoint: int


class Loop:
    def __init__(
        self,
        process: Any,
        data: FederatedData,
        path: Path,
        spec: ModelSpec,
        info: ProcessInfo,
        cohorts: Cohorts,
        schedule: Schedule,
        extra_metrics: Callable[[Row], Mapping[str, float]] | None,
    ) -> None:
        self._process, self._data, self._path = process, data, path
        self._info, self._cohorts, self._schedule = info, cohorts, schedule
        self._extra_metrics = extra_metrics or (lambda row: {})
        self._messages = Messages()
        self._health = Health(spec, data, self._messages.warn)
        self._damage = Damage(
            self._health.highest_loss, data.num_classes, cohorts.clients_per_round
        )
        self._evaluator = Evaluator(data)
        self._checkpoints = Checkpoints(path, getattr(process, "store", None))
        self._summary: dict[str, Any] | None = None  # Of the finished run in the folder, if any.

    def resume(self, first_state: Any) -> Snapshot:
        self._summary = results.read_summary(self._path)
        self._require_no_more_than_total(self._finished_rounds())
        snapshot = self._checkpoints.restore(first_state, self._messages.warn)
        done, total = len(snapshot.rows), self._schedule.total_rounds
        self._require_no_more_than_total(done)
        if done and not self.is_finished(snapshot):
            say(f"Resuming {self._path} after round {done} of {total}.")
        for warning in snapshot.warnings:
            self._messages.warn(warning)
        for row in snapshot.rows:
            self._damage.see_training(row)
            if "test_loss" in row:
                self._damage.see_evaluation(row)
        self._save(snapshot)
        return snapshot

    def is_finished(self, snapshot: Snapshot) -> bool:
        return len(snapshot.rows) == self._finished_rounds() == self._schedule.total_rounds

    def require_same_figures(self, snapshot: Snapshot) -> None:
        """Evaluates a checkpoint again, for a folder that has no other record of its code."""
        rows = self._recorded_rows(snapshot)
        kept = (done for done in self._checkpoints.rounds() if 0 < done <= len(rows))
        done = max((done for done in kept if "test_loss" in rows[done - 1]), default=0)
        if done and (evaluated := self._checkpoints.read(done, snapshot.state)):
            variants = self._variants(evaluated.state, done)
            changes = unprobed.changed_figures(
                rows[done - 1], variants, self._evaluator, self._data
            )
            what = f"different code for its model, loss or metrics. With round {done}'s weights"
            folder.refuse(self._path, what, changes)
        else:
            say(f"No checkpoint in {self._path} was evaluated, so its code is compared by name.")

    def train(self, snapshot: Snapshot, progress: bool, begin: Callable[[], None]) -> Snapshot:
        """Calls `begin` before the first change to the run's files."""
        schedule, rows, cohort_size = self._schedule, snapshot.rows, self._cohorts.clients_per_round
        if progress and self._info.summary:
            say(self._info.summary)
        rounds = range(len(rows) + 1, schedule.total_rounds + 1)
        with (
            contextlib.closing(self._cohorts.in_turn(self._data.train, rounds)) as cohorts,
            Interruptions() as interruptions,
            contextlib.ExitStack() as files,
            ProgressBar(schedule.total_rounds, rows, progress) as bar,
        ):

            @functools.cache
            def logs() -> list[Callable[[Row], None]]:
                (self._path / results.SUMMARY).unlink(missing_ok=True)
                begin()
                write_event = files.enter_context(events.event_file(self._path, rows))
                return [self._metrics_file(rows).append, write_event]

            if not (self._summary and rounds):  # A finished run stands until a round is added.
                logs()
            try:
                for number in rounds:
                    state, row = self._round(snapshot, number, cohorts)
                    with interruptions.deferred():
                        require_present(self._path)
                        for log in logs():
                            log(row)
                        snapshot = Snapshot(state, (*snapshot.rows, row), self._messages.warnings)
                        if number % schedule.rounds_per_checkpoint == 0:
                            self._save(snapshot)
                    interruptions.check()
                    bar.show(row)
                    bar.update()
                    stop_if_idle(snapshot.rows, cohort_size)
                with interruptions.deferred():
                    self._save(snapshot)
                interruptions.check()
            except (KeyboardInterrupt, SystemExit):
                self._save(snapshot)
                say(f"Stopped and saved after round {len(snapshot.rows)}. Run again to resume.")
                raise
        return snapshot

    def finish(self, snapshot: Snapshot) -> Result:
        """Evaluates the last round outside the checkpoint, so that extending leaves no trace."""
        path, rows = self._path, list(snapshot.rows)
        variants = self._variants(snapshot.state, len(rows))
        self._write(self._model_files(variants))  # First, because evaluating can take long.
        if "test_loss" not in rows[-1]:
            rows[-1] = self._evaluated(rows[-1], snapshot.state, variants)
            self._metrics_file(rows)
            events.rewrite(path, rows)
        client_rows = self._evaluator.by_client(variants[0])
        write_table(path / "client_metrics.csv", client_rows)
        draw_curves(path / "curves.png", rows)
        summary = results.write_summary(path, rows, client_rows, self._messages.warnings)
        return Result(snapshot.state, self._as_saved(variants[0]), rows, summary)

    def recall(self, snapshot: Snapshot) -> Result:
        """The result of a finished run. Writes only what its folder has lost."""
        assert self._summary is not None
        path, rows = self._path, self._recorded_rows(snapshot)
        say(f"{path} has finished its {len(rows)} rounds, and is left as it is.")
        for warning in self._summary["warnings"]:
            self._messages.warn(warning)
        variants = self._variants(snapshot.state, len(rows))
        files = self._model_files(variants) | {
            "client_metrics.csv": lambda to: write_table(
                to, self._evaluator.by_client(variants[0])
            ),
            "curves.png": lambda to: draw_curves(to, rows),
        }
        self._write({name: write for name, write in files.items() if not (path / name).exists()})
        if "test_loss" not in snapshot.rows[-1]:
            self._damage.see_evaluation(rows[-1])
        if self._damage.symptom and not (path / _LAST_HEALTHY).exists():
            self._write_last_healthy(snapshot.state)
        if not holds_rows(path / "metrics.csv", len(rows)):
            self._metrics_file(rows)
        if not events.files_in(path):
            events.rewrite(path, rows)
        return Result(snapshot.state, self._as_saved(variants[0]), rows, self._summary)

    def _finished_rounds(self) -> int:
        return self._summary["last_round"]["round"] if self._summary else 0

    def _require_no_more_than_total(self, done: int) -> None:
        if done > (total := self._schedule.total_rounds):
            raise ValueError(
                f"{self._path} has trained for {done} rounds, and total_rounds is {total}. "
                f"Ask for at least {done}, or choose another output_dir."
            )

    def _recorded_rows(self, snapshot: Snapshot) -> list[Row]:
        """With the evaluation that a finished run ended on."""
        rows = list(snapshot.rows)
        if self._summary and len(rows) == self._finished_rounds() and "test_loss" not in rows[-1]:
            rows[-1] = self._summary["last_round"]
        return rows

    def _save(self, snapshot: Snapshot) -> None:
        self._checkpoints.save(snapshot, self._damage.healthy_round)

    def _round(self, before: Snapshot, number: int, cohorts: Iterator[Any]) -> tuple[Any, Row]:
        began = time.perf_counter()
        state, metrics = self._process.next(before.state, next(cohorts))
        row = {"round": number, "seconds": round(time.perf_counter() - began, 4)}
        row |= columns.round_columns(metrics, self._info.tier_names)
        self._health.check_round(row, self._cohorts.clients_per_round)
        with self._new_damage_reported(state):
            self._damage.see_training(row)
            if self._damage.outsized_round == number:
                self._save(before)
        if number % self._schedule.rounds_per_eval == 0:
            return state, self._evaluated(row, state, self._variants(state, number))
        return state, self._with_extras(row)

    def _variants(self, state: Any, done: int) -> list[Variant]:
        weights = self._process.get_model_weights(state)
        if self._info.variants is None:
            return [whole_model(self._info.model_fn, weights)]
        return list(self._info.variants(weights, done, self._data.train))

    def _evaluated(self, row: Row, state: Any, variants: list[Variant]) -> Row:
        row = row | self._evaluator.pooled(variants)
        with self._new_damage_reported(state):
            self._damage.see_evaluation(row)
        if self._damage.remark:
            self._messages.warn(self._damage.remark)
        self._health.check_evaluation(row, variants[0].weights)
        return self._with_extras(row)

    @contextlib.contextmanager
    def _new_damage_reported(self, state: Any) -> Iterator[None]:
        known = self._damage.symptom
        yield
        if self._damage.symptom and not known:
            message = self._damage.explanation(self._data.train.name)
            if done := self._write_last_healthy(state):
                message += f" {_LAST_HEALTHY} holds the model of round {done}."
            self._messages.warn(message)

    def _write_last_healthy(self, like: Any) -> int | None:
        """Gives its round, if a checkpoint of a trained and healthy model is left."""
        done = self._checkpoints.latest_up_to(self._damage.healthy_round)
        if not done or not (healthy := self._checkpoints.read(done, like)):
            return None
        self._save_model(self._variants(healthy.state, done)[0], self._path / _LAST_HEALTHY)
        return done

    def _with_extras(self, row: Row) -> Row:
        return row | {name: float(value) for name, value in self._extra_metrics(row).items()}

    def _as_saved(self, variant: Variant) -> Any:
        return saved_model.in_own_units(variant.as_keras(), self._data)

    def _save_model(self, variant: Variant, path: Path) -> None:
        saved_model.save_model(path, self._as_saved(variant))

    def _model_files(self, variants: Sequence[Variant]) -> dict[str, Callable[[Path], None]]:
        return {
            **{f"model{v.suffix}.keras": functools.partial(self._save_model, v) for v in variants},
            "model.json": lambda to: saved_model.save_meaning(to, self._data),
        }

    def _write(self, files: Mapping[str, Callable[[Path], None]]) -> None:
        for name, write in files.items():
            write(self._path / name)

    def _metrics_file(self, rows: Any) -> MetricsFile:
        first = columns.first_columns(has_accuracy=self._data.num_classes is not None)
        return MetricsFile(self._path / "metrics.csv", first, rows)
