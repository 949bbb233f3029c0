"""Before launch, for rows that are a model's keyword arguments: whether the model takes them, alone and together."""

import logging

from launcher.config import Config
from launcher.data import Dataset
from launcher.data.keywords import KeywordSource
from launcher.models.blueprint import Blueprint

log = logging.getLogger(__name__)


def check_rows(config: Config, blueprint: Blueprint, dataset: Dataset) -> None:
    inputs = blueprint.inputs
    if inputs is None:
        return
    sources = (getattr(source, "whole", source) for source in dataset.sources)
    rows = [row for source in sources if isinstance(source, KeywordSource) for row in source.checked_rows()]
    for row in rows:
        inputs.check(row)
    if unused := dict.fromkeys(name for row in rows for name in inputs.unused(row)):
        log.warning("the model does not take these entries of the rows, so they are not used: %s", ", ".join(unused))
