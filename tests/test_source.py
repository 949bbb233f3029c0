"""Rules of the design that no linter knows."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import launcher
from launcher import toolkit
from launcher.toolkit import runtime

ROOT = Path(__file__).parents[1]
CORE, PLUGINS = (sorted((ROOT / folder).rglob("*.py")) for folder in ("launcher", "plugins"))
AXES = "dp|mp|pp|sharding|sep|cp|ep|moe_sharding|cp_sharding|dp_sep|sequence_parallel|sharding_stage"
# The commands' help has examples, and one format of foreign checkpoints is DeepSpeed's.
MAY_NAME_AXES = ("config", "topology", "compat", "cli", "checkpoint/foreign")


def nodes_of(paths):
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            yield f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}", node


def names_a_strategy(node):
    if isinstance(node, ast.Attribute):
        return re.fullmatch(AXES, node.attr)
    if isinstance(node, ast.keyword):
        return re.fullmatch(AXES, node.arg or "") and node.arg != "sep"  # That is print's.
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return re.fullmatch(f"{AXES}|deepspeed", node.value) or re.search(rf"\bparallel\.({AXES})\b", node.value)
    return False


def test_the_core_names_no_axis_and_no_engine():
    paths = [path for path in CORE if not str(path.relative_to(ROOT / "launcher")).startswith(MAY_NAME_AXES)]
    assert [place for place, node in nodes_of(paths) if names_a_strategy(node)] == []
    assert any(names_a_strategy(node) for _, node in nodes_of(PLUGINS))


def test_built_in_plugins_import_only_what_any_plugin_may():
    public = {module.__name__: module.__all__ for module in (launcher, toolkit, runtime)}
    imports = [
        (place, getattr(node, "module", None) or alias.name, alias.name)
        for place, node in nodes_of(PLUGINS)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    ours = [one for one in imports if one[1].startswith("launcher") and not one[1].startswith("launcher.compat")]
    assert ours and [one for one in ours if one[2] not in public.get(one[1], ())] == []
    assert {name for _, _, name in ours} >= {*toolkit.__all__, *runtime.__all__}


def test_the_plugins_cuts_and_costs_need_no_torch():
    check = (
        "import sys; from launcher.plugin import installed_plugins as load; load(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for place, node in nodes_of(CORE + PLUGINS):
        if isinstance(node, ast.ClassDef):
            places[node.name.lstrip("_")].append(place)
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def is_condition(node):
    is_cast = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "bool"
    return is_cast or isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)


def multiplies_by_a_condition(node):
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    return is_condition(node.left) or is_condition(node.right)


def test_nothing_is_multiplied_by_a_condition():
    samples = ['["x"] * (a > 1)', '"x" * bool(a)', "(not a) * 3"]
    assert all(multiplies_by_a_condition(ast.parse(sample).body[0].value) for sample in samples)
    assert [place for place, node in nodes_of(CORE + PLUGINS) if multiplies_by_a_condition(node)] == []
