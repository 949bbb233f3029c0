"""One source's settings -> its corpus, from the cache if it is there."""

import codecs
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from io import StringIO
from pathlib import Path

from launcher.config.schema.data import SourceConfig
from launcher.config.schema.model import ModelConfig
from launcher.data import mapped, readers, tables
from launcher.data.cache import cached, digest, identify
from launcher.data.chat import ChatEncoder
from launcher.data.corpus import Corpus, write_corpus
from launcher.data.encoders import Encoder, TextEncoder, TokenEncoder
from launcher.data.files import find_files, format_of, not_found, open_text, suffix_of
from launcher.data.progress import progress
from launcher.data.rows import Row
from launcher.data.tokenizer import Tokenizer
from launcher.errors import Problem, RequestError, collect, refuse

DEFAULT_NAME = "Python's help topics"
_IN_PLACE = {"npy", "megatron"}


def make_encoder(source: SourceConfig, model: ModelConfig, vocab_size: int) -> Encoder:
    if source.kind == "tokens":
        return TokenEncoder(source.column, vocab_size)
    if source.kind == "chat":
        return ChatEncoder(Tokenizer(model), source.column, source.chat_template, vocab_size)
    return TextEncoder(Tokenizer(model), source.column, vocab_size)


def open_corpus(source: SourceConfig, key: str, model: ModelConfig, vocab_size: int, root: Path) -> Corpus:
    """`key` is the config key of the source's path, for messages."""
    problems: list[Problem] = []
    with collect(problems):
        files = _find(source, key)
    with collect(problems):
        encoder = make_encoder(source, model, vocab_size)
        encoder_identity = encoder.identity()
    refuse(problems)

    def tokenised(identity: object, rows: Generator[Row, None, None]) -> Corpus:
        def build(folder: Path) -> dict[str, object]:
            with closing(rows):  # Takes the progress bar down before an error is shown.
                facts = write_corpus(folder, encoder.encode(rows), encoder.shape, vocab_size)
            chat = encoder.chat()
            return facts | {"files": len(files), "chat": chat and asdict(chat)}

        return Corpus(*cached(root, [identity, encoder_identity], build))

    if source.path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
        return tokenised(digest(text), readers.text_rows(StringIO(text), Path(DEFAULT_NAME)))
    if not files and (name := tables.hub_id(source.path)):
        return tokenised([name, source.subset, source.split, source.revision], tables.hub_rows(name, source, key))
    if format_of(files[0]) in _IN_PLACE:
        return Corpus(
            *cached(root, [identify(files), vocab_size], lambda to: mapped.index_token_files(to, files, vocab_size))
        )
    identity = [identify(files), [suffix_of(file) for file in files], source.encoding]
    return tokenised(identity, _read_all(files, source, encoder.columns))


def _find(source: SourceConfig, key: str) -> list[Path]:
    """The source's files; none for the default data and for a hub dataset."""
    if source.path is None and source.kind == "text":
        return []
    if not source.path:
        raise RequestError(Problem(key, f"data={source.kind} needs a path", f"add {key}=FILE"))
    if source.encoding is not None:
        try:
            codecs.getincrementaldecoder(source.encoding)
            "a".encode(source.encoding)
        except LookupError:
            cause = f"there is no text encoding named {source.encoding}"
            raise RequestError(Problem("data.encoding", cause, "use Python's name, such as cp1252")) from None
    files = find_files(source.path, source.split, key)
    if not files and not tables.hub_id(source.path):
        raise not_found(source.path, key)
    in_place = [file for file in files if format_of(file) in _IN_PLACE]
    if in_place and source.kind != "tokens":
        raise RequestError(Problem(key, f"{in_place[0]} holds token ids, not {source.kind}", "use data=tokens"))
    if in_place and len(in_place) < len(files):
        other = next(file for file in files if file not in in_place)
        fix = f"name one kind with a glob such as '{in_place[0].parent}/*{in_place[0].suffix}'"
        raise RequestError(Problem(key, f"{in_place[0]} and {other} cannot be read together", fix))
    return mapped.with_partners(files)


def _read_all(files: Sequence[Path], source: SourceConfig, columns: Sequence[str]) -> Generator[Row, None, None]:
    with progress(f"Tokenising {source.path}", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            yield from _read(file, source, columns, advance)


def _read(file: Path, source: SourceConfig, columns: Sequence[str], on_read: Callable[[int], None]) -> Iterator[Row]:
    format_ = format_of(file) or "text"
    if format_ in ("parquet", "arrow"):
        yield from tables.table_rows(file, format_, on_read)
        return
    with open_text(file, source.encoding, on_read) as stream:
        if format_ == "csv":
            yield from readers.csv_rows(stream, file, columns, "\t" if suffix_of(file) == ".tsv" else ",")
        elif format_ == "text" and source.kind == "text":
            yield from readers.text_rows(stream, file)
        else:
            yield from readers.json_rows(stream, file, by_line=suffix_of(file) != ".json")
