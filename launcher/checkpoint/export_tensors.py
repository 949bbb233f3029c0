"""An export's tensors: under the names and in the shapes of the source folder, or else those of `save_pretrained`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from launcher.checkpoint.dtypes import is_float
from launcher.checkpoint.lazy import LazyTensor
from launcher.checkpoint.published.folder import PretrainedFolder
from launcher.checkpoint.published.matching import Match, Target
from launcher.checkpoint.published.tracing import SliceMapping, Tracer, Untraceable, gathered
from launcher.checkpoint.published.weights import matched_tensor
from launcher.checkpoint.stream import Stream
from launcher.checkpoint.tiling import slabs
from launcher.compat.transformers_files import revert_weight_conversion
from launcher.models.blueprint import Blueprint
from launcher.shards import Box

Tensors = dict[str, LazyTensor]
_SLAB_ELEMENTS = 1 << 17


def as_they_went_in(
    weights: Tensors, untrained: Collection[str], target: Target, match: Match, saved: Tensors, stream: Stream
) -> Tensors:
    """The source's own bits for each untrained weight, which a run may have rounded to 16 bits or widened to 32.

    One that is no rounding of the source's is left out: it came from a checkpoint, or the model has changed it.
    """
    originals = {}
    for name in untrained:
        if found := match.names_of(name, target):
            original = matched_tensor(found[0], target, match, saved)
            if _is_rounding(weights[name], original, stream):
                originals[name] = original
    return originals


def _is_rounding(held: LazyTensor, original: LazyTensor, stream: Stream) -> bool:
    if not (is_float(held.dtype) and is_float(original.dtype)):
        return False
    # A run that was resumed on another layout may hold rounded values in fp32.
    for narrowest in dict.fromkeys((held.dtype, "BF16", "F16")):
        rounded = original.cast(narrowest).cast(held.dtype)
        try:
            boxes = slabs(Box.whole(held.shape), _SLAB_ELEMENTS)
            if all((stream.read("", held.window(box)) == rounded.window(box).read()).all() for box in boxes):
                return True
        except OverflowError:
            continue
    return False


def as_in_source(weights: Tensors, target: Target, match: Match, saved: Tensors) -> Tensors:
    """The saved tensors that the model was loaded from, with the model's weights in their places."""
    places: dict[str, list[SliceMapping]] = defaultdict(list)
    tensors = {}
    for found_as, found_at in match.places.items():
        name = target.aliases.get(found_as, found_as)
        if found_as in match.grown:
            tensors[found_at[0].source] = weights[name]
            continue
        for place in found_at:
            places[place.source].append(place.reversed(name))
    for source, its_places in places.items():
        tensors[source] = _laid_over(saved[source], gathered(saved[source].shape, its_places, weights))
    return {name: tensors[name] for name in saved if name in tensors}


def _laid_over(original: LazyTensor, trained: LazyTensor) -> LazyTensor:
    """What the model did not load of a tensor, such as rows of padding, stays as it was."""
    if sum(part.box.numel for part in trained.parts) == trained.numel:
        return trained
    gaps = [Box.whole(original.shape)]
    for part in trained.parts:
        gaps = [rest for gap in gaps for rest in _without(gap, part.box)]
    kept = original.cast(trained.dtype)
    return replace(trained, parts=(*trained.parts, *(p for gap in gaps for p in kept.window(gap).placed(gap.offset))))


def _without(box: Box, hole: Box) -> Iterator[Box]:
    common = box.intersect(hole)
    if common is None:
        yield box
        return
    for dim in range(len(box.size)):
        for span in (range(box.offset[dim], common.offset[dim]), range(common.end[dim], box.end[dim])):
            if span:
                yield box.along(dim, span)
        box = box.along(dim, range(common.offset[dim], common.end[dim]))


def carried(saved: PretrainedFolder, names: Collection[str], dtype: str | None) -> Tensors:
    """Tensors that the run never loaded. Those that a 16-bit model stores in fp32 stay in fp32."""
    is_narrow = max(saved.stored.values(), key=lambda tensor: tensor.numel).dtype != "F32"
    kept_wide = {name for name, tensor in saved.stored.items() if is_narrow and tensor.dtype == "F32"}
    tensors = {name: saved.tensors[name] for name in names}
    for name, tensor in tensors.items():
        if dtype and is_float(tensor.dtype) and name not in kept_wide:
            tensors[name] = tensor.cast(dtype)
    return tensors


def as_save_pretrained(weights: Mapping[str, LazyTensor], blueprint: Blueprint) -> Tensors:
    """Where the conversion cannot be followed, the model's own names stay, which `from_pretrained` reads too."""
    tracer = Tracer()
    blanks = {name: tracer.blank(name, tensor.shape) for name, tensor in weights.items()}
    try:
        with tracer:
            converted = revert_weight_conversion(blueprint.model, blanks)
        return {name: gathered(tensor.shape, tracer.places(tensor), weights) for name, tensor in converted.items()}
    except Untraceable:
        return dict(weights)
