"""The subsets and splits that a downloaded hub dataset declares at the top of its README.md.

`datasets` reads these too, but every rank looks for its files, and importing that library takes seconds.
"""

import glob
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from launcher.data.rows import as_list


class Subset(NamedTuple):
    splits: dict[str | None, list[Path]]
    """The files of each. Under None are those whose split only their names tell."""
    is_default: bool


def declared_subsets(folder: Path, files: list[Path]) -> dict[str, Subset]:
    """Those of which some of `files` were downloaded."""
    subsets, present = {}, set(files)
    for config in _configs(folder / "README.md"):
        root = folder / str(config.get("data_dir") or "")
        patterns = _patterns(config.get("data_files") or "**")
        splits = {split: sorted(present & _matches(root, globs)) for split, globs in patterns.items()}
        if any(splits.values()):
            name = str(config.get("config_name", "default"))
            subsets[name] = Subset(splits, bool(config.get("default")) or name == "default")
    return subsets


def _configs(card: Path) -> list[dict[str, Any]]:
    """Empty for a README that is no dataset card."""
    try:
        before, header, _ = card.read_text(encoding="utf-8-sig").replace("---", "\n---", 1).split("\n---", 2)
        declared = None if before.strip() else yaml.load(header, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return []
    configs = declared.get("configs") if isinstance(declared, dict) else None
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []


def _patterns(data_files: Any) -> dict[str | None, list[Any]]:
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    patterns: dict[str | None, list[Any]] = {}
    for entry in as_list(data_files):
        split, paths = (str(entry.get("split")), entry.get("path")) if isinstance(entry, dict) else (None, entry)
        patterns.setdefault(split, []).extend(as_list(paths))
    return patterns


def _matches(root: Path, patterns: list[Any]) -> set[Path]:
    found = (glob.glob(str(pattern), root_dir=root, recursive=True) for pattern in patterns)  # noqa: PTH207
    return {root / name for names in found for name in names}
