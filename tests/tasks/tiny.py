"""Tiny real models of every task, rows for them, and a plain loop on each model's own loss. None of it is ours."""

from copy import deepcopy
from functools import cache

import torch
import transformers

from tests.parity.reference import Step

VOCAB, IMAGE = 101, 99
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 60,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 24, "intermediate_size": 34, "num_hidden_layers": 3, "num_attention_heads": 3}
_TOWER |= {"image_size": 8, "patch_size": 2}
_QWEN_TOWER = {"depth": 3, "hidden_size": 24, "intermediate_size": 34, "num_heads": 3, "patch_size": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": 98, "vision_start_token_id": 97, "vision_end_token_id": 96}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_ENCODER = {"vocab_size": VOCAB, "hidden_size": 30, "intermediate_size": 50, "num_hidden_layers": 4}
_ENCODER |= {"num_attention_heads": 3, "max_position_embeddings": 40}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_IDS = {"pad_token_id": 60, "bos_token_id": 1, "eos_token_id": 2}
_MODERN = _ENCODER | _IDS | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
_T5 = {"vocab_size": VOCAB, "d_model": 32, "d_kv": 8, "d_ff": 50, "num_layers": 2, "num_heads": 3}
_BOTH = {"vocab_size": VOCAB, "d_model": 24, "decoder_start_token_id": 1, **_IDS}
_BOTH |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 50))}
_BOTH |= {"encoder_attention_heads": 3, "decoder_attention_heads": 3}
_SOUND = {"num_mel_bins": 5, "max_source_positions": 6, "max_target_positions": 40, "begin_suppress_tokens": None}

# The auto class, the model type and its config.
MODELS = {
    "llava": (
        "ImageTextToText",
        "llava",
        {"text_config": _TEXT | {"model_type": "llama"}, "image_token_index": IMAGE}
        | {"vision_config": _TOWER | {"model_type": "clip_vision_model", "patch_size": 4}},
    ),
    "smolvlm": (
        "ImageTextToText",
        "smolvlm",
        {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "image_token_id": IMAGE}
        | {"pad_token_id": 60},
    ),
    "gemma3": (
        "ImageTextToText",
        "gemma3",
        {"text_config": _TEXT | _WINDOWS, "vision_config": _TOWER | {"vision_use_head": False}}
        | {"image_token_index": IMAGE, "mm_tokens_per_image": 4, "boi_token_index": 97, "eoi_token_index": 96},
    ),
    "qwen3_vl": (
        "ImageTextToText",
        "qwen3_vl",
        {"text_config": _TEXT | {"rope_parameters": _ROPE}, **_QWEN_TOKENS}
        | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
    ),
    "qwen3_5": (
        "ImageTextToText",
        "qwen3_5",
        {"text_config": _TEXT | _HYBRID | {"rope_parameters": _ROPE}, "vision_config": _QWEN_TOWER, **_QWEN_TOKENS},
    ),
    "bert": ("SequenceClassification", "bert", _ENCODER | _NO_DROPOUT | {"num_labels": 3}),
    "bert_regression": ("SequenceClassification", "bert", _ENCODER | _NO_DROPOUT | {"num_labels": 1}),
    "bert_several_labels": ("SequenceClassification", "bert", _ENCODER | _NO_DROPOUT | {"num_labels": 3}),
    "bert_tokens": ("TokenClassification", "bert", _ENCODER | _NO_DROPOUT | {"num_labels": 3}),
    "bert_masked": ("MaskedLM", "bert", _ENCODER | _NO_DROPOUT),
    "modernbert": ("SequenceClassification", "modernbert", _MODERN | {"num_labels": 3, "classifier_pooling": "mean"}),
    "modernbert_masked": ("MaskedLM", "modernbert", _MODERN),
    "llama_classifier": ("SequenceClassification", "llama", _TEXT | {"num_labels": 3}),
    "vit": ("ImageClassification", "vit", _TOWER | _NO_DROPOUT | {"num_hidden_layers": 4, "num_labels": 3}),
    "t5": ("Seq2SeqLM", "t5", _T5 | {"dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "bart": ("Seq2SeqLM", "bart", _BOTH | {"dropout": 0.0, "max_position_embeddings": 40}),
    "whisper": ("SpeechSeq2Seq", "whisper", _BOTH | _SOUND),
}


def auto_class(name):
    return getattr(transformers, f"AutoModelFor{MODELS[name][0]}")


def save_model(name, folder, **changes):
    _, model_type, values = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **deepcopy(values | changes))
    model = auto_class(name).from_config(config)
    with torch.no_grad():
        # Biases of zero and norms of one would hide a bias added twice, or a norm's weight on the wrong head.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)


@cache
def rows(name, count=16):
    """What `data._target_` names."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        make = _image_text_row if MODELS[name][0] == "ImageTextToText" else _row
        return [make(name, index) for index in range(count)]


def _words(least, most):
    return torch.randint(3, 59, (int(torch.randint(least, most + 1, ())),))


def _row(name, index):
    task, ids = MODELS[name][0], _words(3, 14)
    if task == "ImageClassification":
        return {"pixel_values": torch.randn(3, 8, 8), "labels": index % 3}
    if task == "SpeechSeq2Seq":
        return {"input_features": torch.randn(5, 12), "labels": ids}
    if task == "Seq2SeqLM":
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": _words(1, 9)}
    row = {"input_ids": ids.tolist()}
    if name.startswith("bert"):
        row["token_type_ids"] = (torch.arange(len(ids)) > 2).long()
    if task == "SequenceClassification":
        labels = {"bert_regression": torch.randn(()).item(), "bert_several_labels": torch.rand(3).round()}
        return row | {"labels": labels.get(name, index % 3)}
    labels = torch.randint(3 if task == "TokenClassification" else VOCAB, ids.shape)
    # Rows have all labels, one, none, or some.
    labels[: (0, len(ids) - 1, len(ids), 2)[index % 4]] = -100
    return row | {"labels": labels}


def _image_text_row(name, index):
    """Images differ in number, and in size where the model allows it. Some ranks and microbatches get none."""
    count = (1, 0, 0, 0, 2, 1, 0, 2)[index % 8]
    images, sizes = {}, [4] * count
    if count and name.startswith("qwen"):
        grids = torch.tensor([[1, 4, 2], [1, 2, 6], [1, 4, 4]]).roll(index, 0)[:count]
        sizes = (grids.prod(dim=1) // 4).tolist()
        images = {"pixel_values": torch.randn(4 * sum(sizes), 24), "image_grid_thw": grids}
    elif count and name == "smolvlm":
        seen = torch.ones(1, count, 8, 8, dtype=torch.long)
        seen[0, 0, 6:] = 0
        images = {"pixel_values": torch.randn(1, count, 3, 8, 8), "pixel_attention_mask": seen}
    elif count:
        images = {"pixel_values": torch.randn(count, 3, 8, 8)}
    ids = torch.cat([*(torch.cat([_words(1, 2), torch.full((size,), IMAGE)]) for size in sizes), _words(3, 8)])
    labels = ids.masked_fill(ids == IMAGE, -100)
    kinds = {"gemma3": "token_type_ids", "qwen3_vl": "mm_token_type_ids", "qwen3_5": "mm_token_type_ids"}
    marks = {kinds[name]: (ids == IMAGE).long()} if name in kinds else {}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels, **marks, **images}


def as_batch(name, row):
    """Of that one row."""
    has_its_dim = ("pixel", "image") if MODELS[name][0] == "ImageTextToText" else ()
    return {key: one if key.startswith(has_its_dim) else torch.as_tensor(one)[None] for key, one in row.items()}


def count_labels(name, row):
    labels = torch.as_tensor(row["labels"])
    return int((labels[1:] if MODELS[name][0] == "ImageTextToText" else labels).ne(-100).sum())


def train_plainly(name, model, batches, make_optimizer, clip_norm):
    """Each row runs alone and unpadded, through the model's own loss."""
    optimizer, steps = make_optimizer(model.train().parameters()), []
    used = set()
    for batch in batches:
        total, loss = sum(count_labels(name, row) for row in batch), 0.0
        for row in filter(lambda row: count_labels(name, row), batch):
            term = model(**as_batch(name, row)).loss * count_labels(name, row) / total
            loss += term.item()
            if term.requires_grad:
                term.backward()
        used |= {key for key, parameter in model.named_parameters() if parameter.grad is not None}
        trained = {key: parameter for key, parameter in model.named_parameters() if key in used}
        for parameter in trained.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        grads = {key: parameter.grad.clone() for key, parameter in trained.items()}
        norm = sum(grad.double().square().sum() for grad in grads.values()).sqrt()
        torch.nn.utils.clip_grads_with_norm_(trained.values(), clip_norm, norm.float())
        optimizer.step()
        optimizer.zero_grad()
        weights = {key: parameter.detach().clone() for key, parameter in model.named_parameters()}
        steps.append(Step(loss, norm.item(), grads, weights))
    return steps
