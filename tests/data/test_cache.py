import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.config import freeze
from launcher.data import cache, open_dataset, progress, sources
from tests.data.chats import PLAIN, byte_tokenizer


def test_a_rank_opens_cached_data_without_the_heavy_libraries(work, small_tokenizer):
    config = work.config(work.write("d.txt", "the quick brown fox"), tokenizer=small_tokenizer)
    freeze(config, "config.yaml")
    fingerprint = open_dataset(config, 256).fingerprint
    rank = (
        "import sys; from launcher.config import thaw; from launcher.data import open_dataset;"
        "print(open_dataset(thaw('config.yaml'), 256).fingerprint,"
        "*{'datasets', 'transformers', 'tokenizers', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", rank], text=True, timeout=60).split() == [fingerprint]


def test_a_sweep_tokenises_once(work, monkeypatch):
    work.open(work.write("d.txt", "some words"))
    monkeypatch.delattr(sources, "write_corpus")
    assert work.texts("d.txt", seq_len=6, pack=True, seed=3) == ["some w", "ords\n"]


def test_an_edit_is_seen_even_with_the_same_size_and_time(work):
    for text in ("first\n", "other\n"):
        os.utime(work.write("d.txt", text), (1, 1))
        assert work.texts("d.txt") == [text]


def test_an_edit_of_a_large_file_is_seen(work, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_HASHED_BYTES", 0)
    for time, text in enumerate(("first\n", "other\n")):
        os.utime(work.write("d.txt", text), (time, time))
        assert work.texts("d.txt") == [text]


def test_an_edit_of_the_template_for_tools_is_seen(work):
    tokenizer = byte_tokenizer(["<turn>", "<stop>", "<done>", "<user>", "<bot>"])
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    path = work.write("c.jsonl", [{"messages": turns, "tools": [tool]}])
    for opening in ("first", "other"):
        tokenizer.chat_template = {"default": PLAIN, "tool_use": opening + "{{ tools | tojson }}" + PLAIN}
        tokenizer.save_pretrained("tokenizer")
        (row,) = work.rows(path, kind="chat", tokenizer="tokenizer", vocab_size=300, seq_len=256)
        assert tokenizer.decode(row).startswith(opening)


def test_of_many_at_once_one_builds_and_all_see_it_whole(tmp_path):
    together, builds = threading.Barrier(4), []

    def build(folder):
        builds.append(folder)
        threading.Event().wait(0.2)
        (folder / "tokens").write_text("whole")
        return {}

    def read(_):
        together.wait(30)
        return (cache.cached(tmp_path, "key", build)[0] / "tokens").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_an_interrupted_build_is_never_used(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached(tmp_path, "key", interrupted)
    assert not list(tmp_path.rglob("half"))

    name = cache.digest([cache._FORMAT, "key"])
    (tmp_path / f"{name}.partial").mkdir()
    (tmp_path / f"{name}.partial" / "left_by_a_kill").touch()
    folder, facts = cache.cached(tmp_path, "key", lambda _: {"rows": 1})
    assert facts == {"rows": 1}
    assert not (folder / "left_by_a_kill").exists()


def test_a_cache_that_cannot_be_made_names_its_key(work):
    assert work.refusal(cache_dir=work.write("a_file", "") + "/cache").startswith("data.cache_dir: cannot use")


def test_slow_tokenising_shows_its_progress_on_standard_error(work, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    work.open(work.write("d.txt", "x " * 2**16))
    assert capsys.readouterr() == ("", "Tokenising d.txt: 50%\n")
