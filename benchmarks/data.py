"""CPU time and peak memory of preparing data, at each size, beside `datasets.load_dataset(...).map(...)`.

    python benchmarks/data.py --megabytes 100 1000
    python benchmarks/data.py --megabytes 10 --formats jsonl --tokenizer HuggingFaceTB/SmolLM2-135M

Every measurement has a process of its own. Peak memory is its resident set, imports included.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

SEQ_LEN, BATCH, STEPS, VOCAB_SIZE = 2048, 64, 100, 1 << 18
FORMATS = ["txt", "jsonl", "csv", "parquet", "npy", "chat.jsonl", "tokens.jsonl"]


def write_file(path: Path, size: int) -> None:
    text = "\n".join(topics.values())
    documents = [text[start : start + 2000] for start in range(0, len(text), 2000)]
    if path.suffix == ".npy":
        np.save(path, np.resize(np.frombuffer(text.encode(), np.uint8).astype(np.uint16), size // 2))
    elif path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        table = pyarrow.table({"text": documents * 20})
        with pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False) as writer:
            for _ in range(max(size // table.nbytes, 1)):
                writer.write_table(table)
    else:
        block = (text if path.suffix == ".txt" else "".join(as_line(each, path) for each in documents)).encode()
        with path.open("wb") as file:
            file.write(b"id,text\n" if path.suffix == ".csv" else b"")
            file.writelines([block] * max(size // len(block), 1))


def as_line(document: str, path: Path) -> str:
    if path.suffix == ".csv":
        return '1,"{}"\n'.format(document.replace('"', '""'))
    if kind_of(path) == "tokens":
        return json.dumps({"input_ids": list(document[:500].encode())}) + "\n"
    if kind_of(path) == "chat":
        parts = [document[start : start + 500] for start in range(0, 2000, 500)]
        turns = [{"role": role, "content": part} for role, part in zip(["user", "assistant"] * 2, parts, strict=True)]
        return json.dumps({"messages": turns}) + "\n"
    return json.dumps({"text": document}) + "\n"


def kind_of(path: Path) -> str:
    return {"npy": "tokens", "tokens": "tokens", "chat": "chat"}.get(path.name.split(".")[1], "text")


def open_ours(path: Path, tokenizer: str) -> Any:
    from launcher.config import Config
    from launcher.data import open_dataset

    config = Config()
    config.model.tokenizer = tokenizer
    config.data.kind = kind_of(path)
    config.data.path, config.data.cache_dir = str(path), str(path.parent / "cache")
    config.data.seq_len, config.data.pack = SEQ_LEN, True
    return open_dataset(config, 256 if tokenizer == "bytes" else VOCAB_SIZE)


def prepare(path: Path, tokenizer: str) -> None:
    open_ours(path, tokenizer)


def resume(path: Path, tokenizer: str) -> None:
    dataset = open_ours(path, tokenizer)
    for step in range(10**9, 10**9 + STEPS):
        dataset.take(step * BATCH, BATCH)


def prepare_with_datasets(path: Path, tokenizer: str) -> None:
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "peer"))
    if tokenizer == "bytes":
        encode = lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts]  # noqa: E731
    else:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(tokenizer)
        encode = lambda texts: loaded(texts, return_attention_mask=False)["input_ids"]  # noqa: E731
    rows.map(lambda batch: {"tokens": encode(batch["text"])}, batched=True, remove_columns=["text"])


def measured(work: Callable[..., None], *args: object) -> tuple[float, float]:
    start = time.process_time()
    work(*args)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def apart(work: Callable[..., None], *args: object) -> tuple[float, float]:
    """CPU seconds and peak MiB of `work` in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measured, work, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["txt", "jsonl", "parquet", "npy"])
    parser.add_argument("--tokenizer", default="bytes")
    options = parser.parse_args()
    print(
        f"| Input | Prepare | Open and read {STEPS} batches | `datasets` | Ours / `datasets` |\n|---|---|---|---|---|"
    )
    for suffix in options.formats:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{suffix}")
                apart(write_file, path, megabytes * 10**6)
                works = [prepare, resume, *([prepare_with_datasets] if suffix == "jsonl" else [])]
                results = [apart(work, path, options.tokenizer) for work in works]
            cells = [f"{seconds:.1f} s, {memory:.0f} MiB" for seconds, memory in results]
            if len(results) == 3:
                cells.append("{:.2f} x time, {:.2f} x memory".format(*np.divide(results[0], results[2])))
            print("|", " | ".join([f"{megabytes} MB .{suffix}", *cells, "", ""][:5]), "|", flush=True)


if __name__ == "__main__":
    main()
