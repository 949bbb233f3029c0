"""metrics.jsonl across resumes."""

import io
import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.run import history
from launcher.run.folder import METRICS, read_metrics
from launcher.run.history import REPLACED, last_metrics, lines_backwards, set_aside_after
from launcher.run.progress import _Tail
from tests.shards.strategies import seeded


def lines(*steps, loss=1.0):
    return b"".join(json.dumps({"step": step, "loss": loss}).encode() + b"\n" for step in steps)


@seeded
@given(st.lists(st.sampled_from([b"\n", b"a", b"bcdefghij"])).map(b"".join), st.integers(1, 12))
def test_lines_come_backwards_with_their_places(content, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_BLOCK_BYTES", block)
        found = list(lines_backwards(io.BytesIO(content)))
    assert [line for _, line in found] == content.splitlines(keepends=True)[::-1]
    assert all(content.startswith(line, start) for start, line in found)


BAD = [b'{"step": 2, "lo\n', b"\0\0\xff\n", b"\n", b"[]\n", b'{"step": 1}\n', b'{"step": "x"}\n']


@pytest.mark.parametrize("bad", BAD)
def test_a_bad_line_costs_no_other(tmp_path, bad):
    kept, later = lines(1) + bad + lines(3, 4), lines(5) + bad + lines(6) + b'{"st'
    (tmp_path / METRICS).write_bytes(kept + later)
    assert last_metrics(tmp_path)["step"] == 6
    set_aside_after(tmp_path, 4)
    assert ((tmp_path / METRICS).read_bytes(), (tmp_path / REPLACED).read_bytes()) == (kept, later)
    assert [one["step"] for one in read_metrics(tmp_path)] == [1, 3, 4]
    set_aside_after(tmp_path, 0)
    assert ((tmp_path / METRICS).read_bytes(), (tmp_path / REPLACED).read_bytes()) == (b"", later + b"\n" + kept)


def test_a_last_line_without_its_end_is_kept_apart_from_the_next(tmp_path):
    (tmp_path / METRICS).write_bytes(lines(1, 2).rstrip())
    set_aside_after(tmp_path, 2)
    assert (tmp_path / METRICS).read_bytes() == lines(1, 2) and not (tmp_path / REPLACED).exists()


@pytest.mark.parametrize("lost", [3, 20_000])
def test_a_resume_after_a_million_steps_reads_only_the_end(tmp_path, lost):
    path, steps = tmp_path / METRICS, 10**6
    path.write_bytes(b"".join(b'{"step": %d, "loss": 1.0}\n' % step for step in range(1, steps + 1)))
    before, tail = psutil.Process().io_counters().read_chars, _Tail(path)
    assert last_metrics(tmp_path)["step"] == steps
    set_aside_after(tmp_path, steps - lost)
    assert [one["step"] for one in tail.read()] in ([], [steps - lost])
    with path.open("ab") as file:
        file.write(lines(steps - lost + 1, steps - lost + 2, loss=2.0))
    assert [one["step"] for one in tail.read()] == [steps - lost + 1, steps - lost + 2]
    assert psutil.Process().io_counters().read_chars - before < path.stat().st_size / 10
