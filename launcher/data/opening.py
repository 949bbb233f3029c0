"""Config -> the training stream and the validation set."""

from dataclasses import replace
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.schema.data import DataConfig, SourceConfig
from launcher.data.cache import cache_root
from launcher.data.custom import CustomSource, Pairs
from launcher.data.cutting import CorpusSamples, without_long_rows
from launcher.data.dataset import Dataset, DataSource
from launcher.data.files import find_files
from launcher.data.mixture import read_part
from launcher.data.overlap import shared_rows
from launcher.data.sources import DEFAULT_NAME, open_corpus
from launcher.errors import Problem, RequestError, collect, refuse
from launcher.tables import plural


def open_dataset(config: Config, vocab_size: int) -> Dataset:
    """The training stream. The first call tokenises into the cache, and later ones, in any process, only open it."""
    data = config.data
    named = [key for key in ("path", "mixture", "_target_") if getattr(data, key)]
    if len(named) > 1:
        cause = f"data.{named[0]} and data.{named[1]} both say where the data is"
        raise RequestError(Problem(f"data.{named[1]}", cause, "set only one of them"))
    if config.model.input_shape:
        return Pairs(config)
    if data.mixture:
        sources, weights = _open_mixture(config, vocab_size)
    elif data._target_:
        sources, weights = [CustomSource(config, vocab_size)], [1.0]
    else:
        sources, weights = [_open(config, data, "data.path", vocab_size)], [1.0]
    seed = config.train.seed if data.shuffle else None
    dataset = Dataset(sources, seq_len=data.seq_len, pack=data.pack, seed=seed, weights=weights)
    for number, source in enumerate(sources):
        if source.chat and dataset.chat and source.chat.template != dataset.chat.template:
            what = "an export gets another chat template than this one: that with the largest share of the mixture"
            dataset.reports[number] = source.report.with_warning(what)
    if data.validation_split != DataConfig.validation_split and data.validation_path is None:
        what = "data.validation_split is not used, since there is no data.validation_path"
        dataset.reports[0] = dataset.reports[0].with_warning(what)
    return dataset


def open_validation(config: Config, vocab_size: int, training: Dataset | None = None) -> Dataset | None:
    """The validation set, if there is one: each sample once, in order, and then empty ones to fill the last batch.

    Given `training`, its warnings count the rows that both have.
    """
    data = config.data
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
        if shared:
            count = f"{shared:,} of {plural(len(cut.corpus), 'validation row')}"
            cut.report = cut.report.with_warning(f"{count} also in the training data; the first is row {first:,}")
    return Dataset([cut], seq_len=data.seq_len, pack=data.pack, seed=None, endless=False)


def _open(config: Config, source: SourceConfig, key: str, vocab_size: int) -> CorpusSamples:
    data, name = config.data, source.path or DEFAULT_NAME
    corpus = open_corpus(source, key, config.model, vocab_size, cache_root(data.cache_dir))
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
    weights = []
    problems: list[Problem] = []
    for number, part in enumerate(config.data.mixture):
        with collect(problems):
            source, weight = read_part(part, f"data.mixture[{number}]", config.data)
            if weight:
                sources.append(_open(config, source, f"data.mixture[{number}].path", vocab_size))
                weights.append(weight)
    refuse(problems)
    if not sources:
        raise RequestError(Problem("data.mixture", "every weight is 0", "give at least one entry a weight above 0"))
    return sources, weights
