"""How nodes agree on who takes part in a round, and on how it ended. A round is one start of all ranks.

torch's own dynamic rendezvous cannot leave nodes spare where the degrees do not fit them, orders nodes by host name,
and lets each count its restarts alone. Here every decision is a key that only its first writer can set.
"""

from __future__ import annotations

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from launcher.cluster.failures import Failure
from launcher.cluster.network import StoreLost, address_towards, host_name, store_errors
from launcher.cluster.signals import StopRequest
from launcher.errors import RunError, Stopped

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Quorum:
    """How many nodes a round takes, and how long to wait for them."""

    least: int = 1
    most: int = 1
    usable: Callable[[int], int] = lambda nodes: nodes
    """How many of so many nodes the degrees can use."""
    wait: float = 60.0
    silence: float = 60.0
    """Seconds without a heartbeat after which a node is lost."""


@dataclass
class History:
    """What a round hands to the next, so that nodes that join late know it too."""

    restarts: int = 0
    last_error: str | None = None
    expected: int | None = None


@dataclass
class RoundReport:
    """How a round ended on one node."""

    failures: list[Failure] = field(default_factory=list)
    stopped: bool = False
    """Its ranks agreed to stop before the last step."""
    leaving: int = 0
    """The signal that tells this node to go."""
    signalled: int = 0
    """The signal that made one of its ranks ask the others to stop."""
    growing: bool = False
    """It stopped its ranks to let more nodes in."""
    cut_short: bool = False
    """Its ranks had to be killed."""
    lost: bool = False

    @classmethod
    def from_json(cls, text: str | bytes) -> RoundReport:
        fields = json.loads(text)
        fields["failures"] = [Failure(**failure) for failure in fields["failures"]]
        return cls(**fields)


def stop_all(store: TCPStore, number: int) -> None:
    """Pass a stop signal on to every node."""
    store.set("stop", str(number))


class RoundOver(Exception):
    """The run ended while this node was spare."""


class Rendezvous:
    """One node's part in the rounds. Members are ranked by `order`, then by arrival.

    The node that `hosts` the store cannot leave alone, so a signal to it stops them all.
    """

    def __init__(self, store: TCPStore, quorum: Quorum, stop: StopRequest, order: int = 0, hosts: bool = False) -> None:
        self.store = store
        self.quorum = quorum
        self.round = 0
        self.history = History()
        self.members: list[dict[str, Any]] = []
        self.index = 0
        self._stop = stop
        self._hosts = hosts
        self._me = {"id": uuid.uuid4().hex, "order": order, "host": host_name()}
        self._me["ip"] = address_towards([store.host])
        self._beats: dict[str, tuple[int, float]] = {}
        self._gone = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def join_round(self) -> None:
        """Wait until this node is a member of a round."""
        while True:
            while self._has("next"):
                self.history = History(**self._get("next"))
                self.round += 1
            self.members = self._gather()
            if self._me in self.members:
                self.index = self.members.index(self._me)
                return
            _log.info("waiting as a spare node")
            while not self._has("next"):
                self._pause()

    def _gather(self) -> list[dict[str, Any]]:
        quorum = self.quorum
        self.store.append(self._key("nodes"), json.dumps(self._me) + "\n")  # type: ignore[attr-defined]
        self.store.add(self._key("joined"), 1)
        enough = min(quorum.most, self.history.expected or quorum.most)
        since, count = time.monotonic(), 0
        while not self._has("members"):
            joined = self._joined()
            if joined != count:
                since, count = time.monotonic(), joined
            waited = time.monotonic() - since
            if count >= quorum.least and (count >= enough or waited > quorum.silence):
                nodes = [json.loads(line) for line in self.store.get(self._key("nodes")).splitlines()]
                nodes.sort(key=lambda node: node["order"])
                self._decide("members", nodes[: quorum.usable(min(len(nodes), quorum.most))])
            elif waited > quorum.wait:
                raise RunError(f"only {count} of {quorum.least} nodes came within cluster.startup_timeout")
            else:
                self._pause()
        return list(self._get("members"))

    def _pause(self) -> None:
        if number := self.stop_signal():
            raise Stopped(number, saved=False)
        if self.store.check(["closed"]):
            raise RoundOver
        time.sleep(_POLL_SECONDS)

    def stop_signal(self) -> int:
        """The signal that this node got, or that the store's host passed on to all."""
        if self._stop.number and self._hosts:
            stop_all(self.store, self._stop.number)
        return self._stop.number or self.stopping_all()

    def stopping_all(self) -> int:
        return self.store.add("stop", 0)

    def spares(self) -> int:
        return self._joined() - len(self.members)

    def could_grow(self) -> bool:
        return self.quorum.usable(min(self._joined(), self.quorum.most)) > len(self.members)

    def raise_alarm(self, cause_known: bool) -> None:
        self.store.set(self._key("cause" if cause_known else "alarm"), "1")

    def alarm(self) -> tuple[bool, bool]:
        """Whether the round has failed on some node, and whether that node knows why."""
        cause_known = self._has("cause")
        return cause_known or self._has("alarm"), cause_known

    def watch_neighbour(self) -> None:
        self._watch((self.index + 1) % len(self.members))

    def exchange(self, report: RoundReport) -> list[RoundReport]:
        """Every member's report, the same on all of them."""
        self._decide(f"report/{self.index}", asdict(report))
        missing = list(range(len(self.members)))
        while missing := [index for index in missing if not self._has(f"report/{index}")]:
            for index in missing:
                self._watch(index)
            time.sleep(_POLL_SECONDS)
        found = self.store.multi_get([self._key(f"report/{index}") for index in range(len(self.members))])
        return [RoundReport.from_json(text) for text in found]

    def hand_over(self, history: History) -> None:
        self._decide("next", asdict(history))

    def _watch(self, index: int) -> None:
        node, now = self.members[index], time.monotonic()
        beats = self.store.add(f"beats/{node['id']}", 0)
        if self._beats.get(node["id"], (None,))[0] != beats:
            self._beats[node["id"]] = beats, now
        if index != self.index and now - self._beats[node["id"]][1] > self.quorum.silence:
            cause = Failure("lost", -1, f"node {index} ({node['host']}) was lost: silent for cluster.node_timeout")
            if self._decide(f"report/{index}", asdict(RoundReport([cause], lost=True)))["lost"]:
                self.raise_alarm(cause_known=True)

    def _beat(self) -> None:
        """The heartbeat has a thread of its own, since starting ranks waits for the forkserver's imports."""
        with suppress(StoreLost), store_errors(self.store):
            while not self._gone.wait(min(1.0, self.quorum.silence / 5)):
                self.store.add(f"beats/{self._me['id']}", 1)

    def _joined(self) -> int:
        return self.store.add(self._key("joined"), 0)

    def _key(self, name: str) -> str:
        return f"round/{self.round}/{name}"

    def _has(self, name: str) -> bool:
        return self.store.check([self._key(name)])

    def _get(self, name: str) -> Any:
        return json.loads(self.store.get(self._key(name)))

    def _decide(self, name: str, value: Any) -> Any:
        """Set the key unless another node has, and return the value that stands."""
        return json.loads(self.store.compare_set(self._key(name), "", json.dumps(value)))

    def end_run(self) -> None:
        """Tell the spare nodes that no round will follow."""
        self.store.set("closed", "1")

    def close(self) -> None:
        self._gone.set()
        # A beat to a silent host ends at the store's timeout. If Python were exiting by then, the process would abort.
        self._heart.join(self.quorum.silence + self.store.timeout.total_seconds())  # type: ignore[attr-defined]
