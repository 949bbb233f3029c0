from dataclasses import asdict

import pytest
import yaml

from launcher.config import compose, freeze, thaw
from launcher.errors import RequestError
from tests.released.samples import RELEASED, WORDS

FROZEN = RELEASED / "run/config.yaml"
RUN = [*WORDS, "parallel.mp=2", "train.steps=2", "run.dir=/FOLDER/run"]


def assert_holds(tree, released):
    """Keys may have been added since."""
    for key, value in released.items():
        if isinstance(value, dict):
            assert_holds(tree[key], value)
        else:
            assert tree[key] == value, key


def test_its_frozen_config_thaws_to_the_values_in_it():
    assert_holds(asdict(thaw(FROZEN)), yaml.safe_load(FROZEN.read_text()))


def test_the_same_overrides_compose_and_freeze_to_what_it_froze(tmp_path):
    assert compose(RUN) == thaw(FROZEN) == compose(["--config-path", str(FROZEN.parent)])
    freeze(compose(RUN), str(tmp_path / "config.yaml"))
    assert_holds(yaml.safe_load((tmp_path / "config.yaml").read_text()), yaml.safe_load(FROZEN.read_text()))


def test_a_user_can_change_a_config_and_freeze_it(tmp_path):
    config = compose()
    config.train.steps, config.parallel.mp, config.script_args["rate"] = 7, 2, "1e3"
    freeze(config, tmp_path / "config.yaml")
    assert thaw(tmp_path / "config.yaml") == config != compose()


def test_a_wrong_key_is_a_request_error():
    with pytest.raises(RequestError, match=r"train\.stepz"):
        compose(["train.stepz=1"])
