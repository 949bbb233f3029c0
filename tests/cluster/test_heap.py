import os
from pathlib import Path

import pytest

from launcher.cluster import heap, run_ranks


@pytest.mark.skipif(not heap.heap_variables(), reason="this machine keeps its own heap settings")
def test_ranks_start_with_the_heap_settings_and_pass_none_on():
    def look(placement):
        return b"glibc.malloc.mmap_threshold" in Path("/proc/self/environ").read_bytes(), os.getenv("GLIBC_TUNABLES")

    assert run_ranks(look, ranks=1, timeout=100) == [(True, None)]


def test_a_gpu_or_a_setting_of_the_users_leaves_the_heap_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(heap, "_GPU_DRIVERS", [tmp_path / "driver"])
    assert f"glibc.malloc.mmap_threshold={heap.OWN_PAGES_BYTES}" in heap.heap_variables()["GLIBC_TUNABLES"]
    for name in ("GLIBC_TUNABLES", "MALLOC_ARENA_MAX"):
        monkeypatch.setattr(os, "environ", {name: "1"})
        assert heap.heap_variables() == {}
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / "driver").touch()
    assert heap.heap_variables() == {}
