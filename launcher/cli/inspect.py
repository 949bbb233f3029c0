"""`launch inspect`: show a checkpoint, verify its checksums, and compare it with another."""

import json
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.checkpoint import Checkpoint, open_checkpoint
from launcher.checkpoint.compare import compare
from launcher.checkpoint.folders import candidates
from launcher.checkpoint.manifest import read_manifest
from launcher.cli.streaming import folder, streaming, warn
from launcher.errors import Problem, collect, refuse
from launcher.tables import format_size
from launcher.topology import Degrees

_SHOWN = 12


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch inspect",
        description="Show a checkpoint's step, layout and tensors, and verify its checksums. Given two, compare them.",
        epilog="exit status: 0 sound (and equal), 1 the two differ, 2 damaged",
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=folder, metavar="CHECKPOINT", help="a checkpoint, or a run folder")
    parser.add_argument("other", type=folder, nargs="?", metavar="OTHER", help="a second one, of any layout")
    parser.add_argument("--tolerance", type=float, default=0.0, help="the absolute difference that counts as equal")
    parser.add_argument("--quick", action="store_true", help="check the manifest and file lengths, and no checksums")
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print one JSON document, with every tensor")
    flags = parser.parse_intermixed_args(argv)

    problems: list[Problem] = []
    report: dict[str, Any] = {"step": None, "format_version": None, "degrees": None}
    with collect(problems), streaming("Verifying") as stream:
        checkpoints = [_open(path) for path in (flags.checkpoint, flags.other) if path]
        report = _describe(checkpoints[0]) | {"checksums_read": not flags.quick}
        for checkpoint in checkpoints:
            checkpoint.check_files()
            stream.verify([] if flags.quick else checkpoint.blobs())
        if flags.other:
            found = compare(checkpoints[0], checkpoints[1], stream)
            equal = not found.mismatches and max(found.differences.values(), default=0) <= flags.tolerance
            report["comparison"] = {"other": str(checkpoints[1].path), "equal": equal, **asdict(found)}
    report |= {"ok": not problems, "problems": [asdict(problem) for problem in problems]}
    if flags.json:
        print(json.dumps(report))
    elif "path" in report:
        print("\n".join(_lines(report, None if flags.all else _SHOWN)), flush=True)
    refuse(problems)
    return 0 if report.get("comparison", {}).get("equal", True) else 1


def _open(path: Path) -> Checkpoint:
    """A lone checkpoint is described even if its files are damaged."""
    found = candidates(path)
    return read_manifest(found[0]) if len(found) == 1 else open_checkpoint(path, warn)


def _describe(checkpoint: Checkpoint) -> dict[str, Any]:
    metadata = checkpoint.metadata
    nbytes: Counter[str] = Counter()
    for key, tensor in checkpoint.tensors.items():
        nbytes[key.slot] += tensor.nbytes
    return {
        "path": str(checkpoint.path),
        "step": checkpoint.step,
        "format_version": checkpoint.format_version,
        "degrees": metadata.degrees,
        "counters": metadata.counters,
        "model_type": metadata.hf_config.get("model_type"),
        "imported_from": metadata.imported_from or None,
        "fresh": metadata.fresh,
        "elements": sum(tensor.numel for tensor in checkpoint.weights.values()),
        "bytes": dict(nbytes),
        "files": {path.name: size for path, size in checkpoint.file_sizes.items()},
        "tensors": {
            name: {"dtype": tensor.dtype, "shape": tensor.shape, "chunks": len(tensor.parts)}
            for name, tensor in checkpoint.weights.items()
        },
    }


def _lines(report: dict[str, Any], most: int | None) -> Iterator[str]:
    counters = ", ".join(f"{name} {value}" for name, value in report["counters"].items() if name != "step")
    slots = ", ".join(f"{slot} {format_size(nbytes)}" for slot, nbytes in report["bytes"].items())
    sound = "all checksums match" if report["checksums_read"] else "all files have their length; no checksum was read"
    facts = {
        "checkpoint": f"{report['path']} (format {report['format_version']})",
        "source": report["imported_from"],
        "step": f"{report['step']} ({counters})" if counters else str(report["step"]),
        "layout": Degrees(**report["degrees"]),
        "model": f"{report['model_type'] or 'unknown'}, {report['elements']:,} elements",
        "left anew": ", ".join(report["fresh"]),
        "size": f"{format_size(sum(report['files'].values()))} in {len(report['files'])} file(s): {slots}",
        "integrity": sound if report["ok"] else "DAMAGED",
    }
    yield from (f"{label:<12}{value}" for label, value in facts.items() if value)
    width = max(map(len, report["tensors"]), default=0)
    if comparison := report.get("comparison"):
        yield f"\n{'equal to' if comparison['equal'] else 'differs from'} {comparison['other']}"
        largest_first = sorted(comparison["differences"].items(), key=lambda item: -item[1])
        rows = [*comparison["mismatches"], *(f"{name} differs by up to {by:.3g}" for name, by in largest_first)]
    else:
        yield f"\n{len(report['tensors'])} tensors"
        rows = [
            f"{name:<{width}}  {t['dtype']:<5}{list(t['shape'])!s:<20} {t['chunks']} chunk(s)"
            for name, t in report["tensors"].items()
        ]
    yield from (f"  {row}" for row in rows[:most])
    if most and len(rows) > most:
        yield f"  and {len(rows) - most} more (--all lists them)"
