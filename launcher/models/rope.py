"""Changes to a config's rotary settings, which have two spellings.

transformers 5 keeps them all in `rope_parameters`. Older files and model cards write `rope_theta` and `rope_scaling`.
Given both, transformers takes one and drops the other without a word.
"""

from typing import Any

from launcher.errors import Problem, RequestError

# These describe the model's own rotation, whatever scaling is put on it.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_one_rope(values: dict[str, Any], stored: dict[str, Any], changes: dict[str, Any], key: str) -> dict[str, Any]:
    """`values` are `stored` with `changes` on top, and `key` is where they lie in our config."""
    rope = values.get("rope_parameters")
    if not isinstance(rope, dict) or not changes.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
        return values
    if kinds := [kind for kind, value in rope.items() if isinstance(value, dict)]:
        if "rope_theta" in changes:
            cause = f"this model has one for each kind of layer: {', '.join(kinds)}"
            raise RequestError(Problem(f"{key}.rope_theta", cause, f"set {key}.rope_parameters.{kinds[0]}.rope_theta"))
        is_stale = "rope_parameters" in stored and "rope_scaling" not in changes
        return _without(values, "rope_scaling") if is_stale else values

    if "rope_parameters" not in stored:
        rope = (stored.get("rope_scaling") or {}) | rope
    if "rope_scaling" in changes:
        scaling = changes["rope_scaling"] or {"rope_type": "default"}
        if scaling.keys() & {"rope_type", "type"}:
            rope = {name: value for name, value in rope.items() if name in _UNSCALED}
        rope = rope | scaling
    if "rope_theta" in changes:
        rope = rope | {"rope_theta": changes["rope_theta"]}
        values = _without(values, "rope_theta")
    return _without(values, "rope_scaling") | {"rope_parameters": rope}


def _without(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}
