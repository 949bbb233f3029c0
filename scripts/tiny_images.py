"""Rows with images for a tiny model of any image-text type, found by trying the forms that processors give."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from launcher.config import compose
from launcher.data import open_dataset
from launcher.data.task import with_task
from launcher.topology import resolve_topology
from launcher.training.blueprints import blueprint_of
from launcher.training.row_checks import check_rows, checked_rows
from launcher.verification.trial import Trial
from scripts.many_trials import check_model
from scripts.tiny_models import VOCAB, WIDTH, published_model

IMAGE = VOCAB - 3
Row = dict[str, Tensor]

_PATCHES_A_SIDE = 4
_MOST_IMAGE_TOKENS = 80
_TOWER = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 2, "head_dim": 16}
_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 8}
_MERGED = {"insert_layer_id": 1, "vision_config.insert_layer_id": 1}
# Sizes that no pattern gives.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "gemma4": {"vision_config": _TOWER},
    "gemma4_unified": {"vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}},
    "glm5_next": {"text_config.index_kpool": 2},
    "hunyuan_vl": {"text_config.rope_parameters.mrope_section": [2, 2, 2, 2]},
    "internvl": {"vision_config.image_size": [56, 56]},
    "janus": {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1, 1], "vq_config.num_embeddings": 8},
    "kimi_k25": {"projection_hidden_size": WIDTH},
    "llama4": {"vision_config.intermediate_size": 4 * WIDTH}
    | {f"vision_config.{key}": 32 for key in ("projector_input_dim", "projector_output_dim", "vision_output_dim")},
    "minicpm_ocr": _MERGED,
    "minicpmv4_6": _MERGED,
    "minicpmv4_7": _MERGED,
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH, "projector_hidden_size": 32},
    "qianfan_ocr": {"vision_config.image_size": [56, 56]},
}
_KINDS_OF_TOKEN = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


def image_values(model_type: str) -> dict[str, Any]:
    """On top of `tiny_values`: small images, and a token for them that is no other special token."""
    default = transformers.CONFIG_MAPPING[model_type]().to_dict()
    values: dict[str, Any] = {key: IMAGE for key in default if re.fullmatch("image_token_(id|index)", key)}
    tower = default.get("vision_config") or {}
    patch, size = tower.get("patch_size"), tower.get("image_size")
    if isinstance(patch, int) and isinstance(size, int | list | tuple):
        side = _PATCHES_A_SIDE * patch
        values["vision_config.image_size"] = side if isinstance(size, int) else [side, side]
        if "image_grid_pinpoints" in default:
            values["image_grid_pinpoints"] = [[side, 2 * side]]
    for key, value in tower.items():
        if re.search("indexes$", key) and isinstance(value, list | tuple) and value:
            values[f"vision_config.{key}"] = [1, 2]
    if isinstance(patch, int) and tower.get("window_size", 0) > 2 * patch:  # In pixels, not in patches.
        values["vision_config.window_size"] = 2 * patch
    values |= {key: 4 for key in default if key in ("mm_tokens_per_image", "num_query_tokens")}
    if isinstance(default.get("vision_feature_layers"), list | tuple):
        values["vision_feature_layers"] = [-2, 1]
    widths = {f"vision_config.{key}": WIDTH for key in tower if _feeds_text(key, tower, default)}
    return widths | values | _PARTICULAR.get(model_type, {})


def image_text_model(model_type: str) -> Any:
    return published_model(model_type, **image_values(model_type))


def rows_with_images(model: Any) -> list[Row]:
    """Four rows of the model's keyword arguments: with one image, none, two and one. Raises if no form fits."""
    faults = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for form in range(len(list(_forms(model, 1)))):
            try:
                rows = [_row(model, list(_forms(model, count))[form] if count else {}) for count in (1, 2, 1)]
            except Exception as error:  # A model's code may raise anything on images of another form.
                faults.append(f"{type(error).__name__}: {error}")
                continue
            text = _with_images(model, {}, 0)
            return [rows[0], text if _runs(model, text) else rows[0], *rows[1:]]
    raise ValueError(
        f"no form of images fits it: {'; '.join(dict.fromkeys(faults)) if faults else 'it has no vision_config'}"
    )


def image_trial(model_type: str, overrides: str, folder: Path) -> Trial:
    """One step on rows with and without images, for `many_trials.verify_all`. Raises what a launch would refuse."""
    weights, rows = folder / f"{model_type}_with_images", folder / f"{model_type}_rows.pt"
    if not rows.exists():
        model = image_text_model(model_type)
        made = rows_with_images(model)
        model.save_pretrained(weights)
        torch.save(made, rows)
    longest = max(len(row["input_ids"]) for row in saved_rows(str(rows)))
    common = f"model=hf model.path={weights} data._target_={__name__}.saved_rows data.args.path={rows} "
    common += f"data.seq_len={longest} data.shuffle=false train.steps=1 train.global_batch=4 optim=sgd optim.lr=0.5 "
    config = with_task(compose(f"{common} cluster.device=cpu cluster.timeout=300 {overrides}".split()))
    topology, blueprint = resolve_topology(config.parallel), blueprint_of(config)
    check_model(config, topology, blueprint)
    check_rows(config, blueprint, checked_rows(open_dataset(config, blueprint.vocab_size)))
    return Trial(config, topology, blueprint)


def saved_rows(path: str) -> list[Row]:
    return torch.load(path)


def _feeds_text(key: str, tower: dict[str, Any], default: dict[str, Any]) -> bool:
    width = (default.get("text_config") or {}).get("hidden_size")
    return key != "hidden_size" and "intermediate" not in key and bool(width) and tower[key] == width


def _forms(model: Any, count: int) -> Iterator[Row]:
    tower, names = getattr(model.config, "vision_config", None), inspect.signature(model.forward).parameters
    if tower is None:
        return
    patch = _first(getattr(tower, "patch_size", None) or 14)
    side = _first(getattr(tower, "image_size", None) or _PATCHES_A_SIDE * patch)
    sizes, patches = torch.tensor([[side, side]] * count), _PATCHES_A_SIDE**2
    grid = torch.tensor([[1, _PATCHES_A_SIDE, _PATCHES_A_SIDE]] * count)
    if "image_grid_thw" in names:
        more = {"image_merge_sizes": torch.full((count,), 2)} if "image_merge_sizes" in names else {}
        for frames in dict.fromkeys((getattr(tower, "temporal_patch_size", 2), 1)):
            yield {"pixel_values": torch.randn(count * patches, 3 * frames * patch**2), "image_grid_thw": grid, **more}
        yield {"pixel_values": torch.randn(count * patches, 3, patch, patch), "image_grid_thw": grid}
        yield {"pixel_values": torch.randn(count * patches, patch, patch, 3), "image_grid_thw": grid}
        return
    if "target_sizes" in names:
        yield {"pixel_values": torch.randn(1, 3, patch, count * patches * patch), "target_sizes": grid[:, 1:]}
    flat = torch.rand(count, patches, 3 * patch**2)
    if "spatial_shapes" in names:
        seen = torch.ones(count, patches, dtype=torch.long)
        yield {"pixel_values": flat, "spatial_shapes": grid[:, 1:], "pixel_attention_mask": seen}
    if "image_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(count, -1, -1)
        for width in (patch, getattr(tower, "model_patch_size", patch)):
            yield {"pixel_values": torch.rand(count, 36, 3 * width**2), "image_position_ids": places.clone()}
    name = "pixel_values_images" if "pixel_values_images" in names else "pixel_values"
    words = {"qformer_input_ids": torch.randint(6, 60, (count, 3))} if "qformer_input_ids" in names else {}
    yield {name: torch.randn(count, 3, side, side), **words}
    yield {name: torch.randn(1, count, 3, side, side)}
    yield {name: torch.randn(1, count, 3, side, side), "pixel_attention_mask": torch.ones(1, count, dtype=torch.bool)}
    if "image_sizes" in names:
        yield {name: torch.randn(count, 3, side, side), "image_sizes": sizes}
        yield {name: torch.randn(count, 3, 3, side, side), "image_sizes": sizes * torch.tensor([1, 2])}


def _first(size: Any) -> int:
    return size if isinstance(size, int) else size[0]


def _row(model: Any, images: Row) -> Row:
    """With as many image tokens as the model makes features, which its own check of their number tells."""
    count = len(images.get("image_grid_thw", torch.zeros(1)))
    guesses = [_features(model, images), *range(count, _MOST_IMAGE_TOKENS, count)]
    for tokens in filter(None, guesses):
        row = _with_images(model, images, tokens)
        try:
            _loss(model, row)
        except Exception as error:
            if not re.search("match|number of", str(error)) or "token" not in str(error):
                raise
        else:
            return row
    raise ValueError("no number of image tokens fits its features")


def _features(model: Any, images: Row) -> int | None:
    try:
        with torch.no_grad():
            features = model.get_image_features(**images, return_dict=True).pooler_output
        parts = [features] if isinstance(features, Tensor) else features
        return sum(part.numel() // part.shape[-1] for part in parts)
    except Exception:
        return None


def _with_images(model: Any, images: Row, tokens: int) -> Row:
    count = len(images.get("image_grid_thw", torch.zeros(1)))
    word = getattr(model.config, "image_token_id", IMAGE)
    stretches = [(torch.randint(6, 60, (2,)), torch.full((tokens // count,), word)) for _ in range(count)]
    ids = torch.cat([*(part for stretch in stretches for part in stretch), torch.randint(6, 60, (5,))])
    names = inspect.signature(model.forward).parameters
    kinds = {name: (ids == word).long() for name in _KINDS_OF_TOKEN if name in names}
    return {"input_ids": ids, "labels": ids.masked_fill(ids == word, -100), **kinds, **images}


@torch.no_grad()
def _loss(model: Any, row: Row) -> Tensor:
    by_token = ("input_ids", "labels", *_KINDS_OF_TOKEN)
    loss = model(**{name: one[None] if name in by_token else one for name, one in row.items()}, use_cache=False).loss
    if not loss.isfinite():
        raise ValueError("its loss is not finite")
    return loss


def _runs(model: Any, row: Row) -> bool:
    try:
        _loss(model, row)
    except Exception:
        return False
    return True
