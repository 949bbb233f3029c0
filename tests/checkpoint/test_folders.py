import errno
import os
import shutil
import time
from itertools import count

import pytest

from launcher.checkpoint import Metadata, blobs, folders, newest_checkpoint
from launcher.errors import RequestError
from tests.checkpoint.helpers import launch, sample_state, write_checkpoint


def save(folder, step, keep=None, damaged=None):
    unfinished = write_checkpoint(folder / f"{folders.UNFINISHED}x", sample_state(), Metadata(counters={"step": step}))
    folders.publish(unfinished, step, keep, damaged or set())


def names(folder):
    return sorted(path.name for path in folder.iterdir())


class Killed(BaseException):
    pass


def test_dying_before_any_call_of_a_publication_leaves_only_whole_checkpoints(tmp_path):
    folder, outcomes = tmp_path / "checkpoints", []
    for fatal in count():
        shutil.rmtree(folder, ignore_errors=True)
        save(folder, 1)
        calls = count()

        def mortal(real, fatal=fatal, calls=calls):
            def call(*args, **kwargs):
                if next(calls) >= fatal:
                    raise Killed
                return real(*args, **kwargs)

            return call

        unfinished = write_checkpoint(folder / f"{folders.UNFINISHED}x", sample_state(), Metadata(counters={"step": 2}))
        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "rename", "unlink", "rmdir"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                folders.publish(unfinished, 2, keep=1, damaged=set())
                break
            except Killed:
                pass
        assert all(launch("inspect", path) == 0 for path in folders.published(folder))
        outcomes.append(newest_checkpoint(tmp_path).step)
        folders.clear_unfinished(folder)
        assert set(names(folder)) <= {"step_1", "step_2"}
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}
    assert names(folder) == ["step_2"]


def test_pruning_keeps_the_newest_by_number_and_spares_what_is_damaged_or_foreign(tmp_path):
    for step in (8, 9, 10):
        save(tmp_path, step, keep=2)
    (tmp_path / "step_best").mkdir()
    assert names(tmp_path) == ["step_10", "step_9", "step_best"]
    save(tmp_path, 13)
    damaged = {tmp_path / "step_13"}
    save(tmp_path, 12, keep=1, damaged=damaged)
    assert names(tmp_path) == ["step_12", "step_13", "step_best"]
    save(tmp_path, 13, keep=1, damaged=damaged)
    assert names(tmp_path) == ["step_13", "step_13.damaged", "step_best"]
    save(tmp_path, 14, keep=1, damaged=damaged)
    assert names(tmp_path) == ["step_13.damaged", "step_14", "step_best"]


def test_a_checkpoint_that_cannot_be_pruned_does_not_fail_the_save(tmp_path, caplog):
    for step in (1, 2):
        save(tmp_path, step)
    (tmp_path / f"{folders.UNFINISHED}step_2" / "in_the_way").mkdir(parents=True)
    save(tmp_path, 3, keep=1)
    assert [path.name for path in folders.published(tmp_path)] == ["step_3", "step_2"]
    assert "step 3 is saved, but" in caplog.text


def test_a_folder_has_one_writer(tmp_path):
    held = folders.lock(tmp_path)
    with pytest.raises(RequestError, match="another run is writing"):
        folders.lock(tmp_path)
    held.close()
    folders.lock(tmp_path).close()


def test_one_who_waited_on_a_lock_file_that_was_removed_still_keeps_others_out(tmp_path, monkeypatch):
    held = folders.lock(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda _: ((tmp_path / folders.LOCK).unlink(), held.close()))
        waited = folders.lock(tmp_path, patience=10)
    with waited, pytest.raises(RequestError, match="another run is writing"):
        folders.lock(tmp_path)


@pytest.mark.parametrize(("code", "is_damage"), [(errno.ESTALE, False), (errno.EMFILE, False), (errno.EIO, True)])
def test_a_passing_read_error_is_not_damage(tmp_path, code, is_damage):
    with pytest.raises(RequestError) as error, blobs.reading(tmp_path):
        raise OSError(code, os.strerror(code))
    assert isinstance(error.value, blobs.DamageError) == is_damage
