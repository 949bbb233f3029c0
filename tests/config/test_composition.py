from importlib.resources import files

import hydra
import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf

from launcher.conf import GROUPS
from launcher.config import Config, compose, freeze, from_hydra, hydra_argv, thaw
from launcher.config.checks import batch_problems
from launcher.config.hydra_setup import CONFIG_NAME, CONFIG_PATH, VERSION_BASE, config_loader
from launcher.errors import RequestError


def refused(*overrides):
    with pytest.raises(RequestError) as caught:
        compose(overrides)
    return {problem.key: f"{problem.cause} | {problem.fix}" for problem in caught.value.problems}


def write(folder, name, text):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_the_default_is_tiny_with_either_spelling():
    config = compose([])
    assert config == compose(["model=tiny"]) == compose(["+model=tiny"]) == compose(["++model=tiny"])
    assert (config.model.name, config.parallel.dp, config.optim.name) == ("tiny", "auto", "adamw")


def test_the_list_of_groups_is_that_of_the_defaults():
    defaults = OmegaConf.create((files("launcher.conf") / "config.yaml").read_text()).defaults
    assert set(GROUPS) == {group for entry in defaults[1:-1] for group in entry if "hydra" not in group}


def test_a_preset_replaces_the_default_one_whole():
    config = compose(["+model=gpt2"])
    assert "hidden_size" not in config.model.config
    assert config.optim.lr == Config().optim.lr


def test_a_preset_sets_the_rate_of_any_optimizer_and_an_override_beats_it():
    assert compose(["optim=sgd"]).optim.lr == compose([]).optim.lr != Config().optim.lr
    assert compose(["optim.lr=0.5", "optim=sgd", "model=tiny"]).optim.lr == 0.5


@pytest.mark.parametrize("preset", sorted(file.name[:-5] for file in (files("launcher.conf") / "model").iterdir()))
def test_every_model_preset_composes(preset):
    assert compose([f"model={preset}"]).model.name == preset


def test_a_plus_is_never_needed_and_never_wrong():
    keys = ["model.config.hidden_size=32", "model.config.new=[1,2]", "engine.config.a.b=1e-3", "nccl.mp.nchannels=4"]
    config = compose([*keys, "parallel.mp=2"])
    assert config == compose([f"+{key}" for key in (*keys, "parallel.mp=2")])
    assert (config.model.config["hidden_size"], config.model.config["new"]) == (32, [1, 2])
    assert config.model.config["vocab_size"] == 256
    assert config.engine.config == {"a": {"b": 0.001}}
    assert config.nccl["mp"].nchannels == 4


def test_values_take_the_type_of_their_key():
    config = compose(["train.steps=1e3", "optim.lr=1", "parallel.dp='2'", "train.recompute=yes", "train.seed=010"])
    values = [config.train.steps, config.optim.lr, config.parallel.dp, config.train.recompute, config.train.seed]
    assert list(map(repr, values)) == ["1000", "1.0", "2", "True", "10"]


@pytest.mark.parametrize(
    "text", ["12:00:00", "no", "010", "1e3", "1.10", "true", "a,b", "notes (1).txt", "café", "lr=3", "it's", "C:\\x\\"]
)
def test_text_stays_text_through_the_command_line_and_the_frozen_file(text, tmp_path):
    config = compose([f"cluster.account={text}"])
    assert config.cluster.account == text
    freeze(config, tmp_path / "config.yaml")
    assert thaw(tmp_path / "config.yaml") == config


def test_a_frozen_config_keeps_auto_and_repeats_the_run(tmp_path):
    config = compose(["model=smollm2_135m", "nccl.default.algo=Ring", "parallel.mp=4", "model.config.x='1e3'"])
    freeze(config, tmp_path / "config.yaml")
    assert "dp: auto" in (tmp_path / "config.yaml").read_text()
    assert compose(["--config-path", str(tmp_path)]) == config
    config.parallel.mp = 2
    assert compose(["--config-path", str(tmp_path), "parallel.mp=2"]) == config


def test_two_launches_of_a_frozen_config_get_two_folders(tmp_path):
    freeze(compose(), tmp_path / "config.yaml")
    loader = config_loader(str(tmp_path), None)
    loaded = [loader.load_configuration(CONFIG_NAME, [], RunMode.RUN).hydra for _ in range(3)]
    assert len({one.run.dir for one in loaded}) == len({one.sweep.dir for one in loaded}) == 3


def test_interpolations_are_resolved_once():
    config = compose(["parallel.mp=2", "run.dir=out/mp${parallel.mp}", "data.path=${hydra:runtime.cwd}"])
    assert config.run.dir == "out/mp2"
    assert "nope" in refused("run.dir=${nope}")["run.dir"]


@pytest.mark.parametrize(
    ("override", "key", "said"),
    [
        ("parallel.tp=2", "parallel.tp", "did you mean parallel.mp?"),
        ("+parallel.tp=2", "parallel.tp", "did you mean parallel.mp?"),
        ("paralel.mp=2", "paralel.mp", "did you mean parallel.mp?"),
        ("mp=2", "mp", "did you mean parallel.mp?"),
        ("train.stesp=2", "train.stesp", "did you mean train.steps?"),
        ("train.lr=0.1", "train.lr", "did you mean optim.lr?"),
        ("modle=tiny", "modle", "did you mean model?"),
        ("model.hidden_size=8", "model.hidden_size", "model.config.hidden_size"),
        ("model=smollm2_135", "model", "did you mean smollm2_135m?"),
        ("model=org/name", "model", "model=hf model.path=org/name"),
        ("optim=adam", "optim", "did you mean adamw?"),
        ("train=4", "train", "is a section"),
        ("parallel.mp=0", "parallel.mp", "at least 1"),
        ("parallel.mp=2.5", "parallel.mp", "whole number"),
        ("parallel.mp=true", "parallel.mp", "whole number"),
        ("parallel.mp=null", "parallel.mp", "cannot be null"),
        ("parallel.mp=auto", "parallel.mp", "whole number"),
        ("parallel.mp=", "parallel.mp", "whole number"),
        ("parallel.dp=many", "parallel.dp", "or auto"),
        ("parallel.mp=1,2", "parallel.mp", "launch -m"),
        ("parallel.order=[dp,mp", "parallel.order", "bracket"),
        ("parallel.order=mp", "parallel.order", "a list"),
        ("parallel.sharding_stage=4", "parallel.sharding_stage", "1, 2, 3"),
        ("train.precision=bfloat16", "train.precision", "did you mean bf16?"),
        ("optim.lr=nan", "optim.lr", "a number"),
        ("optim.betas=[0.9,1]", "optim.betas", "two numbers"),
        ("cluster.timeout=0", "cluster.timeout", "above 0"),
        ("lr_schedule.final_ratio=2", "lr_schedule.final_ratio", "at most 1"),
        ("parallel.mp", "parallel.mp", "KEY=VALUE"),
        ("--mp=2", "command line", "KEY=VALUE"),
        ("--config-dir=/no/such/folder", "--config-dir", "not a folder"),
        ("--config-name=nope", "nope", "--config-dir"),
    ],
)
def test_a_bad_override_names_its_key_and_a_fix(override, key, said):
    problems = refused(override)
    assert list(problems) == [key]
    assert said in problems[key]


def test_all_problems_come_together(tmp_path):
    write(tmp_path, "optim/mine.yaml", "lrr: 1\neps: -1\n")
    overrides = ["model=tinny", "parallel.tp=2", "train.steps=0", "nccl.mp.algo=Rnig", "optim=mine", "data.shuffle"]
    keys = {"model", "parallel.tp", "train.steps", "nccl.mp.algo", "optim.lrr", "optim.eps", "data.shuffle"}
    assert set(refused("--config-dir", str(tmp_path), *overrides)) == keys


def test_a_config_dir_adds_presets_groups_and_whole_configs(tmp_path):
    write(tmp_path, "model/deep.yaml", "# @package _global_\ndefaults: [tiny, _self_]\nmodel: {config: {depth: 9}}\n")
    write(tmp_path, "parallel/wide.yaml", "mp: 8\n")
    write(tmp_path, "study.yaml", "defaults: [config, {override optim: sgd}, _self_]\ntrain: {steps: 7}\n")
    config = compose(["+model=deep", "--config-dir", str(tmp_path), "parallel=wide"])
    assert (config.model.config["depth"], config.model.type, config.parallel.mp) == (9, "llama", 8)
    config = compose(["-cd", str(tmp_path), "-cn", "study", "+model=gpt2"])
    assert (config.train.steps, config.optim.name, config.model.name) == (7, "sgd", "gpt2")


@pytest.mark.parametrize("name", ["config.yaml", "model/tiny.yaml"])
def test_a_file_that_a_built_in_one_would_hide_is_refused(name, tmp_path):
    path = write(tmp_path, name, "name: mine\n")
    assert "would be ignored" in refused("--config-dir", str(tmp_path))[str(path)]


def test_an_override_replaces_a_dotted_key_and_fills_a_required_one(tmp_path):
    write(tmp_path, "site/a.yaml", "# @package _global_\nparallel.mp: 2\nparallel: {pp: 3}\ndata:\n  path: ???\n")
    site = ["--config-dir", str(tmp_path), "site=a"]
    assert refused(*site) == {"data.path": "is ??? in a preset | add data.path=VALUE"}
    for overrides, mp in (([], 2), (["parallel.mp=4"], 4)):
        config = compose([*site, "data.path=x", *overrides])
        assert (config.parallel.mp, config.parallel.pp, config.data.path) == (mp, 3, "x")


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("mine.yml", "name: x", "rename mine.yml to mine.yaml"),
        ("mine.yaml", "defaults: 3", "'model/mine', defaults must be a list"),
        ("mine.yaml", "defaults: [nope]", "Could not load 'model/nope'"),
        ("mine.yaml", "path: ${a b", r"mine\.yaml: path"),
    ],
)
def test_a_preset_that_hydra_cannot_load_is_named(name, text, said, tmp_path):
    write(tmp_path, f"model/{name}", text)
    with pytest.raises(RequestError, match=said):
        compose(["--config-dir", str(tmp_path), "model=mine"])


def test_hydra_main_sees_what_compose_sees(tmp_path, monkeypatch):
    write(tmp_path, "cluster/site.yaml", "time: 12:00:00\n")
    shared = ["--config-dir", str(tmp_path), "cluster=site", "+model=gpt2", "nccl.mp.algoStr=Ring"]
    seen = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["launch", *hydra_argv([*shared, "-m", "data.path=1e3,é", "+parallel.mp=2"])])
    hydra.main(CONFIG_PATH, CONFIG_NAME, VERSION_BASE)(lambda composed: seen.append(from_hydra(composed)))()
    assert seen == [compose([*shared, f"data.path={path}", "parallel.mp=2"]) for path in ("1e3", "é")]
    assert seen[0].cluster.time == "12:00:00"


def test_a_sweep_is_refused_before_hydra_starts_it():
    with pytest.raises(RequestError, match=r"(?s)did you mean gpt2.*did you mean parallel\.mp"):
        hydra_argv(["-m", "model=tiny,gtp2", "parallel.tp=1,2"])


def test_keys_that_a_config_leaves_out_take_their_defaults():
    assert from_hydra(OmegaConf.create({})) == Config()


def test_a_batch_that_does_not_fit_is_offered_the_nearest_that_do():
    config = Config()
    config.train.global_batch, config.train.micro_batch = 18, 4
    (problem,) = batch_problems(config, data_parallel_size=3)
    assert problem.key == "train.global_batch"
    assert problem.fix == "use train.global_batch=12 or train.global_batch=24, or train.micro_batch=3"
    (problem,) = batch_problems(config, data_parallel_size=5)
    assert problem.fix == "use train.global_batch=20"
    config.train.global_batch = 24
    assert not list(batch_problems(config, data_parallel_size=3))
