"""Every task on every axis that it has, against the model's own loss in one plain process."""

from functools import partial

import pytest

from tests.parity.harness import slow
from tests.tasks import tiny
from tests.tasks.harness import BATCH, STEPS, assert_parity, plain_steps

IMAGE_TEXT = ["qwen3_5", "qwen3_vl", "gemma3", "llava", "smolvlm"]
OTHERS = ["bert", "bert_masked", "modernbert", "vit", "t5", "whisper"]
RARER = [name for name in tiny.MODELS if name not in (*IMAGE_TEXT, *OTHERS)]


def test_each_kind_of_model_on_one_axis():
    assert_parity(
        [
            ("qwen3_vl", "mp=2"),
            ("llava", "pp=2 stage_layers=[1,5]"),
            ("smolvlm", "sharding=2 sharding_stage=3"),
            ("bert", "pp=2"),
            ("t5", "pp=2 stage_layers=[3,1]"),
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 sharding=2 sharding_stage=3 train.recompute=true",
        "mp=2 pp=2 train.recompute=selective",
        "pp=2 sharding=2 sharding_stage=3 schedule=interleaved train.micro_batch=1",
        "pp=2 sharding=2 sharding_stage=2 schedule=dualpipe train.micro_batch=1",
    ],
)
@pytest.mark.parametrize("names", [IMAGE_TEXT, OTHERS], ids=["image_text", "others"])
def test_the_axes_that_split_samples_weights_and_layers(names, layout):
    assert_parity([(name, layout) for name in names])


@pytest.mark.slow
def test_the_other_heads_and_losses():
    assert_parity([(name, "mp=2 pp=2") for name in RARER])


@pytest.mark.slow
def test_a_split_sequence_with_images():
    layouts = ["sep=2 sharding=2 cp=2", "sep=2 pp=2"]
    by_sequence = [(name, "mp=2 sequence_parallel=true pp=2") for name in ("gemma3", "llava")]
    assert_parity([(name, layout) for name in IMAGE_TEXT for layout in layouts] + by_sequence)


def packed_steps(name, seq_len):
    """Rows keep their order, and one that does not fit opens the next sample."""
    samples = [[]]
    for row in tiny.rows(name):
        if sum(len(one["input_ids"]) for one in (*samples[-1], row)) > seq_len:
            samples.append([])
        samples[-1].append(row)
    assert max(map(len, samples)) > 2
    stream = samples * BATCH
    return plain_steps(name, [[row for rows in stream[n * 4 : n * 4 + 4] for row in rows] for n in range(STEPS)])


@pytest.mark.parametrize(
    ("names", "layout"), [(["qwen3_vl"], "sharding=2 cp=2"), slow(IMAGE_TEXT, "dp=2"), slow(IMAGE_TEXT, "sep=2 pp=2")]
)
def test_packed_rows_with_images(names, layout):
    packed = f"{layout} data.pack=true data.seq_len=31 train.global_batch=4"
    assert_parity([(name, packed) for name in names], partial(packed_steps, seq_len=31))


@pytest.mark.slow
@pytest.mark.parametrize(
    "frozen", [("vision_tower",), ("vision_tower", "language_model", "lm_head"), ("language_model", "lm_head")]
)
def test_a_frozen_tower_or_decoder(frozen):
    layouts = ["mp=2 sharding=2 sharding_stage=3", "pp=4", "dp=2 mp=2"]
    cases = [("llava", f"{layout} model.freeze=[{','.join(frozen)}]") for layout in layouts]
    assert_parity(cases, partial(plain_steps, frozen=frozen))


@pytest.mark.slow
def test_compiled_layers_and_deepspeed():
    compiled = "mp=2 train.compile=true train.compile_backend=aot_eager"
    deepspeed = "engine=deepspeed sharding=2 sharding_stage=2"
    assert_parity([("smolvlm", compiled), ("bert", compiled), ("bert", deepspeed), ("t5", deepspeed)])
