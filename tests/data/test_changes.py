"""Data that changes while it is in use."""

import os

import numpy as np
import pytest

from launcher.cli.main import main
from launcher.data import sources
from launcher.errors import RequestError, RunError
from launcher.run.checked_data import check_unchanged, data_now, save_checked
from launcher.sweep import sweep
from tests.data.chats import PLAIN


def test_a_file_that_grows_while_it_is_tokenised_is_refused(work, monkeypatch):
    write = sources.write_corpus

    def write_and_grow(*args):
        facts = write(*args)
        work.write("d.txt", "first and more")
        return facts

    monkeypatch.setattr(sources, "write_corpus", write_and_grow)
    assert "d.txt changed while it was being read" in work.refusal(work.write("d.txt", "first"))


def test_tokens_that_are_read_in_place_must_stay_as_they_were(work):
    np.save("t.npy", np.arange(64))
    os.utime("t.npy", (1, 1))
    dataset = work.open("t.npy", kind="tokens")
    dataset.take(0, 1)
    np.save("t.npy", np.arange(64)[::-1])
    with pytest.raises(RunError, match=r"t\.npy was changed while it was in use"):
        dataset.take(0, 1)


@pytest.mark.parametrize("name", ["d.txt", "v.txt"])
def test_a_run_starts_only_on_the_tokens_that_were_checked(work, name):
    config = work.config(work.write("d.txt", "words"), validation_path=work.write("v.txt", "words"))
    save_checked(work.folder, data_now(config, 256))
    work.write(name, "words\r\n")
    check_unchanged(config, work.folder)
    work.write(name, "other words")
    with pytest.raises(RequestError, match=f"{name} gives other tokens than when this run was launched"):
        check_unchanged(config, work.folder)


@pytest.mark.slow
def test_a_sweep_never_mixes_points_that_saw_different_data(work, monkeypatch, capfd):
    run = sweep.Sweep._run

    def run_and_edit(self, point):
        run(self, point)
        work.write("d.txt", "other words")

    monkeypatch.setattr(sweep.Sweep, "_run", run_and_edit)
    argv = ["-m", f"data.path={work.write('d.txt', 'words')}", "train.steps=1", "optim.lr=0.1,0.2", "hydra.sweep.dir=s"]
    assert main(argv) == 1
    assert "d.txt gives other tokens than when this run was launched" in capfd.readouterr().err
    assert main(argv) == 2
    assert "d.txt gives other tokens than it gave the point in" in capfd.readouterr().err
    work.write("d.txt", "words")
    monkeypatch.setattr(sweep.Sweep, "_run", run)
    assert main(argv) == 0


def test_a_later_start_with_other_validation_data_says_so(work, caplog):
    config = work.config(work.write("d.txt", "words"), validation_path="v.txt")
    for text, warned in [("first", False), ("first", False), ("other", True)]:
        work.write("v.txt", text)
        save_checked(work.folder, data_now(config, 256))
        assert ("the validation data has changed" in caplog.text) == warned


@pytest.mark.slow
def test_a_resume_on_another_day_is_told_which_key_to_set(work, marked_tokenizer, capfd):
    work.write("c.jsonl", [{"prompt": "When?", "completion": "At nine."}])
    work.write("t.jinja", "{{ strftime_now('%F') }}" + PLAIN)
    argv = [f"model.tokenizer={marked_tokenizer[0]}", "model.config.vocab_size=300", "data=chat", "data.path=c.jsonl"]
    argv += ["data.chat_template=t.jinja", "run.dir=run"]
    assert main([*argv, "train.steps=1", "data.chat_date=2026-03-09"]) == 0
    assert main([*argv, "train.steps=2"]) == 2
    assert "data.chat_date: the chat template writes 2025-01-01 into the tokens" in capfd.readouterr().err
    assert main([*argv, "train.steps=2", "data.chat_date=2026-03-09"]) == 0
