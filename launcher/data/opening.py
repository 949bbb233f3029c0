"""Config -> the training stream and the validation set."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from launcher.config import tasks
from launcher.config.keys import choose_from
from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.cache import cache_root, digest
from launcher.data.custom import CustomSource
from launcher.data.cutting import CorpusSamples, without_long_rows
from launcher.data.dataset import Dataset, DataSource
from launcher.data.files import find_files
from launcher.data.holdout import held_out_parts, trained_parts
from launcher.data.keywords import KeywordSource
from launcher.data.needs import row_needs
from launcher.data.overlap import shared_rows
from launcher.data.pairs import PairSamples
from launcher.data.sources import CHAT_KEYS, DEFAULT_NAME, open_corpus
from launcher.data.task import task_of
from launcher.data.user_rows import UserRows
from launcher.errors import Problem, RequestError, collect, refuse
from launcher.models.named_inputs import NamedInputs
from launcher.tables import plural

_SETTINGS = [field.name for field in fields(SourceConfig)]
_CHOICES = {field.name: field.metadata["choices"] for field in fields(SourceConfig) if "choices" in field.metadata}
_NOT_TEXT = {"columns": (dict, "write it as {prompt: COLUMN}"), "csv_quotes": (bool, "use true or false")}


def open_dataset(config: Config, vocab_size: int) -> Dataset:
    """The training stream. The first call tokenises into the cache, and later ones, in any process, only open it."""
    data = config.data
    named = [key for key in ("path", "mixture", "_target_") if getattr(data, key)]
    if len(named) > 1:
        cause = f"data.{named[0]} and data.{named[1]} both say where the data is"
        raise RequestError(Problem(f"data.{named[1]}", cause, "set only one of them"))
    needs = row_needs(config)
    sources: list[DataSource]
    if (task := task_of(config)) not in tasks.TEXT_ONLY:
        sources, weights = [open_keywords(config, task)], [1.0]
    elif data.mixture:
        sources, weights = _open_mixture(config, vocab_size)
    elif data._target_:
        sources, weights = [CustomSource(config, vocab_size, needs)], [1.0]
    else:
        sources, weights = [_open(config, data, "data.path", vocab_size)], [1.0]
    sources = trained_parts(sources, data.validation_fraction)
    seed = config.train.seed if data.shuffle else None
    dataset = Dataset(sources, seq_len=data.seq_len, pack=data.pack, seed=seed, weights=weights)
    if config.model.input_shape and isinstance(pairs := sources[0], KeywordSource):
        # As the first release took it, whose checkpoints hold it.
        dataset.fingerprint = digest([len(pairs), pairs.digests, data.shuffle and [config.train.seed]])
    for number, source in enumerate(sources):
        if source.chat and dataset.chat and source.chat.template != dataset.chat.template:
            what = "an export gets another chat template than this one: that with the largest share of the mixture"
            dataset.reports[number] = source.report.with_warning(what)
    if data.validation_split != DataConfig.validation_split and data.validation_path is None:
        what = "data.validation_split is not used, since there is no data.validation_path"
        dataset.reports[0] = dataset.reports[0].with_warning(what)
    return dataset


def open_keywords(config: Config, task: str) -> KeywordSource:
    """The training rows of a task whose model takes more than tokens."""
    if not config.data._target_ or config.data.validation_path:
        key = "data.validation_path" if config.data._target_ else "data._target_"
        what = "(input, target) pairs" if config.model.input_shape else "rows of its own keyword arguments"
        cause = f"this model takes {what}, which only data._target_ gives"
        raise RequestError(Problem(key, cause, "set data._target_ and no path, and validate on a fraction of it"))
    return KeywordSource(UserRows(config), config, task)


def example_row(config: Config) -> NamedInputs | None:
    """For such a task, the row to trace the model on. None if the request names no data."""
    data = config.data
    return open_keywords(config, task_of(config)).example() if data.path or data.mixture or data._target_ else None


def open_validation(config: Config, vocab_size: int, training: Dataset | None = None) -> Dataset | None:
    """The validation set, if there is one: each sample once, in order, and then empty ones to fill the last batch.

    Given `training`, its warnings count the rows that both have.
    """
    data = config.data
    if data.validation_fraction:
        trained_on = open_dataset(config, vocab_size) if training is None else training
        parts = held_out_parts(trained_on.sources, data.validation_fraction)
        # With their sizes as weights, all parts end together.
        sizes = [len(part) for part in parts]
        return Dataset(parts, seq_len=data.seq_len, pack=data.pack, seed=None, weights=sizes, endless=False)
    if data.validation_path is None:
        return None
    source = replace(data, path=data.validation_path, split=data.validation_split)
    if data.path == data.validation_path and Path(data.path).expanduser().is_dir():
        trained, held_out = find_files(data, "data.path").files, find_files(source, "data.validation_path").files
        if set(trained) & set(held_out):
            cause = f"{data.path} has no split '{data.validation_split}' apart from the training files"
            raise RequestError(Problem("data.validation_path", cause, "name the held-out files themselves"))
    cut = _open(config, source, "data.validation_path", vocab_size)
    if training is not None:
        corpora = [each.corpus for each in training.sources if isinstance(each, CorpusSamples)]
        shared, first = shared_rows(cut.corpus, corpora)
        if shared and isinstance(cut, PairSamples):
            count = f"{shared:,} of {len(cut.corpus):,} validation answers also in the training data"
            cut.report = cut.report.with_warning(f"{count}; the first is in pair {(first + 1) // 2:,}")
        elif shared:
            count = f"{shared:,} of {plural(len(cut.corpus), 'validation row')}"
            cut.report = cut.report.with_warning(f"{count} also in the training data; the first is row {first:,}")
    return Dataset([cut], seq_len=data.seq_len, pack=data.pack, seed=None, endless=False)


def _open(config: Config, source: SourceConfig, key: str, vocab_size: int) -> CorpusSamples:
    data, name, needs = config.data, source.path or DEFAULT_NAME, row_needs(config)
    corpus = open_corpus(source, key, config.model, vocab_size, cache_root(data.cache_dir), needs)
    cut: CorpusSamples
    if needs.paired:
        cut = PairSamples(corpus, name, data.seq_len, data.long_rows == "drop", vocab_size)
    else:
        if data.long_rows == "drop" and corpus.shape == "rows":
            corpus = without_long_rows(corpus, name, data.seq_len, vocab_size)
        elif data.long_rows == "drop":
            corpus.notes.append("data.long_rows is not used, since a long document goes on in the next sample")
        cut = CorpusSamples(corpus, name, data.seq_len, data.pack)
    if corpus.chat and corpus.chat.writes_date:
        hint = f"the chat template writes a date: data.chat_date={source.chat_date} on every day"
        cut.report = cut.report._replace(hints=[*cut.report.hints, hint])
    return cut


def _open_mixture(config: Config, vocab_size: int) -> tuple[list[DataSource], list[float]]:
    sources: list[DataSource] = []
    weights, paired = [], row_needs(config).paired
    problems: list[Problem] = []
    for number, part in enumerate(config.data.mixture):
        with collect(problems):
            source, weight = _read_entry(part, f"data.mixture[{number}]", config.data, paired)
            if weight:
                sources.append(_open(config, source, f"data.mixture[{number}].path", vocab_size))
                weights.append(weight)
    refuse(problems)
    if not sources:
        raise RequestError(Problem("data.mixture", "every weight is 0", "give at least one entry a weight above 0"))
    return sources, weights


def _read_entry(part: dict[str, Any], key: str, data: DataConfig, paired: bool) -> tuple[SourceConfig, float]:
    """An entry's source, which takes from `data` the settings that it leaves out, and its weight."""
    refuse(_entry_problems(part, key))
    own: dict[str, Any] = {
        name: value if name in _NOT_TEXT or value is None else str(value) for name, value in part.items()
    }
    weight = float(own.pop("weight", 1))
    kind = own.get("kind", data.kind)
    # A column of text is no use to an entry of chats, nor is a chat template to an entry of text.
    if kind != data.kind or own.keys() & {"column", "columns"}:
        data = replace(data, column=None, columns={})
    if kind == "tokens" or (kind == "text" and not paired):
        data = replace(data, **{name: getattr(SourceConfig, name) for name in CHAT_KEYS})
    return replace(data, **own), weight


def _entry_problems(part: dict[str, Any], key: str) -> Iterator[Problem]:
    known = ["weight", *_SETTINGS]
    for name in part:
        if name not in known:
            yield Problem(f"{key}.{name}", "no such key", choose_from(str(name), known))
    if not part.get("path"):
        yield Problem(f"{key}.path", "is missing", "write each entry as {path: FILE, weight: NUMBER}")
    for name, value in part.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            yield Problem(f"{key}.{name}", f"cannot be {value!r}", choose_from(str(value), _CHOICES[name]))
        elif name in _NOT_TEXT and not isinstance(value, _NOT_TEXT[name][0]):
            yield Problem(f"{key}.{name}", f"cannot be {value!r}", _NOT_TEXT[name][1])
        elif name in ("split", "chat_date") and value is None:
            yield Problem(f"{key}.{name}", "cannot be null", "leave it out")
    weight = part.get("weight", 1)
    if type(weight) not in (int, float) or not 0 <= weight < math.inf:
        yield Problem(f"{key}.weight", f"cannot be {weight!r}", "use a number, at least 0")
