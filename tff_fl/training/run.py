"""`run`: checks and describes a run, opens its folder, and loops over the rounds."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tff_fl import runtime
from tff_fl._internal import durable
from tff_fl.client.spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.data import Devices
from tff_fl.data.schemas import schema
from tff_fl.rounds.info import Process, ProcessInfo
from tff_fl.samplers.base import Sampler
from tff_fl.stores.disk import DiskStore
from tff_fl.stores.store import Store
from tff_fl.training import checks, from_tff, privacy
from tff_fl.training.callbacks import AfterRound, Callback, Callbacks, ExtraMetrics
from tff_fl.training.cohorts import cohorts_for
from tff_fl.training.columns import RoundColumns
from tff_fl.training.evaluator import Evaluator, free_large_models
from tff_fl.training.health import Health
from tff_fl.training.loop import Loop, Schedule
from tff_fl.training.output import folder, saved_model
from tff_fl.training.output.checkpoints import Checkpoints
from tff_fl.training.output.results import Output, Result
from tff_fl.training.participants import Participants
from tff_fl.training.record import compare, lineage, values
from tff_fl.training.record.describe import describe_run
from tff_fl.training.record.upgrade import Upgrade


@runtime.local_by_default()
def run(
    process: Process,
    data: from_tff.RunData,
    *,
    output_dir: str | os.PathLike[str],
    total_rounds: int,
    clients_per_round: int | None = None,
    clients_per_tier: Sequence[int] | None = None,
    sampler: Sampler | None = None,
    client_batch_size: int = 20,
    client_epochs_per_round: int | None = None,
    client_steps_per_round: int | None = None,
    max_client_epochs: int | None = None,
    rounds_per_eval: int = 10,
    rounds_per_checkpoint: int = 10,
    count_operations: bool = False,
    devices: Devices | None = None,
    deadline: float | None = None,
    clients_invited: int | None = None,
    seed: int | None = None,
    secret_cohorts: bool = False,
    figures_without_noise: bool = False,
    model_fn: ModelFn | None = None,
    initial_weights: ModelWeights | list[np.ndarray] | None = None,
    continues: str | os.PathLike[str] | None = None,
    test_is_unseen: bool = False,
    weights_are_public: bool = False,
    settings: Mapping[str, object] | None = None,
    callbacks: Sequence[Callback | AfterRound] = (),
    extra_metrics: ExtraMetrics | None = None,
    extra_files: Mapping[str, str] | None = None,
    provenance: Mapping[str, str] | None = None,
    start_afresh: bool = False,
    progress: bool = True,
) -> Result:
    """Trains, evaluates and saves. The same call again resumes.

        result = tff_fl.training.run(process, data, output_dir="runs/a", total_rounds=100)

    It computes on the runtime whose block it is in, and else on `runtime.local()`.
    For a finished run it returns the recorded result, and writes only what the folder has lost.
    SIGINT and SIGTERM save a checkpoint, and then raise KeyboardInterrupt and SystemExit.

    Args:
      process: From one of the builders, or any object with the methods of `rounds.Process`. One of
        TFF's own learning processes serves too, with its `model_fn`.
      data: From `tff_fl.data`; or a `ClientData`, or a pair of one and its test data, which
        `tff_fl.data.open_client_data` then opens.
      output_dir: New, empty, or that of the same run.
      total_rounds: A larger one extends a finished run.
      clients_per_round: By default the number that the process needs, or else up to 10.
      clients_per_tier: How many of them to draw from each of the process's tiers.
      sampler: Chooses each round's clients. By default they are drawn uniformly.
      client_batch_size: The last batch of an epoch may be smaller.
      client_epochs_per_round: By default 1.
      client_steps_per_round: A fixed number of batches, in place of epochs.
      max_client_epochs: Gives each client its own number of epochs, the same in every round. The
        seed draws it evenly from `client_epochs_per_round` up to this.
      rounds_per_eval: The last round is always evaluated.
      rounds_per_checkpoint: The last two checkpoints are kept, and the last healthy one.
      count_operations: Adds the columns `operations`, the clients' arithmetic in each round, and
        `client_memory`, the most that one of them needed.
      devices: Starts the simulated clock, which adds the column `simulated_seconds`. The next two
        arguments and an asynchronous process also start it, by default with the built-in fleet.
      deadline: The seconds after which a client is left out.
      clients_invited: Invites so many, and keeps the fastest `clients_per_round`.
      seed: Fixes the sampling and the shuffling. By default the builder's.
      secret_cohorts: Samples unpredictably instead, as a process with `privacy` always does.
      figures_without_noise: Has a private run show the figures that could tell who took part.
      model_fn: The model to evaluate and save. By default the builder's.
      initial_weights: To start from, in place of the seeded ones; `get_weights()` serves too.
      continues: The folder of the run that trained those weights, or those of `model_fn`. What it
        trained on is left out of the test, and the epsilon that it spent counts.
      test_is_unseen: Vouches that it trained on no test example, where its folder cannot show it.
      weights_are_public: Vouches that starting weights which come from no run have seen only
        public data. A private run needs that.
      settings: Anything else that affects the result. The run is resumed only with the same.
      callbacks: `Callback`s, or functions that take a `RoundEnd` and may return further columns.
      extra_metrics: From a row of `metrics.csv` to further columns for it.
      extra_files: {name: text} to write into `output_dir`, once it is known to be this run's.
      provenance: {name: text} for `run.json`, such as a commit. Resuming does not compare it.
      start_afresh: Removes the files of the run in `output_dir`, whatever its settings were.
      progress: Whether to show progress bars.
    """
    # Settle what the run is made of. All that can be refused is, before the folder is touched.
    checks.require_process(process, sets_weights=initial_weights is not None)
    path = Path(output_dir).expanduser()
    begun = None if start_afresh else folder.trained_record(path)
    resumed, upgrade = path if begun else None, Upgrade(path, begun)
    info = checks.info_for(process, model_fn)
    schedule = Schedule(total_rounds, rounds_per_eval, rounds_per_checkpoint)
    foreign = from_tff.DatasetProcess(process, info) if from_tff.takes_datasets(process) else None
    if foreign:
        process, info = foreign, foreign.info
    data = from_tff.data_for(data, client_batch_size)
    store = _store(process, info, path, schedule, len(data.train))
    process, info = upgrade.process(process, info, model_fn)
    earlier = lineage.earlier_run(continues)
    data = lineage.for_run(data, earlier, resumed, test_is_unseen)
    cohorts = cohorts_for(
        info,
        data.train,
        clients_per_round=clients_per_round,
        clients_per_tier=clients_per_tier,
        batch_size=client_batch_size,
        epochs=client_epochs_per_round,
        steps=client_steps_per_round,
        max_epochs=max_client_epochs,
        seed=seed,
        is_secret=secret_cohorts,
        sampler=sampler,
    )
    all_callbacks = Callbacks(callbacks, path, extra_metrics)
    all_callbacks.check(data)
    inheritance, ledger = privacy.Inheritance.of(resumed, earlier, data), None
    if info.privacy:
        ledger = privacy.Ledger(
            path,
            process,
            info,
            len(data.train),
            inheritance,
            shows_all=figures_without_noise,
            unnoised_options={"count_operations": count_operations, "devices": devices},
        )
        if not upgrade.is_earlier:
            privacy.require_accountable(info.privacy, data)
        if not begun:  # A run that has begun is checked only if it is to train on.
            ledger.require_private(0, schedule.total_rounds)
        if not (begun or weights_are_public):
            ledger.require_public_start(initial_weights is not None and earlier is None)
    spec = ModelSpec(info.model_fn, info.seed, recheck=False)
    saved_model.require_savable(spec.keras_model)
    if not begun:
        checks.require_suited(spec.keras_model, data, is_continued=earlier is not None)
    if foreign:
        foreign.require_model(spec)
    data = checks.with_batches_for(spec, info, data)
    if isinstance(initial_weights, list):
        initial_weights = spec.view(initial_weights)
    participants = Participants(
        process,
        info,
        data,
        cohorts,
        devices=devices,
        deadline=deadline,
        invited=clients_invited,
        counts_operations=count_operations,
        path=path,
        begun=begun,
    )
    process, info = participants.process, participants.info
    evaluator = Evaluator(participants, data, upgrade.is_earlier, progress)
    checkpoints = Checkpoints(path, store, all_callbacks.best_round)
    shows_clients = figures_without_noise or not info.privacy
    output = Output(
        path, data, participants, evaluator, checkpoints, schedule.total_rounds, shows_clients
    )
    columns = RoundColumns(info, spec, participants.columns, output.warn)

    # Describe it.
    options = participants.described() | {
        "weights": None if initial_weights is None else values.array_digest(initial_weights),
        "count_operations": bool(count_operations) or None,
    }
    record = describe_run(
        info,
        spec,
        data,
        begun,
        settings=settings or {},
        options=options,
        callbacks=all_callbacks.deciding,
        inherited=inheritance.described(),
        provenance=provenance or {},
    )
    all_callbacks.add(Health(spec, data, participants, output))
    free_large_models(spec.variables)
    state = process.initialize()
    if initial_weights is not None:
        state = process.set_model_weights(state, initial_weights)  # type: ignore[attr-defined]
    record |= participants.prepare(state, schedule.total_rounds)

    # Open the folder, which must hold this very run or none.
    with folder.claimed(path, record, start_afresh, store) as stored:
        compare.require_same(path, stored, record)
        output.restore(state)
        del state  # Or it would stay in memory for the whole run.
        for remark in upgrade.remarks(info, data, evaluator.trained_suffix(schedule.total_rounds)):
            output.warn(remark)
        for remark in foreign.remarks(spec) if foreign else ():
            output.warn(remark)
        upgrade.require_same_code(output.evaluate_again, data)
        snapshot, done = output.snapshot, len(output.snapshot.rows)
        all_callbacks.after_opening(output.recorded_rows() if output.is_finished else snapshot.rows)
        if output.is_finished:
            return output.recall(extra_files or {})

        # Loop.
        upgrade.require_trainable()
        if ledger:
            ledger.resume(done)
            ledger.require_private(done, schedule.total_rounds)
        snapshot.state = upgrade.state(info, snapshot.state, done, output.warn)

        def begin() -> None:
            if record.keys() - stored.keys():  # An earlier release's record lacks sections.
                folder.write_record(path, {**record, **stored})
            if not (done and (path / schema.FILE_NAME).exists()):
                data.schema.write(path / schema.FILE_NAME)
            lineage.write(path, data, earlier, is_private=bool(ledger), is_new=not done)
            for name, text in (extra_files or {}).items():
                durable.write_text(path / name, text)

        loop = Loop(schedule, participants, columns, ledger, all_callbacks, output, progress)
        return loop.run(begin)


def _store(
    process: Process, info: ProcessInfo, path: Path, schedule: Schedule, clients: int
) -> Store | None:
    """The store of the clients' states, which is in the output folder unless the user chose one."""
    if info.client_states is None:
        return getattr(process, "store", None)
    in_folder = DiskStore(
        path / folder.STORE,
        total_rounds=schedule.total_rounds,
        rounds_per_checkpoint=schedule.rounds_per_checkpoint,
        clients=clients,
    )
    info.client_states.default_to(in_folder)
    return info.client_states.store
