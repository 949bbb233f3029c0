"""Several nodes that run the same command, with no scheduler.

The leader holds the store and the run folder's lock. It is the node at the rendezvous address, and if a run
with a range of nodes loses that one, whichever gets the lock next.
"""

from __future__ import annotations

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cluster.forkserver import warm_up
from launcher.cluster.launch import Launch, Learnt
from launcher.cluster.lifecycle import open_run, track_run
from launcher.cluster.network import (
    Address,
    StoreLost,
    address_towards,
    answers,
    reach,
    serve,
    serve_if_ours,
    store_errors,
)
from launcher.cluster.node import (
    await_published,
    disagreements,
    publishing_problems,
    quorum_of,
    run_agent,
    terms_of,
    unshared_folder,
)
from launcher.cluster.quiet import import_torch_quietly
from launcher.cluster.rendezvous import Rendezvous
from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.cluster.sites.base import Site
from launcher.cluster.slurm.allocation import Step, current_step
from launcher.config.changes import changed
from launcher.errors import Problem, RequestError, RunError, refuse
from launcher.run.folder import folder_of, hold, is_held, write_whole
from launcher.run.status import read_status

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_log = logging.getLogger(__name__)
_LEADER = ".leader"
_FOLLOWER_SECONDS = 5.0


class Peers(Site):
    """The nodes meet at `cluster.rendezvous`, or on the first node of an `srun` with one task a node."""

    is_one_of_many = True
    _store: TCPStore
    _leads = False
    _own_ip: str | None = None
    """Set if this node may take over the lead."""

    def applies(self) -> bool:
        step = current_step()
        return self.asked.cluster.rendezvous is not None or (step is not None and step.tasks > 1)

    @property
    def _step(self) -> Step | None:
        return current_step() if self.asked.cluster.rendezvous is None else None

    def is_first(self) -> bool:
        return self._step is None or self._step.task == 0

    def learn(self) -> Learnt:
        return {"cluster.nodes": self._step.nodes} if self._step else {}

    def agree(self, check: Callable[[], Launch], problems: Sequence[Problem]) -> Launch:
        warm_up()
        import_torch_quietly()
        address = self._step.address() if self._step else _parse_address(self.asked.cluster.rendezvous or "")
        successor = _living_leader(folder_of(self.asked))
        if not successor and (store := serve_if_ours(address)):
            self._store, self._leads = store, True
            try:
                with publishing_problems(store, "terms"):
                    return check()
            except BaseException:
                _wait_for_followers(store)
                raise
        refuse(problems)
        if not self.asked.parallel.auto:  # Refuse a node that lacks the devices before it waits for the leader.
            self.ranks_per_node(changed(self.asked, self.learn()))
        with catch_stop_signals() as stop:
            return self._join(successor or address, stop)

    def run(self, launch: Launch) -> None:
        order = self._step.task if self._step else int(not self._leads)
        if self._leads:
            with ExitStack() as stack:
                stack.callback(_wait_for_followers, self._store)
                _lead(launch, self._store, stack.enter_context(open_run(launch)), order)
            return
        with catch_stop_signals() as stop:
            leader = None
            while True:
                try:
                    if leader:
                        launch = self._join(leader, stop)
                    with _following(self._store):
                        quorum = quorum_of(launch, launch.config.cluster.nodes)
                        run_agent(launch, Rendezvous(self._store, quorum, stop, order))
                    return
                except StoreLost as error:
                    if self._own_ip is None:
                        raise
                    _log.info("%s", error)
                    leader = _lead_or_find_leader(launch, self._own_ip, stop)
                    if leader is None:
                        return

    def _join(self, address: Address, stop: StopRequest) -> Launch:
        """Connect to the leader, and take its terms."""
        cluster = self.asked.cluster
        _log.info("joining the node at %s:%d, which shows the progress", *address)
        self._store = reach(address, cluster.startup_timeout, cluster.node_timeout, stop)
        with _following(self._store):
            terms = await_published(self._store, "terms", stop)
            ranks = self.ranks_per_node(changed(self.asked, terms["learnt"]))
            launch = Launch(self.asked, terms["learnt"], ranks, model_plan=terms["model_plan"])
            problems = list(disagreements(launch, terms))
            if launch.config.checkpoint.enabled:
                problems += unshared_folder(Path(terms["token"]))
            refuse(problems)
        stop.raise_if_signalled()
        # Where this node cannot see the leader's lock, the lock could not keep two nodes from leading.
        if launch.is_elastic and launch.config.checkpoint.enabled and is_held(launch.folder):
            self._own_ip = address_towards([address[0]])
        return launch


def _parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+))(?::(\d+))?", text)
    if not match or not 0 < int(match[3] or 1) < 65536:
        cause = f"{text!r} is not an address"
        raise RequestError(Problem("cluster.rendezvous", cause, "write HOST:PORT, as in node1:29400"))
    return match[1] or match[2], int(match[3] or 29400)


def _lead(launch: Launch, store: TCPStore, stop: StopRequest, order: int) -> None:
    folder = launch.folder
    token = folder / f".shared-{uuid.uuid4().hex}"
    token.touch()
    write_whole(folder / _LEADER, json.dumps([store.host, store.port]))
    try:
        store.set("terms", json.dumps(terms_of(launch) | {"token": str(token)}))
        _log.info("the other nodes can join at %s:%d", store.host, store.port)
        run_agent(launch, Rendezvous(store, quorum_of(launch, launch.config.cluster.nodes), stop, order, hosts=True))
    finally:
        for path in (folder / _LEADER, *folder.glob(".shared-*")):
            path.unlink(missing_ok=True)


def _wait_for_followers(store: TCPStore) -> None:
    """Keep the store up while they read how the run ended."""
    give_up = time.monotonic() + _FOLLOWER_SECONDS
    while store.add("followers", 0) and time.monotonic() < give_up:
        time.sleep(0.1)


@contextmanager
def _following(store: TCPStore) -> Iterator[None]:
    """Count this node among those for which the leader keeps its store up."""
    lost = False
    try:
        with store_errors(store):
            store.add("followers", 1)
            yield
    except StoreLost:
        lost = True  # Another call would only wait for its timeout too.
        raise
    finally:
        if not lost:
            with suppress(StoreLost), store_errors(store):
                store.add("followers", -1)


def _lead_or_find_leader(launch: Launch, own_ip: str, stop: StopRequest) -> Address | None:
    """None once the run is over. While the lock is held and nobody answers, it is this node that is cut off."""
    give_up = time.monotonic() + launch.config.cluster.startup_timeout
    while time.monotonic() < give_up:
        stop.raise_if_signalled()
        if leader := _living_leader(launch.folder):
            return leader
        with ExitStack() as stack:
            try:
                stack.enter_context(hold(launch.folder))
            except RequestError:
                time.sleep(1)
                continue
            state = read_status(launch.folder).state
            if state == "running":
                store = serve(own_ip)
                stack.callback(_wait_for_followers, store)
                with track_run(launch):
                    _lead(launch, store, stop, 0)
            elif state != "done":
                raise RunError(f"the run has {state} while this node was cut off")
            return None
    raise RunError("this node has been cut off from the others for cluster.startup_timeout")


def _living_leader(folder: Path) -> Address | None:
    try:
        host, port = json.loads((folder / _LEADER).read_text())
    except (OSError, ValueError):
        return None
    return (host, port) if answers((host, port)) and is_held(folder) else None
