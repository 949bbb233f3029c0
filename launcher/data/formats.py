"""A file's format, by its name."""

from pathlib import Path

FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".jsonlines", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".arrow": "arrow",
    ".npy": "npy",
    **dict.fromkeys([".bin", ".idx"], "megatron"),
}
_COMPRESSED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zstd"}


def suffix_of(file: Path) -> str:
    return (file.with_suffix("") if file.suffix.lower() in _COMPRESSED_SUFFIXES else file).suffix.lower()


def format_of(file: Path) -> str | None:
    return FORMATS.get(suffix_of(file))
