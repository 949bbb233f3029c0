import pytest

from launcher.config import compose, thaw
from launcher.errors import RequestError

SITE = """\
# @package _global_
cluster:
  time: 12:00:00
  partition: no
  account: 010  # café
data:
  path: 1.10
  shuffle: no
  mixture: [{path: 010, weight: 010}]
train:
  steps: 010
optim:
  lr: 1e-3
model:
  config:
    name: 7
    rms_norm_eps: 1e-5
    revision: 2024-01-02
"""


def load(tmp_path, raw):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/mine.yaml").write_bytes(raw)
    return compose(["--config-dir", str(tmp_path), "site=mine"])


SAVED_AS = {
    "plain": SITE.encode(),
    "bom": SITE.encode("utf-8-sig"),
    "crlf": SITE.replace("\n", "\r\n").encode(),
    "cr": SITE.replace("\n", "\r").encode(),
    "utf-16": SITE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": SITE.encode("utf-16-be"),
    "titled": f"# Our cluster\n---\n{SITE}".encode(),
    "pasted": SITE.replace("\n  ", "\n\xa0\xa0").replace("time: ", "time:\xa0").encode(),
    "tabs": SITE.replace("  ", "\t").replace("time: ", "time:\t").replace("0\n", "0\t\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(saved, tmp_path):
    config = load(tmp_path, SAVED_AS[saved])
    assert (config.cluster.time, config.cluster.partition, config.cluster.account) == ("12:00:00", "no", "010")
    assert (config.data.path, config.data.shuffle, config.train.steps, config.optim.lr) == ("1.10", False, 10, 0.001)
    assert config.data.mixture == [{"path": "010", "weight": 10}]
    assert config.model.config.items() >= {"name": 7, "rms_norm_eps": 1e-5, "revision": "2024-01-02"}.items()


@pytest.mark.parametrize(
    ("raw", "said"),
    [
        (b"train:\n  steps: 1\n\tseed: 2\n", "mine.yaml:3: is indented with a tab"),
        (b"train:\n  steps: 1\n  steps: 2\n", "mine.yaml:3: steps is set twice"),
        (b"train:\n  steps: 1\n   seed: 2\n", "mine.yaml:3: is not valid YAML"),
        (b"a: 1\nb: caf\xe9\n", "mine.yaml:2: is not UTF-8"),
        (b"steps=3\n", "mine.yaml: holds no keys"),
        (b"a: &a\n  b: *a\n", "mine.yaml: refers to itself"),
    ],
)
def test_a_broken_file_is_named_with_its_line(raw, said, tmp_path):
    with pytest.raises(RequestError, match=said):
        load(tmp_path, raw)


def test_thaw_checks_the_file_and_does_not_interpolate(tmp_path):
    path = tmp_path / "config.yaml"
    with pytest.raises(RequestError, match="cannot be read"):
        thaw(path)
    path.write_text("data: {path: '${oc.env:HOME}'}")
    assert thaw(path).data.path == "${oc.env:HOME}"
    path.write_text("parallel: {mp: 0}")
    with pytest.raises(RequestError, match=r"config\.yaml: parallel\.mp"):
        thaw(path)


def test_a_dotted_section_keeps_the_types_of_its_arguments(tmp_path):
    config = load(tmp_path, b"# @package _global_\ndata.args: {path: 4, split: 0.8, learn: false}\n")
    assert config.data.args == {"path": 4, "split": 0.8, "learn": False}
