"""The bytes that each group sends, and the time that it holds a rank up. Our collectives report to a running meter."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed import ProcessGroup

_running: "Meter | None" = None


def metered(group: ProcessGroup, sent_bytes: float = 0) -> AbstractContextManager[None]:
    """Goes around the start of a collective, and around the wait for it."""
    return _running.span(group, sent_bytes) if _running else nullcontext()


class Meter:
    """On a GPU, time is taken with events on the compute stream, so measuring never waits for the device."""

    def __init__(self, kinds: Mapping[ProcessGroup, str | None], device: torch.device) -> None:
        """`kinds` names the groups. One that it names None is left out, and one that it lacks is `other`."""
        self.sent: dict[str, float] = defaultdict(float)
        self._kinds = kinds
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._spans: list[tuple[str, Any, Any]] = []
        self._inside = False

    @contextmanager
    def measuring(self) -> Iterator[None]:
        global _running
        _running = self
        try:
            yield
        finally:
            _running = None

    @contextmanager
    def span(self, group: ProcessGroup, sent_bytes: float) -> Iterator[None]:
        """Book the bytes, and the time until the block ends. A span inside another is a part of that one."""
        kind = self._kinds.get(group, "other")
        if kind is None or self._inside:
            yield
            return
        self.sent[kind] += sent_bytes
        # What waits on another stream does not hold the computing up.
        timed = self._stream is None or torch.cuda.current_stream() == self._stream
        start, self._inside = self._now(), True
        try:
            yield
        finally:
            self._inside = False
        if timed:
            self._spans.append((kind, start, self._now()))

    def waited(self) -> dict[str, float]:
        """Seconds for which each group kept the rank from computing. Call it after the step."""
        seconds: dict[str, float] = {}
        for kind, start, end in self._spans:
            if self._stream is not None:
                end.synchronize()
            took = end - start if self._stream is None else start.elapsed_time(end) / 1000
            seconds[kind] = seconds.get(kind, 0.0) + took
        return seconds

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))
