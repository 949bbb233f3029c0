"""Splitting the inner width of stacked experts."""

from typing import Any

import torch

from launcher.compat.torch import is_hooked
from launcher.compat.transformers import apply_gate
from launcher.models.analysis.low_rank_probe import agree, noise
from launcher.shards.heads import Section, share_of_sections, total_width
from launcher.shards.model_plan import Cut

# Grouped matmuls need rows that start at multiples of 16 bytes.
EXPERT_ALIGNMENT = 8


def expert_cuts(experts: Any) -> dict[str, Cut] | str:
    """By the names in the module; or else why it cannot be split."""
    up, names = "gate_up_proj" if experts.has_gate else "up_proj", dict(experts.named_parameters())
    expected = [up, "down_proj", *([f"{up}_bias", "down_proj_bias"] if experts.has_bias else [])]
    if any(map(is_hooked, experts.modules())):
        return "a hook would see one rank's term of a sum"
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if set(names) != set(expected):
        return f"its weights are {', '.join(names)}, and not just {', '.join(expected)}"
    out_dim, in_dim = (2, 1) if experts.is_transposed else (1, 2)
    inner = experts.down_proj.shape[in_dim]
    width = 1 if inner % EXPERT_ALIGNMENT else EXPERT_ALIGNMENT
    down = Section(units=inner // width, width=width)
    sections = [down]
    if experts.has_gate:
        sections = [down, down] if experts.is_concatenated else [Section(units=down["units"], width=2 * width)]
    if down["units"] > 1 and not _activates_slices_alike(experts, sections, down):
        return "its activation gives other values on a rank's slice than that rank's part of the whole"
    cuts = {up: Cut(dim=out_dim, sections=sections), "down_proj": Cut(dim=in_dim, sections=[down])}
    if experts.has_bias:
        cuts |= {f"{up}_bias": Cut(dim=1, sections=sections), "down_proj_bias": Cut(first_rank_only=True)}
    return cuts


def _activates_slices_alike(experts: Any, sections: list[Section], down: Section) -> bool:
    def activate(hidden: torch.Tensor) -> torch.Tensor:
        return apply_gate(experts, hidden) if experts.has_gate else experts.act_fn(hidden)

    def last_part(its_sections: list[Section], tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor[:, span.start : span.stop] for span in share_of_sections(its_sections, 2, 1).spans], 1)

    hidden = noise(3, total_width(sections))
    try:
        return agree(activate(last_part(sections, hidden)), last_part([down], activate(hidden.clone())))
    except Exception:  # Most code that cannot work on a slice fails on its shape.
        return False
