"""The bytes that each group sends and the time that it holds a rank up, whoever calls the collective.

Every collective of torch.distributed, FSDP, the pipeline schedules and DeepSpeed ends in a method of `ProcessGroup`.
Those are replaced only while a step is measured, so all other steps pay nothing.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from launcher.comm.shared_memory import SharedMemory

# Each method's operation, and the argument that holds the whole message.
_METHODS = {
    "allreduce": ("all_reduce", 0),
    "allreduce_coalesced": ("all_reduce", 0),
    "allgather": ("all_gather", 0),
    "all_gather_single": ("all_gather", 0),
    "all_gather_single_coalesced": ("all_gather", 0),
    "reduce_scatter": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1),
    "reduce_scatter_single_coalesced": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
    "broadcast": ("broadcast", 0),
    "reduce": ("broadcast", 0),
    "send": ("send", 0),
    "recv": ("wait", None),
    "barrier": ("wait", None),
    "_end_coalescing": ("wait", None),
    # Their names before torch 2.13.
    "_allgather_base": ("all_gather", 0),
    "allgather_into_tensor_coalesced": ("all_gather", 0),
    "_reduce_scatter_base": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter", 1),
    "alltoall_base": ("all_to_all", 1),
}
METHODS = {method: use for method, use in _METHODS.items() if hasattr(ProcessGroup, method)}


def bus_factor(operation: str, ranks: int) -> float:
    """The share of a message that each rank sends. It turns size over time into nccl-tests' bus bandwidth."""
    others = (ranks - 1) / ranks
    return {"all_reduce": 2 * others, "broadcast": min(1, ranks - 1), "send": 1}.get(operation, others)


def sent_bytes(method: str, group: ProcessGroup, args: tuple[Any, ...]) -> float:
    """What this rank sends in one call of a group's method."""
    operation, position = METHODS[method]
    if position is None:
        return 0
    size = _bytes(args[position])
    if method in ("all_to_all_single", "alltoall_base") and (splits := args[3]):
        return size * (1 - splits[group.rank()] / max(1, sum(splits)))
    return size * bus_factor(operation, group.size())


def _bytes(tensors: Any) -> int:
    return tensors.numel() * tensors.element_size() if isinstance(tensors, Tensor) else sum(map(_bytes, tensors))


class Meter:
    """On a GPU, time is taken with events on the compute stream, so measuring never waits for the device."""

    def __init__(self, kinds: Mapping[ProcessGroup, str | None], device: torch.device) -> None:
        """`kinds` names the groups. One that it names None is left out, and one that it lacks is `other`."""
        self.sent: dict[str, float] = Counter()  # type: ignore[assignment]
        self._kinds = kinds
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._spans: list[tuple[str, Any, Any]] = []
        # By id, since holding a finished work would keep its tensors alive.
        self._kind_of_work: dict[int, str] = {}

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with ExitStack() as stack:
            for method in METHODS:
                stack.enter_context(mock.patch.object(ProcessGroup, method, self._counted(method)))
            for operation in ("all_reduce", "all_gather", "reduce_scatter"):
                stack.enter_context(mock.patch.object(SharedMemory, operation, self._counted_shared(operation)))
            stack.enter_context(mock.patch.object(Work, "wait", self._timed_wait(Work.wait)))
            if self._stream is not None:
                # FSDP talks on streams of its own, and the compute stream waits for their events.
                waiting = self._timed_event(torch.cuda.Stream.wait_event)
                stack.enter_context(mock.patch.object(torch.cuda.Stream, "wait_event", waiting))
            yield

    def waited(self) -> dict[str, float]:
        """Seconds for which each group kept the rank from computing. Call it after the step."""
        seconds: dict[str, float] = {}
        for kind, start, end in self._spans:
            if self._stream is not None:
                end.synchronize()
            took = end - start if self._stream is None else start.elapsed_time(end) / 1000
            seconds[kind] = seconds.get(kind, 0.0) + took
        return seconds

    def _counted(self, method: str) -> Callable[..., Any]:
        original = getattr(ProcessGroup, method)

        def call(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if (kind := self._kinds.get(group, "other")) is None:
                return original(group, *args, **kwargs)
            self.sent[kind] += sent_bytes(method, group, args)
            with self._span(kind):
                work = original(group, *args, **kwargs)
            self._kind_of_work[id(work)] = kind
            return work

        return call

    def _counted_shared(self, operation: str) -> Callable[..., None]:
        original = getattr(SharedMemory, operation)

        def call(shared: SharedMemory, *tensors: Tensor) -> None:
            if (kind := self._kinds.get(shared.group, "other")) is not None:
                self.sent[kind] += max(map(_bytes, tensors)) * bus_factor(operation, shared.group.size())
            with self._span(kind):
                original(shared, *tensors)

        return call

    def _timed_wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: Work, *args: Any, **kwargs: Any) -> Any:
            with self._span(self._kind_of_work.pop(id(work), None)):
                return original(work, *args, **kwargs)

        return wait

    def _timed_event(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait_event(stream: Any, event: Any) -> Any:
            with self._span("sharding" if stream == self._stream else None):
                return original(stream, event)

        return wait_event

    @contextmanager
    def _span(self, kind: str | None) -> Iterator[None]:
        if kind is None or (self._stream is not None and torch.cuda.current_stream() != self._stream):
            yield
            return
        start = self._now()
        yield
        self._spans.append((kind, start, self._now()))

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))
