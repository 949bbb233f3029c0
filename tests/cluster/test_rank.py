import time

from launcher.cluster.rank import stacks_when_late, tell


def test_a_rank_without_an_agent_can_lift_its_deadline(tmp_path):
    log = tmp_path / "rank_0.log"
    with stacks_when_late(log):
        tell("progress", (1, 0.5))
        tell("progress", (None, float("inf")))
        time.sleep(0.7)
    assert not log.read_text()
