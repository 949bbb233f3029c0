"""Config -> the training stream and the validation set."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher.config import tasks
from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.best_fit import in_best_fit_order
from launcher.data.cache import cache_root, digest
from launcher.data.corpus import Corpus
from launcher.data.custom import CustomSource
from launcher.data.cutting import CorpusSamples, without_long_rows
from launcher.data.dataset import Dataset, DataSource
from launcher.data.files import find_files
from launcher.data.holdout import held_out_parts, trained_parts
from launcher.data.keywords import KeywordSource
from launcher.data.mixture import read_entry, training_sources
from launcher.data.needs import row_needs
from launcher.data.overlap import shared_rows
from launcher.data.pairs import PairSamples
from launcher.data.processed.opening import PROCESSED_KEYS, files_of, is_processed, open_processed, unused_keys
from launcher.data.processed.source import ProcessedSource
from launcher.data.slots import open_slots
from launcher.data.sources import DEFAULT_NAME, open_corpus
from launcher.data.task import task_of, with_task
from launcher.data.user_rows import UserRows
from launcher.errors import Problem, RequestError, collect, refuse
from launcher.models.named_inputs import NamedInputs
from launcher.tables import plural


def open_dataset(config: Config, vocab_size: int) -> Dataset:
    """The training stream. The first call tokenises into the cache, and later ones, in any process, only open it."""
    data = config.data
    named = [key for key in ("path", "mixture", "_target_") if getattr(data, key)]
    if len(named) > 1:
        cause = f"data.{named[0]} and data.{named[1]} both say where the data is"
        raise RequestError(Problem(f"data.{named[1]}", cause, "set only one of them"))
    config = with_task(config)
    needs = row_needs(config)
    sources: list[DataSource]
    if _has_own_keywords(config):
        sources, weights = [open_keywords(config, task_of(config))], [1.0]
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
        # The first release computed this fingerprint, and its checkpoints must still resume.
        dataset.fingerprint = digest([len(pairs), pairs.digests, data.shuffle and [config.train.seed]])
    for number, source in enumerate(sources):
        if source.chat and dataset.chat and source.chat.template != dataset.chat.template:
            what = "an export gets another chat template than this one: that with the largest share of the mixture"
            dataset.reports[number] = source.report.with_warning(what)
    wholes = [getattr(source, "whole", source) for source in sources]
    corpora = [whole.corpus for whole in wholes if isinstance(whole, CorpusSamples)]
    if data.packing != DataConfig.packing and not any(_packs_best_fit(data, corpus) for corpus in corpora):
        what = "data.packing is not used, since it is for data.pack=true on chats without images, or on rows of tokens"
        dataset.reports[0] = dataset.reports[0].with_warning(what)
    if not any(isinstance(whole, ProcessedSource) for whole in wholes):
        for what in unused_keys(config, data, PROCESSED_KEYS):
            dataset.reports[0] = dataset.reports[0].with_warning(what)
    if data.validation_split != DataConfig.validation_split and data.validation_path is None:
        what = "data.validation_split is not used, since there is no data.validation_path"
        dataset.reports[0] = dataset.reports[0].with_warning(what)
    return dataset


def _has_own_keywords(config: Config) -> bool:
    """Whether the model's keyword arguments must come from the user's code, and not from files."""
    task = task_of(config)
    return task == tasks.CUSTOM or (task not in tasks.TEXT_ONLY and config.data._target_ is not None)


def open_keywords(config: Config, task: str) -> KeywordSource:
    """The training rows of a task whose model takes more than tokens."""
    if config.data.kind == "slots":
        return open_slots(config)
    if not config.data._target_ or config.data.validation_path:
        key = "data.validation_path" if config.data._target_ else "data._target_"
        what = "(input, target) pairs" if config.model.input_shape else "rows of its own keyword arguments"
        cause = f"this model takes {what}, which only data._target_ gives"
        fix = "set data._target_ and no path, and validate on a fraction of it"
        raise RequestError(Problem(key, cause, fix if config.model.input_shape else f"{fix}; for ids, use data=slots"))
    return KeywordSource(UserRows(config), config, task)


def example_row(config: Config) -> NamedInputs | None:
    """The row on which to trace a model that takes more than tokens. None if the request names no data."""
    data = config.data
    if not (data.path or data.mixture or data._target_):
        return None
    if _has_own_keywords(config):
        return open_keywords(config, task_of(config)).example()
    config = with_task(config)
    sources = [(source, key) for source, key in training_sources(data) if is_processed(config, source)]
    examples = [open_processed(config, source, key).example() for source, key in sources]
    return max(examples, key=lambda row: row.has_images, default=None)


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
    config = with_task(config)
    source = replace(data, path=data.validation_path, split=data.validation_split)
    if data.path == data.validation_path and Path(data.path).expanduser().is_dir():
        find = partial(files_of, config) if is_processed(config, source) else find_files
        trained, held_out = find(data, "data.path").files, find(source, "data.validation_path").files
        if set(trained) & set(held_out):
            cause = f"{data.path} has no split '{data.validation_split}' apart from the training files"
            raise RequestError(Problem("data.validation_path", cause, "name the held-out files themselves"))
    cut = _open(config, source, "data.validation_path", vocab_size)
    if training is not None and isinstance(cut, ProcessedSource):
        cut.note_shared_rows([each for each in training.sources if isinstance(each, ProcessedSource)])
    elif training is not None and isinstance(cut, CorpusSamples):
        corpora = [each.corpus for each in training.sources if isinstance(each, CorpusSamples)]
        shared, first = shared_rows(cut.corpus, corpora)
        if shared and isinstance(cut, PairSamples):
            count = f"{shared:,} of {len(cut.corpus):,} validation answers also in the training data"
            cut.report = cut.report.with_warning(f"{count}; the first is in pair {(first + 1) // 2:,}")
        elif shared:
            count = f"{shared:,} of {plural(len(cut.corpus), 'validation row')}"
            cut.report = cut.report.with_warning(f"{count} also in the training data; the first is row {first:,}")
    return Dataset([cut], seq_len=data.seq_len, pack=data.pack, seed=None, endless=False)


def _open(config: Config, source: SourceConfig, key: str, vocab_size: int) -> DataSource:
    if source.kind == "slots":
        return open_slots(config, key)
    if is_processed(config, source):
        return open_processed(config, source, key)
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
        # Validation rows keep their order, since messages name them by their number.
        if _packs_best_fit(data, corpus) and key != "data.validation_path":
            corpus = in_best_fit_order(corpus, data.seq_len, vocab_size)
        cut = CorpusSamples(corpus, name, data.seq_len, data.pack)
    if corpus.chat and corpus.chat.writes_date:
        hint = f"the chat template writes a date: data.chat_date={source.chat_date} on every day"
        cut.report = cut.report._replace(hints=[*cut.report.hints, hint])
    return cut


def _packs_best_fit(data: DataConfig, corpus: Corpus) -> bool:
    return data.pack and data.packing == "best_fit" and corpus.shape == "rows"


def _open_mixture(config: Config, vocab_size: int) -> tuple[list[DataSource], list[float]]:
    sources: list[DataSource] = []
    weights, paired = [], row_needs(config).paired
    problems: list[Problem] = []
    for number, part in enumerate(config.data.mixture):
        with collect(problems):
            source, weight = read_entry(part, f"data.mixture[{number}]", config.data, paired)
            if weight:
                sources.append(_open(config, source, f"data.mixture[{number}].path", vocab_size))
                weights.append(weight)
    refuse(problems)
    if not sources:
        raise RequestError(Problem("data.mixture", "every weight is 0", "give at least one entry a weight above 0"))
    return sources, weights
