import pytest

from launcher.config import compose
from launcher.errors import RequestError


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train.steps=3 train.epochs=2", "train.steps=3 and train.epochs=2.0 each say how long"),
        ("train.steps=40 train.tokens=1e6", "train.steps=40 and train.tokens=1000000"),
        ("train.epochs=1 train.tokens=5", "train.epochs=1.0 and train.tokens=5"),
        ("train.epochs=0", "train.epochs: cannot be 0"),
        ("train.tokens=9 model.input_shape=[3]", "train.tokens: a model with model.input_shape reads no tokens"),
        ("lr_schedule.warmup_steps=3 lr_schedule.warmup_ratio=0.1", "lr_schedule.warmup_ratio: "),
        ("data.validation_fraction=0.1 data.validation_path=v.txt", "already names the validation set"),
        ("checkpoint.keep_best=true", "checkpoint.keep_best: there is no validation set"),
        ("checkpoint.keep_best=true data.validation_fraction=0.1 checkpoint.enabled=false", "saves nothing"),
        ("run.sweep_metric=val_loss", "run.sweep_metric: there is no validation set"),
    ],
)
def test_keys_that_do_not_go_together(words, said):
    with pytest.raises(RequestError) as error:
        compose(words.split())
    assert said in str(error.value)


@pytest.mark.parametrize("defaults", ["", "defaults: [config, _self_]\n"])
def test_the_fix_takes_out_the_length_that_a_file_sets(tmp_path, defaults):
    (tmp_path / "mine.yaml").write_text(f"{defaults}train:\n  steps: 7\n")
    words = ["--config-dir", str(tmp_path), "--config-name", "mine", "train.epochs=2"]
    with pytest.raises(RequestError, match=r"'~train\.steps'"):
        compose(words)
    assert compose([*words, "~train.steps"]).train.epochs == 2
