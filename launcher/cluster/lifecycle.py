"""What surrounds a run on every site: its folder, its status, its progress and its signals."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.cluster.launch import Launch
from launcher.cluster.mirroring import StopSignal, mirroring
from launcher.cluster.open_files import most_open_files
from launcher.cluster.signals import StopRequest, catch_stop_signals
from launcher.config import freeze
from launcher.config.changes import value_of
from launcher.config.length import LENGTH_KEYS, known_steps, uncounted_key
from launcher.errors import RequestError
from launcher.run.checked_data import save_checked
from launcher.run.folder import CONFIG, DATA, METRICS, MODEL_PLAN, STATUS, hold, write_json, writing
from launcher.run.progress import show_progress
from launcher.run.status import record_outcome, recording_failure, update_status
from launcher.topology import placement_warnings

_log = logging.getLogger(__name__)
_OTHER_FILES = 64


@contextmanager
def open_run(launch: Launch, stop_signal: StopSignal | None = None) -> Iterator[StopRequest]:
    """Lock and fill the run folder, and track the run inside the block."""
    with catch_stop_signals() as stop, hold(launch.folder), freeze_launch(launch), track_run(launch, stop_signal):
        yield stop


@contextmanager
def freeze_launch(launch: Launch) -> Iterator[None]:
    """Write the launch to its folder. If the block refuses it, an earlier run there gets its files back."""
    folder = launch.folder
    paths = [folder / name for name in (CONFIG, STATUS, DATA, MODEL_PLAN)]
    earlier = {path: path.read_bytes() for path in paths if path.is_file()}
    trained_at = _trained_at(folder)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    if launch.asked.checkpoint.rollback is not None and not launch.config.bench.enabled:
        from launcher.checkpoint.rollback import roll_back

        roll_back(launch.asked, folder, launch.config.checkpoint.mirror)
    update_status(folder, state="new", error=None, resume=launch.resume, site={})
    length = {key: value_of(launch.asked, key) for key in LENGTH_KEYS} if uncounted_key(launch.asked) else None
    update_status(folder, revision=launch.asked.model.revision, length=length, left_open=launch.left_open)
    with recording_failure(folder):
        with writing(folder / CONFIG):
            freeze(launch.config, folder / CONFIG)
        save_checked(folder, launch.data)
        write_json(folder / MODEL_PLAN, launch.model_plan)
    try:
        yield
    except RequestError as error:
        update_status(folder, state="failed", error=str(error))
        if trained_at and trained_at == _trained_at(folder):
            (folder / MODEL_PLAN).unlink(missing_ok=True)  # The earlier run may have had none.
            for path, content in earlier.items():
                path.write_bytes(content)
        raise


def _trained_at(folder: Path) -> int | None:
    metrics = folder / METRICS
    return metrics.stat().st_mtime_ns if metrics.is_file() else None


@contextmanager
def track_run(launch: Launch, stop_signal: StopSignal | None = None) -> Iterator[None]:
    """Announce a run whose folder is filled and locked, show its progress, and keep its status up to date."""
    from launcher.checkpoint import newest_checkpoint  # Late, since its readers would delay every refusal.

    config, folder, topology = launch.config, launch.folder, launch.topology()
    ranks = f" on {topology.world} ranks" if topology.world > 1 else ""
    nodes = f" over {config.cluster.nodes} nodes" if config.cluster.nodes > 1 else ""
    model = config.model.path or config.model.name
    doing = "timing the collectives of" if config.bench.enabled else f"training {model} as"
    _log.info("%s %s%s%s, in %s", doing, topology.degrees, ranks, nodes, folder)
    for warning in placement_warnings(topology, launch.ranks_per_node):
        _log.warning("%s", warning)
    if topology.world + config.cluster.nodes + _OTHER_FILES > most_open_files():
        cause = f"the store needs a socket for each of {topology.world} ranks, and may open {most_open_files()} files"
        _log.warning("%s: have the hard limit (`ulimit -Hn`) raised", cause)
    with record_outcome(folder), mirroring(config, stop_signal), show_progress(folder, known_steps(config)):
        yield
    if config.checkpoint.enabled and not config.bench.enabled and (checkpoint := newest_checkpoint(folder)):
        _log.info("checkpoint: %s", checkpoint.path)
