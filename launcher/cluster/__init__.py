"""Start and watch ranks."""

from launcher.cluster.forkserver import warm_up
from launcher.cluster.local import run_ranks

__all__ = ["run_ranks", "warm_up"]
