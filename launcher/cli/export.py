"""`launch export`: write a checkpoint as a Hugging Face or DCP folder."""

from argparse import ArgumentParser

from launcher.checkpoint import open_checkpoint
from launcher.checkpoint.dtypes import BY_NAME
from launcher.checkpoint.export_options import ExportOptions
from launcher.checkpoint.exporting import export
from launcher.cli.streaming import add_output_flags, destination, folder, streaming, warn

_DTYPES = ("fp32", "bf16", "fp16", "float32", "bfloat16", "float16")


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch export",
        description="Write a checkpoint as a folder for from_pretrained, or for torch.distributed.checkpoint.load.",
        epilog="example: launch export runs/a my-model --dtype bf16",
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=folder, metavar="CHECKPOINT", help="a checkpoint, or a run folder")
    parser.add_argument(
        "--format",
        choices=("hf", "peft", "dcp"),
        default="hf",
        help="peft: a LoRA run's adapters, which hf merges (default: hf)",
    )
    parser.add_argument(
        "--dtype",
        choices=_DTYPES,
        metavar="{fp32,bf16,fp16}",
        help="of the weights (default: as saved; frozen ones as in the base model)",
    )
    parser.add_argument("--tokenizer", metavar="ID_OR_FOLDER", help="for hf and peft (default: the run's)")
    parser.add_argument(
        "--source", metavar="ID_OR_FOLDER", help="for hf and peft: the run's base model, if it has moved"
    )
    parser.add_argument("--no-check", action="store_true", help="do not load the result and compare its logits")
    parser.add_argument("--weights-only", action="store_true", help="neither verify nor write the optimizer's state")
    add_output_flags(parser)
    flags = parser.parse_args(argv)

    source = open_checkpoint(flags.checkpoint, warn)
    dtype = flags.dtype and BY_NAME[flags.dtype]
    is_limited = any(word.startswith("--max-memory") for word in argv)
    most_memory = flags.max_memory if is_limited else None
    options = ExportOptions(dtype, flags.tokenizer, flags.source, not flags.no_check, most_memory)
    with streaming("Exporting", flags.max_memory) as stream:
        said = export(source, destination(flags), stream, options, flags.format, flags.weights_only, warn)
    print(f"Wrote step {source.step} to {flags.dest}", *said, sep="\n")
    return 0
