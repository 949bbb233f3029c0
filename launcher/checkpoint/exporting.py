"""Turn one of our checkpoints into another system's."""

from launcher.checkpoint.describe import listed
from launcher.checkpoint.destination import Destination
from launcher.checkpoint.export_options import ExportOptions
from launcher.checkpoint.folders import Warn
from launcher.checkpoint.manifest import Checkpoint
from launcher.checkpoint.stream import Stream
from launcher.errors import Problem, RequestError


def export(
    source: Checkpoint,
    destination: Destination,
    stream: Stream,
    options: ExportOptions,
    kind: str = "hf",
    weights_only: bool = False,
    warn: Warn = lambda _: None,
) -> list[str]:
    """`kind` is `hf`, `peft` or `dcp`. Returns what there is to tell of the result.

    Unless `weights_only`, damage anywhere in the source refuses the export.
    """
    if options.source and kind == "dcp":
        raise RequestError(Problem("--source", f"--format {kind} takes nothing from there", "leave it out"))
    said = []
    if source.metadata.fresh:
        cause = f"it has no values yet for {listed(source.metadata.fresh)}"
        raise RequestError(Problem(str(source.path), cause, "train from it, and export that run"))
    with destination.writing(source.path) as folder:
        if kind == "hf":
            from launcher.checkpoint.export_hf import export_hf

            said = export_hf(source, folder, options, stream, warn)
        elif kind == "peft":
            from launcher.checkpoint.export_peft import export_peft

            said = export_peft(source, folder, options, stream, warn)
        else:
            from launcher.checkpoint.export_dcp import export_dcp

            export_dcp(source, folder, options.dtype, weights_only, stream)
        if not weights_only:
            stream.verify(source.blobs())
    return said
