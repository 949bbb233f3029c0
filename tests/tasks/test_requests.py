"""Which task a request has, and what is refused before launch."""

import subprocess
import sys

import pytest
import torch

from launcher.config import compose
from launcher.data.task import task_of
from launcher.errors import RequestError
from launcher.hardware import find_hardware
from launcher.planning.model import Model
from launcher.planning.plan import find_nodes, make_plan
from launcher.topology import resolve_topology
from launcher.training.blueprints import blueprint_of
from launcher.training.preflight import preflight
from tests.parity.harness import slow
from tests.tasks import tiny
from tests.tasks.harness import config_for, folder_of, words_for

CHANGED = f"data._target_={__name__}.changed_rows data.args.change"


def changed_rows(name, change):
    rows = [dict(row) for row in tiny.rows(name)]
    if change == "text":
        return [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}]
    if change == "label":
        rows[5]["labels"] = 7
    if change == "word":
        rows[5]["input_ids"] = [tiny.VOCAB] * len(rows[5]["input_ids"])
    if change == "size":
        rows[5]["pixel_values"] = torch.zeros(3, 8)
    if change == "tokens":
        for row in rows:
            row["input_ids"] = row["input_ids"].masked_fill(row["input_ids"] == tiny.IMAGE, 5)
    return rows


@pytest.mark.parametrize(
    ("name", "more", "task"),
    [
        ("llava", "", "image_text_to_text"),
        ("llava", f"{CHANGED}=text", "causal_lm"),
        ("bert", "", "sequence_classification"),
        ("bert_masked", "", "masked_lm"),
        ("bert_masked", f"{CHANGED}=text model.config.is_decoder=true", "causal_lm"),
        ("bart", "", "seq2seq_lm"),
        ("bart", f"{CHANGED}=text", "causal_lm"),
        ("whisper", f"{CHANGED}=text", "speech_seq2seq"),
        ("bert", "model.task=token_classification", "token_classification"),
    ],
)
def test_the_task_is_the_checkpoints_unless_a_causal_lm_is_given_text(name, more, task):
    assert task_of(config_for(name, more)) == task


def test_a_checkpoints_task_is_found_without_torch():
    words = ["model=hf", f"model.path={folder_of('vit')}"]
    check = "import sys; from launcher.config import compose; from launcher.data.task import task_of; "
    check += f"sys.exit(task_of(compose({words})) != 'image_classification' or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("bert", f"{CHANGED}=label", r"rows\[5\]: it has the label 7, and the model has 3 outputs.*num_labels"),
        ("bert", f"{CHANGED}=word", r"rows\[5\]: token id 101 is outside"),
        ("vit", f"{CHANGED}=size", "pixel_values"),
        ("llava", f"{CHANGED}=tokens", "does not run on it.*tokens do not match.*as its processor returns them"),
        ("llava", "data.seq_len=6", r"rows\[\d+\]: has \d+ tokens.*cut off some of its images"),
        ("llava", "engine=deepspeed dp=2", "the tower, which a row with no image skips"),
        ("qwen3_vl", "mp=2 sequence_parallel=true", "changes the hidden state ahead of"),
        ("bert", "sep=2", "from left to right"),
        ("bert", "data.pack=true", "from left to right"),
        ("bert", "model.task=image_classification", "no bert model for image_classification.*masked_lm"),
        ("bert", "model.config.num_labels=3 model.config.problem_type=regression", "its labels are int64"),
        ("bert", "objective=distill objective.teacher=x", "from left to right"),
        ("llama_classifier", "model.config.pad_token_id=null", "train.micro_batch=1, or set model.config.pad_token_id"),
        ("vit", "model.task=causal_lm", "vit is no causal LM.*image_classification"),
    ],
)
def test_what_would_fail_or_train_wrongly_is_refused(name, more, message):
    config = config_for(name, more)
    with pytest.raises(RequestError, match=f"(?s){message}"):
        preflight(config, resolve_topology(config.parallel))


def test_rows_of_unequal_shapes_are_not_padded_for_a_module_with_no_mask():
    words = f"model._target_={__name__}.Unmasked data._target_=tests.tasks.own.rows data.args.leave_out=history_mask"
    config = compose([*words.split(), "train.micro_batch=2"])
    with pytest.raises(RequestError, match="the model would see the padding"):
        preflight(config, resolve_topology(config.parallel))


class Unmasked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.items = torch.nn.Embedding(20, 4)

    def forward(self, history):
        return self.items(history).mean(dim=1)


def test_each_stack_is_split_and_what_the_loss_does_not_reach_is_frozen():
    blueprint = blueprint_of(config_for("llava"))
    tower, decoder = blueprint.parts.stacks
    assert all(any(block.name.startswith(layer) for block in blueprint.plan.blocks) for layer in (*tower[:2], *decoder))
    # LLaVA takes its features from the tower's last layer but one.
    assert set(blueprint.idle) == {tower[-1], "model.vision_tower.post_layernorm"}


@pytest.mark.parametrize(
    "name", ["llava", "t5", *map(slow, ["smolvlm", "qwen3_vl", "gemma3", "bert", "vit", "whisper"])]
)
def test_a_plan_counts_every_stack(name):
    config = compose([*words_for(name, "mp=2 pp=2 cluster.device=auto cluster.backend=auto"), "hardware=h100"])
    model = Model(config)
    plan = make_plan(config, find_nodes(config, find_hardware(config, None)), model)
    costs = model.microbatch(config, plan.case.degrees, "cuda")
    assert len(set(model.kinds)) >= len(model.blueprint.parts.stacks)
    assert plan.fits and all(costs[kind].matmul_flops for kind in model.kinds)


def test_an_encoders_plan_ends_with_its_positions():
    def planned(seq_len):
        config = compose([*words_for("bert", "dp=1"), f"data.seq_len={seq_len}"])
        return make_plan(config, find_nodes(config, find_hardware(config)), Model(config)).document()

    assert planned(4096) == planned(8192)
