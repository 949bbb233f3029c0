"""`launch import`: turn another system's checkpoint into one of ours."""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from launcher.checkpoint import open_checkpoint
from launcher.checkpoint.foreign import read_source
from launcher.checkpoint.importing import import_checkpoint
from launcher.checkpoint.rules import read_rules
from launcher.cli.streaming import add_output_flags, destination, folder, streaming, warn
from launcher.config import compose
from launcher.config.schema.model import ModelConfig
from launcher.tables import format_size


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch import",
        usage="%(prog)s SOURCE DEST [model=...] [--map RULES.yaml] [--weights-only] [--overwrite] [--max-memory SIZE]",
        description="Read a Hugging Face, DCP, DeepSpeed ZeRO or PaddlePaddle checkpoint. The tensors are checked "
        "against the model that the overrides name, or else that of a config.json in SOURCE.",
        epilog="example: launch import ds_run imported model=llama3_8b",
        allow_abbrev=False,
    )
    parser.add_argument("source", type=folder, metavar="SOURCE", help="the other system's folder, or a file of weights")
    parser.add_argument("--map", type=folder, metavar="RULES.yaml", help="rename, join, split, cast or drop tensors")
    parser.add_argument("--weights-only", action="store_true", help="leave out the optimizer's state and the step")
    add_output_flags(parser)
    flags, overrides = parser.parse_known_args(argv)

    rules = read_rules(flags.map) if flags.map else None
    model = _model(flags.source, overrides)
    source = read_source(flags.source, flags.weights_only)
    with streaming("Importing", flags.max_memory) as stream:
        import_checkpoint(flags.source, source, destination(flags), stream, rules, model)
    for note in source.notes:
        warn(note)
    result = open_checkpoint(flags.dest)
    state = ", ".join(sorted(result.optimizer_slots)) or "no optimizer state"
    size = format_size(sum(result.file_sizes.values()))
    print(f"Read a {source.kind} checkpoint at step {result.step}: {len(result.weights)} tensors, {state}, {size}")
    print(f"Start from it with checkpoint.resume={flags.dest}")
    return 0


def _model(source: Path, overrides: list[str]) -> ModelConfig | None:
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    if keys & {"model", "model.path", "model.type"} or not (source / "config.json").is_file():
        return compose(overrides).model if overrides else None
    return replace(compose(["model=hf", "model.path=SOURCE", *overrides]).model, path=str(source))
