import json
from functools import cache
from typing import NamedTuple

import pytest

from launcher.config import Config
from launcher.config.schema.data import DataConfig
from launcher.data import Dataset, open_dataset, open_validation
from launcher.errors import RequestError
from tests.data.chats import PLAIN, byte_tokenizer, stretches


class Workspace:
    """Files in the current folder, and datasets opened on them: unshuffled bytes unless told otherwise."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def config(self, path=None, tokenizer="bytes", seed=0, objective="lm", **data):
        config = Config()
        setattr(config.objective, "_target_" if "." in objective else "name", objective)
        config.model.tokenizer, config.train.seed = tokenizer, seed
        config.data = DataConfig(path=path, **{"shuffle": False, "cache_dir": str(self.folder / ".cache"), **data})
        return config

    def open(self, path=None, vocab_size=256, **settings):
        return open_dataset(self.config(path, **settings), vocab_size)

    def rows(self, path=None, **settings):
        """One epoch's token ids, without the padding."""
        dataset = self.open(path, **settings)
        samples = dataset.take(0, len(dataset))
        return [ids[:length].tolist() for ids, length in zip(samples.input_ids, samples.lengths, strict=True)]

    def texts(self, path=None, **settings):
        return [bytes(row).decode() for row in self.rows(path, **settings)]

    def refusal(self, path=None, **settings):
        with pytest.raises(RequestError) as caught:
            self.open(path, **settings)
        return str(caught.value)


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    """A folder with a tokenizer of Llama 2's habits: a BOS token, and a space put before every text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=150, special_tokens=["<s>", "</s>", "<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["the quick brown fox jumps over the lazy dog"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return str(folder)


class Read(NamedTuple):
    """The first sample, and the warnings without the source's name."""

    text: str
    learnt: list[str]
    warnings: list[str]
    dataset: Dataset


@pytest.fixture(scope="session")
def marked_tokenizer(tmp_path_factory):
    tokenizer = byte_tokenizer(["<turn>", "<stop>", "<done>", "<user>", "<bot>"])
    folder = tmp_path_factory.mktemp("marked")
    tokenizer.save_pretrained(folder)
    return str(folder), tokenizer


@pytest.fixture
def read(work, marked_tokenizer):
    """Chats through a template. `rows` is one row, a list of them, or the name of a file."""
    folder, tokenizer = marked_tokenizer

    def run(rows, template=PLAIN, **settings):
        path = rows if isinstance(rows, str) else work.write("c.jsonl", rows if isinstance(rows, list) else [rows])
        settings = {"kind": "chat", "tokenizer": folder, "vocab_size": 300, "seq_len": 1024} | settings
        dataset = work.open(path, chat_template=work.write("t.jinja", template), **settings)
        sample = dataset.take(0, 1)
        text = tokenizer.decode(sample.input_ids[0, : sample.lengths[0]])
        learnt = stretches(sample.labels[0].tolist(), tokenizer.decode)
        return Read(text, learnt, list(dataset.reports[0].warnings), dataset)

    return run


@pytest.fixture(scope="session")
def processor_of(tmp_path_factory):
    """A family's name -> a folder with its tiny processor."""
    from tests.data.processors import SAVERS

    @cache
    def folder_of(family):
        folder = tmp_path_factory.mktemp(family)
        SAVERS[family](folder)
        return folder

    return folder_of


@pytest.fixture
def processed(work, processor_of):
    """The training stream of a task, or with `held_out` its validation set."""

    def run(task, family, path, seed=0, model=None, held_out=False, **data):
        config = work.config(path, tokenizer=None, seed=seed, **{"seq_len": 400} | data)
        config.model.path, config.model.task = str(processor_of(family) if isinstance(family, str) else family), task
        config.model.config = model or {}
        dataset = open_dataset(config, 400)
        return open_validation(config, 400, dataset) if held_out else dataset

    return run
