"""Config -> the training stream and the validation set."""

from dataclasses import replace
from pathlib import Path

from launcher.config.schema import Config
from launcher.config.schema.data import SourceConfig
from launcher.data.cache import cache_root
from launcher.data.custom import CustomSource
from launcher.data.cutting import CutCorpus
from launcher.data.dataset import Dataset, Source
from launcher.data.files import find_files
from launcher.data.mixture import read_part
from launcher.data.pairs import Pairs
from launcher.data.sources import DEFAULT_NAME, open_corpus
from launcher.errors import Problem, RequestError, collect, refuse


def open_dataset(config: Config, vocab_size: int) -> Dataset:
    """The training stream. The first call tokenises into the cache, and later ones, in any process, only open it."""
    data = config.data
    if len(named := [key for key in ("path", "mixture", "_target_") if getattr(data, key)]) > 1:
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
    return Dataset(sources, seq_len=data.seq_len, pack=data.pack, seed=seed, weights=weights)


def open_validation(config: Config, vocab_size: int) -> Dataset | None:
    """The validation set, if there is one: each sample once, in order, and then empty ones to fill the last batch."""
    data = config.data
    if data.validation_path is None:
        return None
    if data.path == data.validation_path and Path(data.path).expanduser().is_dir():
        trained, held_out = (
            set(find_files(data.path, split, "data.path")) for split in (data.split, data.validation_split)
        )
        if trained & held_out:
            cause = f"{data.path} has no split '{data.validation_split}' apart from the training files"
            raise RequestError(Problem("data.validation_path", cause, "name the held-out files themselves"))
    source = replace(data, path=data.validation_path, split=data.validation_split)
    sources = [_open(config, source, "data.validation_path", vocab_size)]
    return Dataset(sources, seq_len=data.seq_len, pack=data.pack, seed=None, endless=False)


def _open(config: Config, source: SourceConfig, key: str, vocab_size: int) -> Source:
    corpus = open_corpus(source, key, config.model, vocab_size, cache_root(config.data.cache_dir))
    return CutCorpus(corpus, source.path or DEFAULT_NAME, config.data.seq_len, config.data.pack)


def _open_mixture(config: Config, vocab_size: int) -> tuple[list[Source], list[float]]:
    sources, weights = [], []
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
