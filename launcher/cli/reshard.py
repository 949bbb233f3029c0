"""`launch reshard`: rewrite a checkpoint for another layout."""

from argparse import ArgumentParser

from launcher.checkpoint import open_checkpoint
from launcher.checkpoint.reshard import reshard
from launcher.cli.streaming import add_output_flags, destination, folder, streaming, warn
from launcher.config import compose
from launcher.tables import format_size
from launcher.topology import Degrees, resolve_degrees


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch reshard",
        usage="%(prog)s CHECKPOINT DEST [OVERRIDES] [--overwrite] [--max-memory SIZE]",
        description="Rewrite a checkpoint so that each rank of a layout reads its own file. Degrees not named are 1.",
        epilog="example: launch reshard runs/a runs/a-mp4 parallel.mp=4 parallel.pp=2",
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=folder, metavar="CHECKPOINT", help="a checkpoint, or a run folder")
    add_output_flags(parser)
    flags, overrides = parser.parse_known_args(argv)

    config = compose(overrides)
    source = open_checkpoint(flags.checkpoint, warn)
    with streaming("Resharding", flags.max_memory) as stream:
        reshard(source, destination(flags), config, stream)
    layouts = f"{Degrees(**source.metadata.degrees)} -> {resolve_degrees(config.parallel)}"
    print(f"Wrote step {source.step} to {flags.dest}: {layouts}, {format_size(sum(source.file_sizes.values()))}")
    return 0
