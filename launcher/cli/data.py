"""`launch data`: the first samples as the model gets them, and all that was dropped, changed or left out."""

import io
import json
import re
import sys
from argparse import ArgumentParser
from typing import Any

from rich.console import Console
from rich.text import Text

from launcher.config import compose
from launcher.data import Dataset, open_dataset, open_validation
from launcher.data.findings import listed
from launcher.data.preview import Sample, figures, first_samples
from launcher.errors import Problem, RequestError
from launcher.run.console import log_to_console

_MOST_NUMBERS, _MOST_TARGETS = 12, 100
# An image takes hundreds of one token.
_REPEATED = re.compile(r"([<\[][^\s<\[]{1,40}?[>\]])\1{3,}")
# A row could otherwise move the cursor, or hide a part of itself.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(argv: list[str]) -> int:
    parser = ArgumentParser(
        "launch data",
        usage="%(prog)s [--samples N] [--json] [OVERRIDES]",
        description="Show the first samples with what is learnt marked, and the counts and lengths. Loads no weights.",
        epilog="example: launch data model=hf model.path=HuggingFaceTB/SmolLM2-135M-Instruct data=chat "
        "data.path=chats.jsonl data.seq_len=1024",
        allow_abbrev=False,
    )
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    flags, overrides = parser.parse_known_args(argv)
    if not 0 <= flags.samples <= 100_000:
        raise RequestError(Problem("--samples", f"cannot be {flags.samples}", "use a whole number from 0 to 100000"))
    config = compose(overrides)
    if config.model.input_shape:
        cause = "this model takes (input, target) pairs, and `launch data` shows tokens"
        raise RequestError(Problem("model.input_shape", cause, "look at the rows of data._target_ in Python"))

    from launcher.training.blueprints import blueprint_of  # Late, so that a wrong request does not wait for torch.

    with log_to_console():
        vocab_size = blueprint_of(config).vocab_size
        dataset = open_dataset(config, vocab_size)
        validation = open_validation(config, vocab_size, dataset)
        samples = first_samples(config, dataset, flags.samples)
    sources = figures(dataset, config.data.seq_len)
    held_out = figures(validation, config.data.seq_len) if validation else []
    notes = dataset.warnings
    if validation:
        notes += [f"validation: {note}" for note in validation.warnings]
    if flags.json:
        document = {
            "samples": list(map(_as_document, samples)),
            "notes": notes,
            "sources": sources,
            "validation": held_out[0] if held_out else None,
            "stop_token_ids": dataset.chat.stop_token_ids if dataset.chat else None,
        }
        print(json.dumps(document))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # Rows may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    for sample in samples:
        _print_sample(sample)
    _print_figures(dataset, sources, "")
    if validation:
        _print_figures(validation, held_out, "validation: ")
    print("\n".join(f"note: {_printable(note)}" for note in notes) or "Nothing was dropped, changed or left out.")
    return 0


def _as_document(sample: Sample) -> dict[str, Any]:
    document: dict[str, Any] = {"text": sample.text(), "learnt": sample.learnt()}
    document |= {"input_ids": sample.input_ids, "labels": sample.labels}
    if sample.side:
        document["side"] = sample.side
    if sample.columns:
        document["columns"] = sample.columns
    if sample.rows:
        document["inputs"] = sample.inputs()
    return document


def _print_sample(sample: Sample) -> None:
    labelled = sum(label >= 0 for label in sample.labels)
    title = f"Pair {sample.number}, {sample.side}" if sample.side else f"Sample {sample.number}"
    counts = f": {len(sample.input_ids):,} tokens, {labelled:,} of them [[learnt]]" if sample.targets is None else ""
    shown = Text(f"{title}{counts}\n")
    for text, is_learnt in sample.stretches():
        if is_learnt:
            shown.append(f"[[{_printable(text)}]]", "green")
        else:
            shown.append(_printable(_REPEATED.sub(_counted, text) if sample.rows else text), "dim")
    if sample.targets is not None:
        targets = listed([f"[[{_printable(target)}]]" for target in sample.targets], _MOST_TARGETS)
        shown.append(f"\n{targets}" if sample.input_ids else targets, "green")
    for row in sample.inputs():
        shapes = ", ".join(f"{name} {shape}" for name, shape in row["shapes"].items())
        shown.append(f"\n{_printable(row['row'])}: {shapes}")
    for name, values in sample.columns.items():
        numbers = [f"{value:.4g}" for value in (values if isinstance(values, list) else [values])]
        shown.append(f"\n{name}: {listed(numbers, _MOST_NUMBERS)}")
    Console(soft_wrap=True).print(shown, end="\n\n")


def _print_figures(dataset: Dataset, sources: list[dict[str, Any]], prefix: str) -> None:
    for report, source in zip(dataset.reports, sources, strict=True):
        print(f"{prefix}{report.name}: {report.sizes}")
        if "lengths" in source:
            print("  tokens in a row: " + ", ".join(f"{name} {value:,}" for name, value in source["lengths"].items()))
        if source.get("learnt_tokens") is not None:
            print(f"  tokens learnt in an epoch: {source['learnt_tokens']:,}")
        for hint in report.hints:
            print(f"  {hint}")


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}(x{len(run[0]) // len(run[1])})"


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)
