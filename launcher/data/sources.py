"""One source's settings -> its corpus, from the cache if it is there."""

import codecs
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from io import StringIO
from pathlib import Path

from launcher.config.schema.data import SourceConfig
from launcher.config.schema.model import ModelConfig
from launcher.data import delimited, hub, mapped, readers, tables
from launcher.data.cache import cached, digest, identify
from launcher.data.chat import ChatEncoder
from launcher.data.corpus import Corpus, write_corpus
from launcher.data.dataset import Chat
from launcher.data.encoders import Encoder, TextEncoder, TokenEncoder
from launcher.data.files import FoundFiles, find_files, not_found
from launcher.data.findings import Findings
from launcher.data.formats import format_of, suffix_of
from launcher.data.needs import RowNeeds
from launcher.data.preferences import PairEncoder, TokenPairEncoder
from launcher.data.progress import progress
from launcher.data.rows import Row
from launcher.data.streams import open_text
from launcher.data.tokenizer import Tokenizer
from launcher.data.unseen_images import ImageGuard
from launcher.errors import Problem, RequestError, collect, refuse

DEFAULT_NAME = "Python's help topics"
CHAT_KEYS = ("chat_template", "chat_date", "learn")
_IN_PLACE = {"npy", "megatron"}

Facts = dict[str, object]


def default_text() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def make_encoder(source: SourceConfig, model: ModelConfig, vocab_size: int, needs: RowNeeds) -> Encoder:
    if (source.kind != "chat" or needs.paired) and not source.columns.get("images"):
        # Only a chat has that part, but the images of any row may be left out.
        source = replace(source, columns={part: name for part, name in source.columns.items() if part != "images"})
    if source.kind == "tokens":
        return (TokenPairEncoder if needs.paired else TokenEncoder)(source, vocab_size, needs.columns)
    if needs.columns:
        raise needs.without_columns(f"data={source.kind}", "only rows of token ids carry numbers", "use data=tokens")
    if needs.paired:
        return PairEncoder(Tokenizer(model), source, vocab_size)
    if source.kind == "chat":
        return ChatEncoder(Tokenizer(model), source, vocab_size)
    return TextEncoder(Tokenizer(model), source, vocab_size)


def unused_chat_keys(source: SourceConfig, needs: RowNeeds, chat: Chat | None) -> list[str]:
    given = [key for key in CHAT_KEYS if getattr(source, key) != getattr(SourceConfig, key)]
    notes = []
    if needs.paired and "learn" in given:
        given.remove("learn")
        notes.append("data.learn is not used, since all that follows a pair's prompt is scored")
    if source.kind != "chat" and chat is None:
        notes += [f"data.{key} is not used, since it is for data=chat" for key in given]
    return notes


def open_corpus(
    source: SourceConfig, key: str, model: ModelConfig, vocab_size: int, root: Path, needs: RowNeeds
) -> Corpus:
    """`key` is the config key of the source's path, for messages."""
    problems: list[Problem] = []
    with collect(problems):
        files, notes = find_source(source, key)
    with collect(problems):
        encoder = make_encoder(source, model, vocab_size, needs)
        encoder_identity = encoder.identity()
    refuse(problems)
    stamps, guard = identify(files), ImageGuard(source, key, model, needs.paired)

    def check_unchanged(facts: Facts) -> Facts:
        if identify(files) != stamps:
            cause = f"{source.path} changed while it was being read"
            raise RequestError(Problem(key, cause, "wait until it is completely written, and start again"))
        return facts

    def tokenised(identity: object, rows: Generator[Row, None, None]) -> Corpus:
        def build(folder: Path) -> Facts:
            with closing(rows):  # Takes the progress bar down before an error is shown.
                checked = map(guard.checked, rows) if guard.columns else rows
                facts = write_corpus(folder, encoder.encode(checked), encoder.shape, vocab_size)
            encoder.finish()
            chat = encoder.chat()
            facts |= {"files": len(files), "chat": chat and asdict(chat), "notes": encoder.findings.lines()}
            return check_unchanged(facts)

        return Corpus(*cached(root, [identity, encoder_identity, *guard.columns], build))

    if source.path is None:
        text = default_text()
        corpus = tokenised(digest(text), readers.text_rows(StringIO(text), Path(DEFAULT_NAME)))
    elif not files and (name := hub.hub_id(source.path)):
        corpus = tokenised([name, source.subset, source.split, source.revision], hub.hub_rows(name, source, key))
    elif format_of(files[0]) in _IN_PLACE:
        if needs != RowNeeds():
            wanted = "preference pairs" if needs.paired else f"{', '.join(map(repr, needs.columns))} in each row"
            cause = f"the objective needs {wanted}, and {files[0]} holds token ids alone"
            raise RequestError(Problem(key, cause, "save the rows as JSON Lines or Parquet"))

        def index(folder: Path) -> Facts:
            return check_unchanged(mapped.index_token_files(folder, files, vocab_size))

        corpus = Corpus(*cached(root, [stamps, vocab_size], index))
    else:
        identity = [stamps, [suffix_of(file) for file in files], source.encoding, source.csv_quotes]
        corpus = tokenised(identity, _read_all(files, source, encoder))
    if key != "data.validation_path":
        notes += [*unused_file_keys(source, files), *unused_chat_keys(source, needs, corpus.chat)]
    corpus.notes = [*notes, *corpus.notes]
    return corpus


def unused_file_keys(source: SourceConfig, files: Sequence[Path]) -> Iterator[str]:
    if not files:
        return
    if source.revision is not None:
        yield "data.revision is not used, since it is for a hub dataset"
    without_columns = {"text", None} if source.kind == "text" else _IN_PLACE
    if (source.column or source.columns) and set(map(format_of, files)) <= without_columns:
        yield f"data.{'column' if source.column else 'columns'} is not used, since these files have no columns"


def find_source(source: SourceConfig, key: str, attached: Collection[str] = ()) -> FoundFiles:
    """The source's files; none for the default data and for a hub dataset."""
    if source.path is None and source.kind == "text":
        return FoundFiles([], [])
    if not source.path:
        raise RequestError(Problem(key, f"data={source.kind} needs a path", f"add {key}=FILE"))
    if source.encoding is not None:
        try:
            codecs.getincrementaldecoder(source.encoding)
            "a".encode(source.encoding)
        except LookupError:
            cause = f"there is no text encoding named {source.encoding}"
            raise RequestError(Problem("data.encoding", cause, "use Python's name, such as cp1252")) from None
    files, notes = find_files(source, key, attached)
    if not files and not hub.hub_id(source.path):
        raise not_found(source.path, key)
    in_place = [file for file in files if format_of(file) in _IN_PLACE]
    if in_place and source.kind != "tokens":
        raise RequestError(Problem(key, f"{in_place[0]} holds token ids, not {source.kind}", "use data=tokens"))
    if in_place and len(in_place) < len(files):
        other = next(file for file in files if format_of(file) not in _IN_PLACE)
        fix = f"name one kind with a glob such as '{in_place[0].parent}/*{in_place[0].suffix}'"
        raise RequestError(Problem(key, f"{in_place[0]} and {other} cannot be read together", fix))
    return FoundFiles(mapped.with_partners(files), notes)


def _read_all(files: Sequence[Path], source: SourceConfig, encoder: Encoder) -> Generator[Row, None, None]:
    with progress(f"Tokenising {source.path}", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            yield from read_file(file, source, encoder.columns, encoder.findings, advance)


def read_file(
    file: Path, source: SourceConfig, columns: Sequence[str], findings: Findings, on_read: Callable[[int], None]
) -> Iterator[Row]:
    """A table's header names one of `columns`."""
    format_ = format_of(file) or "text"
    if format_ in ("parquet", "arrow"):
        yield from tables.table_rows(file, format_, on_read)
        return
    with open_text(file, source.encoding, on_read) as stream:
        if format_ == "csv":
            delimiter = "\t" if suffix_of(file) == ".tsv" else ","
            yield from delimited.csv_rows(stream, file, columns, delimiter, source.csv_quotes, findings)
        elif format_ == "text" and source.kind == "text":
            yield from readers.text_rows(stream, file)
        else:
            yield from readers.json_rows(stream, file, by_line=suffix_of(file) != ".json")
