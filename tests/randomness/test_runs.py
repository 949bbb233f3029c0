"""What `train.dropout` chooses and refuses, and exact dropout in the other commands."""

import math

import pytest
import torch

from launcher import Plugin
from launcher.config import compose
from launcher.errors import RunError
from launcher.randomness.operations import OPERATIONS
from launcher.topology import resolve_degrees
from launcher.training.blueprints import blueprint_of
from launcher.training.dropout import dropout_problems, dropout_warning, is_exact
from launcher.verification import verify
from tests.checkpoint.helpers import tensors_of
from tests.parity.harness import assert_close, expand, model_folder, on_ranks, on_same_ranks, parity_config, slow
from tests.planning.test_plan import plan_of
from tests.randomness import noisy
from tests.randomness.test_layouts import folder_of
from tests.tasks import harness as tasks
from tests.training import test_checkpointing as checkpointing
from tests.training.test_compile import CAPTURED, _graphs

LORA = "model.lora.r=2 model.lora.dropout=0.2"
EXACT = "train.dropout=exact"
PLACED = noisy.words_for("dropout", "drop_path", "floor", "normal", "flat", "channels")
SMALL = "model=hf model.tokenizer=bytes data.seq_len=16 train.global_batch=4 cluster.device=cpu"
COMPILED = "train.compile=true train.compile_backend=aot_eager"


def _typed(model_type, **values):
    values = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4} | values
    return f"{SMALL} model.type={model_type} " + " ".join(f"model.config.{key}={one}" for key, one in values.items())


OPT = _typed("opt", ffn_dim=40, word_embed_proj_dim=32)
BLOOM = _typed("bloom", hidden_dropout=0.1, attention_dropout=0.1)
GPTJ = _typed("gptj", rotary_dim=4, bos_token_id=1, eos_token_id=2, attn_pdrop=0.2, resid_pdrop=0.1)


def _request(words):
    config = compose(expand(words))
    return config, resolve_degrees(config.parallel), blueprint_of(config)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (noisy.words_for("shared"), "layers.* draws [16] for one row and [16] for 3"),
        (noisy.words_for("one_number"), "layers.* draws one number for all the rows"),
        (noisy.words_for("integers"), "layers.* draws with randint_like"),
        (f"{noisy.words_for('numpy')} model.args.quirk=no_dropout", "layers.* draws with numpy"),
        (noisy.words_for("scripted"), "layers.* draws in TorchScript"),
        (noisy.words_for("checkpoint"), "layers.* draws inside the model's own checkpoint"),
        (noisy.words_for("reentrant"), "layers.* draws inside the model's own checkpoint"),
        (noisy.words_for("tokens_first"), "rows and tokens cannot be told"),
        (f"{noisy.words_for()} model.args.quirk=one_dropout", "is called by both"),
        (noisy.words_for("shifted"), "rows and tokens cannot be told"),
        slow(f"{LORA} model.lora.target_modules=[lm_head]", "lm_head.lora_dropout.default is part of the head"),
    ],
)
def test_a_draw_with_no_place_is_refused_or_named(words, named):
    config, degrees, blueprint = _request(words)
    assert not is_exact(config, degrees, blueprint) and not list(dropout_problems(config, degrees, blueprint))
    warning = dropout_warning(config, degrees, blueprint)
    assert "falls back to fast" in warning and named in warning
    config.train.dropout = "exact"
    (problem,) = dropout_problems(config, degrees, blueprint)
    assert problem.key == "train.dropout" and named in problem.cause and "train.dropout=fast" in problem.fix


@pytest.mark.parametrize(
    ("layout", "keys"), [("dp=2 pp=2", []), ("mp=2", ["parallel.mp"]), ("train.recompute=true", ["train.recompute"])]
)
def test_numpy_may_not_draw_where_two_runs_must_agree(layout, keys):
    assert [problem.key for problem in dropout_problems(*_request(f"{noisy.words_for('numpy')} {layout}"))] == keys


def test_a_published_model_is_random_by_what_it_does_and_not_only_by_its_config():
    xlm = "model.config.emb_dim=32 model.config.n_layers=2 model.config.n_heads=2 model.config.vocab_size=256"
    off = "model.config.dropout=0.0 model.config.attention_dropout=0.0"
    request = _request(f"model=hf model.type=xlm model.task=sequence_classification {xlm} {off}")
    assert request[2].randomness == ["sequence_summary.first_dropout"]
    # It draws a number for each layer, and skips none.
    assert _request(f"{OPT} model.config.dropout=0.0")[2].randomness == []


def test_auto_is_exact_unless_attention_has_dropout_and_fast_never_is():
    for words, exact in {noisy.words_for(): True, "model.config.attention_dropout=0.1": False, GPTJ: False}.items():
        request = config, _, _ = _request(words)
        assert is_exact(*request) == exact and (exact or "train.dropout=exact" in dropout_warning(*request))
        config.train.dropout = "exact"
        assert is_exact(*request) and dropout_warning(*request) is None
        config.train.dropout = "fast"
        assert not is_exact(*request) and "depend on the layout" in dropout_warning(*request)


def test_a_plugin_must_declare_that_it_keeps_dropout_exact():
    config, degrees, blueprint = _request(noisy.words_for())
    plugin = Plugin(config, degrees)
    assert not is_exact(config, degrees, blueprint, [plugin])
    plugin.keeps_dropout_exact = True
    assert is_exact(config, degrees, blueprint, [plugin])


def test_a_model_with_no_dropout_is_not_even_searched():
    request = _, _, blueprint = _request(EXACT)
    assert not is_exact(*request) and not list(dropout_problems(*request)) and dropout_warning(*request) is None
    assert "draws" not in vars(blueprint)


def _with_a_draw_more(trainer):
    trainer.job.model.layers[1].noises.append("normal")
    with pytest.raises(RunError, match=r"layers\.1 draws .* Set train\.dropout=fast"):
        trainer.train_step()


@pytest.mark.slow
def test_a_draw_that_the_trial_rows_did_not_show_stops_the_run():
    on_ranks(compose(expand(noisy.words_for("drop_path"))), _with_a_draw_more)


def _meets_late_dropout(trainer):
    with pytest.raises(RunError, match="late did not run on the trial rows"):
        trainer.train_step()


@pytest.mark.slow
def test_a_dropout_module_that_the_trial_rows_did_not_reach_stops_an_exact_run():
    words = f"{noisy.words_for()} {EXACT} model.args.quirk=late train.micro_batch=4"
    on_ranks(compose(expand(words)), _meets_late_dropout)


class _KeepsTheFirst:
    def kept(self, shape, rate, of):
        return torch.arange(torch.Size(shape).numel()).view(shape) == 0


@pytest.mark.parametrize(("dims", "ndim"), [(1, 2), (1, 3), (2, 3), (2, 4), (3, 4), (3, 5)])
@pytest.mark.filterwarnings("ignore:dropout2d")
def test_channel_dropout_drops_as_many_elements_together_as_torch(dims, ndim):
    function, ones = getattr(torch.nn.functional, f"dropout{dims}d"), torch.ones([7, 6, 5, 3, 2][:ndim])
    together = int(OPERATIONS[function](_KeepsTheFirst(), ones).count_nonzero())
    torch.manual_seed(0)
    assert together == math.gcd(*(int(function(ones).count_nonzero()) for _ in range(30)))


def _assert_verified(words):
    verdict = verify(compose(words), steps=2)
    assert any(note.startswith("dropout is on") for note in verdict.trial.notes), verdict.trial.notes
    assert verdict.ok, (verdict.departure, verdict.failures[:3])


@pytest.mark.parametrize(
    "words",
    [
        slow(f"{PLACED} mp=2 sequence_parallel=true train.micro_batch=2 train.recompute=true"),
        f"{PLACED} train.micro_batch=2",
        slow(f"{noisy.words_for('turned')} model.args.quirk=hook sep=2 pp=2 train.micro_batch=2"),
        slow(f"{PLACED} mp=2 {COMPILED} train.micro_batch=2 train.recompute=true"),
        slow(f"{noisy.words_for('drop_path', 'flat')} mp=2 {COMPILED} train.micro_batch=2 train.recompute=true"),
        slow(f"{OPT} mp=2 train.micro_batch=2 train.recompute=true"),
        slow(f"{BLOOM} {EXACT} dp=2 train.micro_batch=2"),
        slow(f"{GPTJ} {EXACT} mp=2 data.pack=true"),
        slow(f"{LORA} dp=2 objective=dpo data.seq_len=16 cluster.device=cpu"),
    ],
)
def test_verify_judges_with_dropout_on(words):
    _assert_verified(expand(words))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", f"{LORA} mp=3 sequence_parallel=true train.precision=bf16"),
        ("qwen2_moe", f"{LORA} ep=2 mp=2 sequence_parallel=true train.micro_batch=2"),
        ("qwen3_5", f"{LORA} data.pack=true cp=2 train.micro_batch=2 train.recompute=true"),
        ("gpt_oss", f"{EXACT} model.config.attention_dropout=0.2 data.pack=true sep=2 cp=2"),
        ("llama4", f"{EXACT} model.config.attention_dropout=0.2 data.pack=true mp=2"),
    ],
)
def test_adapters_experts_mixers_and_packed_rows(model, layout):
    _assert_verified(expand(f"model=hf model.path={model_folder(model)} data.seq_len=21 cluster.device=cpu {layout}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("t5", f"{EXACT} model.config.dropout_rate=0.1 mp=2 pp=2"),
        ("bart", "model.config.dropout=0.1 model.config.activation_dropout=0.1 mp=2 train.recompute=true"),
        ("vit", "model.config.hidden_dropout_prob=0.1 dp=2"),
        ("bert_tokens", "model.config.hidden_dropout_prob=0.1 pp=2"),
        ("qwen3_vl", f"{LORA} model.lora.target_modules=[q_proj,down_proj] sep=2 data.pack=true"),
    ],
)
def test_the_other_tasks(model, layout):
    _assert_verified(tasks.words_for(model, layout))


def _draw_the_masks_of_the_next_step(trainer):
    with_keys = trainer.job.with_keys
    trainer.job.with_keys = lambda batch, step, rows: with_keys(batch, step + 1, rows)


@pytest.mark.slow
def test_verify_finds_a_wrong_mask():
    assert not verify(compose(expand(noisy.words_for())), steps=1, tamper=_draw_the_masks_of_the_next_step).ok


@pytest.mark.slow
def test_a_resume_on_another_layout_draws_the_same_masks(tmp_path):
    settings = f"{EXACT} {LORA} model.config.attention_dropout=0.3 train.steps=4 checkpoint.every=2 optim=sgd"
    checkpointing.run(checkpointing.small(tmp_path / "whole", f"{settings} mp=2"))
    resume = f"checkpoint.resume={tmp_path}/whole/checkpoints/step_2"
    checkpointing.run(checkpointing.small(tmp_path / "rest", f"{settings} {resume} cp=2 train.micro_batch=1"))
    rest, whole = (tensors_of(checkpointing.last(tmp_path / name)) for name in ("rest", "whole"))
    assert_close(rest, whole, "the value")


@pytest.mark.slow
def test_hidden_dropout_breaks_no_graph_and_layers_share_theirs():
    layouts = ["mp=2 sequence_parallel=true train.recompute=true", "sep=2 data.pack=true"]
    configs = [parity_config(folder_of("gpt2_hidden"), f"{CAPTURED} {layout}", seq_len=29) for layout in layouts]
    configs.append(parity_config(folder_of("mixtral"), f"{CAPTURED} mp=2", seq_len=29))
    configs.append(parity_config(model_folder("llama"), f"{CAPTURED} {LORA} mp=2", seq_len=29))
    # One for the layers and one for the loss.
    assert on_same_ranks(configs, _graphs, [29, 29]) == [((2, []),) * 2] * len(configs)


@pytest.mark.slow
def test_one_more_graph_serves_all_lengths():
    config = parity_config(model_folder("llama"), f"{CAPTURED} {LORA}", seq_len=29)
    assert on_ranks(config, _graphs, [29, 8, 16, 24, 9]) == [(3, [])]


def _losses(trainer):
    return [trainer.train_step()["loss"] for _ in range(2)]


@pytest.mark.slow
def test_inductor_draws_the_same_masks():
    configs = [parity_config(folder_of("gpt2_hidden"), f"train.compile={on}") for on in ("false", "true")]
    (plain,), (compiled,) = on_same_ranks(configs, _losses)
    torch.testing.assert_close(compiled, plain, rtol=1e-4, atol=0)


@pytest.mark.slow
def test_the_plan_counts_the_blocks_of_attention_and_their_memory_is_linear():
    def plan(mode, tokens):
        words = f"model.config.attention_dropout=0.1 hardware=h100 cluster.gpus_per_node=1 train.dropout={mode}"
        return plan_of(f"{words} data.seq_len={tokens} model.config.max_position_embeddings=8192").document()

    fast, exact, longer = plan("fast", 2048), plan("exact", 2048), plan("exact", 4096)
    fast_bytes, exact_bytes, longer_bytes = (one["memory_bytes"]["activations"] for one in (fast, exact, longer))
    assert exact["step_seconds"] > fast["step_seconds"] and fast_bytes < exact_bytes < longer_bytes < 2.2 * exact_bytes


@pytest.mark.slow
def test_a_plan_shortens_a_mixer_with_its_masks():
    words = f"model=hf model.path={model_folder('qwen3_5')} {LORA} hardware=h100 data.seq_len=1024 parallel.mp=2"
    assert plan_of(words).document()["step_seconds"] > 0
