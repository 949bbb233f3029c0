"""Read YAML as people save it and mean it, and write the frozen config."""

import codecs
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from launcher.config.keys import schema_keys
from launcher.config.limits import MOST_DEPTH, MOST_VALUES
from launcher.config.nccl import given
from launcher.config.schema import Config
from launcher.config.schema.nccl import PADDLE_SPELLINGS
from launcher.config.values import build_config
from launcher.errors import Problem, RequestError, first_line, refuse

_MOST_BYTES = 2 << 20
_TAG = "tag:yaml.org,2002:"
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
# No-break spaces, as a web page gives them, in the indentation or after a key.
_PASTED_SPACES = re.compile(r"^[ \xa0-]*(?:[\w.]+:[ \xa0]+)?", re.MULTILINE)


def freeze(config: Config, path: Path | str) -> None:
    """Write `config` to `path`, whole or not at all."""
    tree = asdict(config) | {"nccl": {group: given(settings) for group, settings in config.nccl.items()}}
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        draft.write_text(yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True), encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def thaw(path: Path | str) -> Config:
    """The config that `freeze` wrote. Nothing in it is interpolated again."""
    problems: list[Problem] = []
    config = build_config(parse_yaml(read_text(Path(path)), Path(path)), problems)
    refuse(Problem(f"{path}: {problem.key}", problem.cause, problem.fix) for problem in problems)
    return config


def read_text(path: Path) -> str:
    """The file's text, from UTF-8 or UTF-16, without a byte-order mark and with plain line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise RequestError(Problem(str(path), f"cannot be read: {error.strerror}", "check the path")) from None
    if len(raw) > _MOST_BYTES:
        cause = f"is larger than the limit of {_MOST_BYTES >> 20} MiB"
        raise RequestError(Problem(str(path), cause, "keep large data in a file of its own, and name that"))
    encoding = "utf-8-sig"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-le" if raw[0] else "utf-16-be"
    try:
        return re.sub(r"\r\n?", "\n", raw.decode(encoding))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RequestError(Problem(f"{path}:{line}", "is not UTF-8 text", "save the file as UTF-8")) from None


def parse_yaml(text: str, path: Path) -> dict[Any, Any]:
    """The mapping in `text`, which came from `path`."""
    try:
        tree = _load(text, path)
    except RecursionError:
        raise RequestError(_too_deep(str(path))) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        where = f"{path}:{mark.line + 1}" if mark else str(path)
        fix = "write `key: value` lines, indent with spaces, and quote a value that holds any of : # [ { *"
        raise RequestError(Problem(where, f"is not valid YAML: {cause}", fix)) from None
    if not isinstance(tree, dict | None):
        fix = "write `key: value` lines, with a space after the colon"
        raise RequestError(Problem(str(path), "holds no keys", fix))
    return tree or {}


def _load(text: str, path: Path) -> Any:
    loader = _Loader(_untab(_PASTED_SPACES.sub(lambda start: start[0].replace("\xa0", " "), text), path))
    root = loader.get_single_node()
    if root is None:
        return None
    _check_size(root, path)
    _retag(root, path, free=False)
    return loader.construct_document(root)


def _check_size(root: yaml.Node, path: Path) -> None:
    """An alias counts each time that it is used, as it does when the config is built."""
    waiting: list[tuple[yaml.Node, tuple[yaml.Node, ...]]] = [(root, ())]
    count = 0
    while waiting:
        node, parents = waiting.pop()
        if node in parents:
            raise RequestError(Problem(str(path), "refers to itself", "move the `*alias` out of its `&anchor`"))
        if len(parents) > MOST_DEPTH:
            raise RequestError(_too_deep(f"{path}:{node.start_mark.line + 1}"))
        inside = [] if isinstance(node, yaml.ScalarNode) else node.value
        if (count := count + len(inside)) > MOST_VALUES:
            cause = f"has more than the limit of {MOST_VALUES:,} values, with each `*alias` spelt out"
            raise RequestError(Problem(str(path), cause, "keep large data in a file of its own, and name that"))
        children = [child for pair in inside for child in pair] if isinstance(node, yaml.MappingNode) else inside
        waiting += [(child, (*parents, node)) for child in children]


def _too_deep(where: str) -> Problem:
    return Problem(where, f"is nested deeper than the limit of {MOST_DEPTH}", "flatten it")


def _untab(text: str, path: Path) -> str:
    """YAML forbids tabs as indentation. They are clear enough unless spaces indent too."""
    lines = text.split("\n")
    indents = {n: line[: -len(line.lstrip())] for n, line in enumerate(lines, 1) if line.strip()[:1] not in ("", "#")}
    tabbed = [n for n, indent in indents.items() if "\t" in indent]
    if tabbed and any(indent.startswith(" ") for indent in indents.values()):
        cause = "is indented with a tab, and the file is also indented with spaces"
        raise RequestError(Problem(f"{path}:{tabbed[0]}", cause, "indent with spaces only"))
    blank_tabs = re.compile(r"^\s+|(?<=[:-])\t\s*|\s+(?=#|$)")
    return "\n".join(blank_tabs.sub(lambda blank: blank[0].replace("\t", "    "), line) for line in lines)


def _retag(node: yaml.Node, path: Path, free: bool) -> None:
    """Keep the text of text keys as written, and refuse a key that is set twice."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _retag(item, path, free)
    if not isinstance(node, yaml.MappingNode):
        return
    # A file does not know its section, so keys go by their last part. Where two of those differ in being text,
    # as with `dropout`, the text key takes only words that YAML reads as text anyway.
    texts = {key.field.name for key in schema_keys().values() if key.is_text} | set(PADDLE_SPELLINGS)
    texts -= {key.field.name for key in schema_keys().values() if not key.is_text}
    frees = {key.field.name for key in schema_keys().values() if key.is_free}
    seen = set()
    for key, value in node.value:
        name = str(key.value)
        if name in seen and name != "<<":
            raise RequestError(Problem(f"{path}:{key.start_mark.line + 1}", f"{name} is set twice", "keep one"))
        seen.add(name)
        if not free and name.rpartition(".")[2] in texts and isinstance(value, yaml.ScalarNode):
            value.tag = value.tag if value.tag == _TAG + "null" else _TAG + "str"
        if not free and (slurm := re.search(r"(?:^|\.)(?:sbatch|srun)(\.[^.]+)?$", name)):
            options = [option for _, option in value.value] if isinstance(value, yaml.MappingNode) else []
            for option in [value] if slurm[1] else options:
                if isinstance(option, yaml.ScalarNode) and option.tag != _TAG + "null":
                    option.tag = _TAG + "str"
        _retag(value, path, free or name.rpartition(".")[2] in frees)


class _Loader(yaml.SafeLoader):
    """Numbers as in YAML 1.2: `1e-4` is one, `010` is ten, and `12:00:00` and dates are text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if ":" in value or tag in (_TAG + "timestamp", _TAG + "value"):
            return _TAG + "str"
        return _TAG + "float" if _SCIENTIFIC.match(value) else tag

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.lstrip("+-").isdigit() else self.construct_yaml_int(node)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e3`, which `_Loader` would read as a number."""


_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)
_Dumper.add_implicit_resolver(_TAG + "float", _SCIENTIFIC, list("-+.0123456789"))
