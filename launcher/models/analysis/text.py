"""A `ModelPlan` in words, for `launch plan --cuts`. Layers that are cut alike share a line."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from launcher.shards.heads import Section
from launcher.shards.model_plan import ModelPlan

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def describe_model_plan(plan: ModelPlan) -> str:
    region = plan.region
    parts = {
        "Split by tensor parallelism": _collapsed(_splits(plan)),
        "Split only because model.plan.styles says so; `launch verify` judges it": _collapsed(plan.overruled.items()),
        "Spread over the ranks by a plugin": _collapsed((name, "") for name in _apart(plan)),
        "Whole on every tensor-parallel rank": _collapsed(plan.whole.items()),
        "Styles that cannot be followed": _collapsed(plan.unmet_styles.items()),
        "Sequence parallelism": [f"from {region.begin} to {region.end}"] if region else [],
        "Split along their input's last dim": _collapsed((name or "the model", "") for name in plan.spatial),
        "Run on each document alone, where rows are packed or split": _collapsed(_mixers(plan)),
        "Carried by a pipeline beside the hidden state": _collapsed(_carried(plan)),
        "No pipeline stages": [plan.no_stages] if plan.no_stages else [],
        "Gathered as one unit by sharding": _collapsed((unit, "") for unit in plan.units),
    }
    return "\n\n".join("\n  ".join([f"{title}:", *lines]) for title, lines in parts.items() if lines)


def _splits(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    for name, cut in plan.tensors.items():
        if "sections" in cut:
            yield name, f"dim {cut['dim']} in {' + '.join(map(_slices, cut['sections']))}"
        elif cut.get("first_rank_only"):
            yield name, "on the first rank only"
        elif cut.get("in_block"):
            yield name, "whole, with its gradient summed"


def _apart(plan: ModelPlan) -> list[str]:
    return [name for name, cut in plan.tensors.items() if cut.get("apart") and not cut.get("buffer")]


def _mixers(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    for mixer in plan.mixers:
        yield mixer.name, "in shares of its heads" if mixer.is_block else "with all its heads on each rank"


def _carried(plan: ModelPlan) -> Iterator[tuple[str, str]]:
    for one in plan.carried:
        what = "its result" if one.argument is None else f"{one.argument}[{one.key!r}]"
        place = "" if one.index is None else f"[{one.index}]"
        reach = "the next layer" if one.needed_until == one.made_at + 1 else f"layer {one.needed_until}"
        yield one.module, f"{what}{place}, {one.width} numbers a token, as far as {reach}"


def _slices(section: Section) -> str:
    slices = f"{section['units']} slices of {section['width']}"
    return f"{slices} that follow {section['queries']} query heads" if "queries" in section else slices


def _collapsed(entries: Iterable[tuple[str, str]]) -> list[str]:
    """`name: text` for each entry, with the numbers of the layers that have the same as in `layers.{0-3,5}.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name, text in entries:
        found = _LAYER_NUMBER.search(name)
        if found is None:
            numbers[name, text] = []
            continue
        layer = name[: found.end()]
        general = f"{name[: found.start()]}*"
        key = (general + name[found.end() :], text.replace(layer, general))
        numbers.setdefault(key, []).append(int(found[0]))
    lines = [(name.replace("*", _runs(layers)), text) for (name, text), layers in numbers.items()]
    return [f"{name}: {text}" if text else name for name, text in lines]


def _runs(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    listed = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{listed}}}" if len(numbers) > 1 else listed
