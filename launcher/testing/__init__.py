"""For the tests of your own plugin, model or optimizer."""

from launcher.config import compose
from launcher.plugin import installed_plugins
from launcher.verification import TOLERANCE, verify

__all__ = ["assert_parity"]

_SHOWN = 5


def assert_parity(*overrides: str, plugin: str | None = None, steps: int = 3) -> None:
    """Fail unless real ranks with `overrides` match one process, as `launch verify` compares them.

    With `plugin`, the name of an entry point, also fail unless that plugin is installed and takes part.
    """
    __tracebackhide__ = True
    if plugin is not None and plugin not in installed_plugins():
        raise AssertionError(f"no plugin named {plugin} is installed, only {', '.join(installed_plugins())}")
    verdict = verify(compose(overrides), steps)
    trial = verdict.trial
    if plugin is not None and not installed_plugins()[plugin](trial.config, trial.topology.degrees).wanted():
        raise AssertionError(f"{plugin} is not wanted with these overrides, so nothing of it was tested")
    if not verdict.ok:
        worst = sorted(verdict.failures, key=lambda finding: -finding.error)[:_SHOWN]
        lines = [f"{trial.topology.degrees} is more than {TOLERANCE:g} away from one process"]
        lines += [verdict.departure[1]] if verdict.departure else []
        lines += [f"  {found.error:8.1e}  {found.name} ({found.kind}, step {found.step})" for found in worst]
        raise AssertionError("\n".join(lines))
