"""Turn one of our checkpoints into another system's."""

from launcher.checkpoint.describe import listed
from launcher.checkpoint.destination import Destination
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.stream import Stream
from launcher.errors import Problem, RequestError


def export(
    source: Checkpoint,
    destination: Destination,
    stream: Stream,
    kind: str = "hf",
    dtype: str | None = None,
    tokenizer: str | None = None,
    weights_only: bool = False,
    warn: Warn = lambda _: None,
) -> None:
    """`kind` is `hf`, `peft` or `dcp`. Unless `weights_only`, damage anywhere in the source refuses the export."""
    if source.about.fresh:
        cause = f"it has no values yet for {listed(source.about.fresh)}"
        raise RequestError(Problem(str(source.path), cause, "train from it, and export that run"))
    with destination.writing(source.path) as folder:
        if kind == "hf":
            from launcher.checkpoint.export_hf import export_hf

            export_hf(source, folder, dtype, tokenizer, stream, warn)
        elif kind == "peft":
            from launcher.checkpoint.export_lora import export_adapter

            export_adapter(source, folder, dtype, stream)
        else:
            from launcher.checkpoint.export_dcp import export_dcp

            export_dcp(source, folder, dtype, weights_only, stream)
        if not weights_only:
            stream.verify(source.blobs())
