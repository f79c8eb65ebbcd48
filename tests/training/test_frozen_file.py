"""Checkpoints of a state with a frozen kernel."""

import json

import numpy as np
import pytest

from tests.algorithms.problems import assert_identical
from tff_fl.training.output.checkpoints import Checkpoints, Snapshot


def state(done, base=0):
    kernel = np.random.default_rng(base).normal(size=(100, 100)).astype(np.float32)
    return {"trainable": [np.full(3, done)], "non_trainable": [kernel, np.full(300, done)]}


def save(path, done, base=0):
    rows = [{"round": number + 1} for number in range(done)]
    Checkpoints(path, None, lambda rows: None).save(Snapshot(state(done, base), rows), 0, None)


def restored(path, base=0):
    return Checkpoints(path, None, lambda rows: None).restore(state(0, base), print).state


def shared(path):
    return list(path.glob("checkpoints/frozen_*"))


def test_the_kernel_is_written_once_and_read_back_whatever_the_first_state_has(tmp_path):
    save(tmp_path, 1)
    (file,) = shared(tmp_path)
    written = file.stat().st_ino, file.stat().st_mtime_ns
    save(tmp_path, 2)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == written
    assert (tmp_path / "checkpoints/round_000002.npz").stat().st_size < 5000
    assert_identical(restored(tmp_path, base=7), state(2))


def test_a_damaged_file_is_mended_from_the_first_state_or_else_refused(tmp_path):
    save(tmp_path, 1)
    shared(tmp_path)[0].write_bytes(b"lost")
    with pytest.raises(ValueError, match="is damaged"):
        restored(tmp_path, base=7)
    assert_identical(restored(tmp_path), state(1))
    save(tmp_path, 2)
    assert_identical(restored(tmp_path, base=7), state(2))


def test_a_checkpoint_that_the_system_fails_to_open_is_not_taken_for_damaged(tmp_path):
    for done in 1, 2:
        save(tmp_path, done, base=done)
    latest = tmp_path / "checkpoints/round_000002.npz"
    whole = latest.rename(tmp_path / "aside")
    latest.symlink_to(latest)  # An error that is not of the file's bytes, as a network disk gives.
    with pytest.raises(OSError, match=latest.name):
        restored(tmp_path)
    with pytest.raises(OSError, match=latest.name):
        save(tmp_path, 3, base=3)
    whole.replace(latest)
    (tmp_path / "checkpoints/round_000003.npz").unlink()
    assert_identical(restored(tmp_path), state(2, base=2))


def test_a_kernel_that_changes_has_a_file_for_each_kept_checkpoint(tmp_path):
    for done in range(1, 5):
        save(tmp_path, done, base=done)
    assert len(shared(tmp_path)) == 2
    (tmp_path / "checkpoints/round_000004.npz").unlink()
    assert_identical(restored(tmp_path), state(3, base=3))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_format_holds_the_kernel_itself(tmp_path, version):
    history = json.dumps({"rows": [{"round": 1}], "warnings": []}).encode()
    old = state(1, base=5)
    arrays = {f"state/{name}/{at}": x for name in old for at, x in enumerate(old[name])}
    (tmp_path / "checkpoints").mkdir()
    path = tmp_path / "checkpoints/round_000001.npz"
    np.savez(path, format=version, history=np.frombuffer(history, np.uint8), **arrays)
    assert_identical(restored(tmp_path), old)
