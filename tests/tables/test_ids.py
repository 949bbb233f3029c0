"""Ids, padding and labels that could be mistaken for others."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from launcher.cli.main import main
from launcher.config import compose
from tests.jobs.runs import metrics
from tests.parity.harness import expand
from tests.tables.test_requests import refusal

COMMON = (
    f"model=hf model._target_={__name__}.Users model.plan.styles.users=table data.shuffle=false train.global_batch=8 "
    "train.micro_batch=4 train.steps=1 cluster.device=cpu"
)
UNSIGNED = [2**63 + n if n % 2 else 2**60 + n for n in range(16)]


class Users(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.users, self.head = nn.Embedding(256, 4, padding_idx), nn.Linear(4, 2)

    def forward(self, input_ids):
        return self.head(self.users(input_ids).sum(dim=1))


class MaskedUsers(Users):
    def forward(self, input_ids, attention_mask):
        return self.head((self.users(input_ids) * attention_mask[..., None]).sum(dim=1))


def unsigned_rows():
    """Some mix ids that fit an int64 with ids that do not, and some have only one kind."""
    pairs = [(0, 1), (2, 4), (3, 5), (6, 7), (8, 10), (9, 11), (12, 13), (14, 15)]
    return [{"input_ids": [UNSIGNED[n] for n in pair], "labels": pair[0] % 2} for pair in pairs]


def small_rows(unlabelled=0):
    labels = [n % 2 for n in range(4)] + [-100] * unlabelled
    return [{"input_ids": [n + 1, 2 * n + 9], "labels": label} for n, label in enumerate(labels)]


def words(rows, more=""):
    return expand(f"{COMMON} model.task=custom data._target_={__name__}.{rows} {more}")


@pytest.mark.slow
def test_unsigned_ids_stay_apart_and_their_export_needs_any_ids(tmp_path, capsys):
    assert main(words("unsigned_rows", f"plugins.table.any_ids=[users] run.dir={tmp_path / 'run'}")) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "export"), "--dtype", "bf16"]) == 0
    saved = load_file(tmp_path / "export" / "model.safetensors")
    assert sorted(one % 2**64 for one in saved["users.ids"][saved["users.status"] == 2].tolist()) == sorted(UNSIGNED)
    assert (saved["users.weight"].dtype, saved["users.shows"].dtype) == (torch.bfloat16, torch.float32)
    assert main(words("small_rows", f"model.path={tmp_path / 'export'} run.dir={tmp_path / 'plain'}")) == 2
    assert "mean something else here" in capsys.readouterr().err


@pytest.mark.slow
def test_rows_with_no_label_are_in_no_metric(tmp_path):
    names = ["auc", "accuracy", "mae"]
    for count in (0, 4):
        more = f"data.args.unlabelled={count} train.global_batch={4 + count} loss.metrics=[{','.join(names)}]"
        assert main(words("small_rows", f"{more} run.dir={tmp_path / str(count)}")) == 0
    expected, found = ([metrics(tmp_path / run)[0][name] for name in names] for run in "04")
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (f"model._target_={__name__}.MaskedUsers", "would count the zeros that pad a microbatch"),
        ("model.args.padding_idx=-1", "would skip the id 255"),
    ],
)
def test_padding_that_would_be_counted_is_refused(more, message):
    assert message in refusal(compose(words("small_rows", f"plugins.table.any_ids=[users] {more}")))


def test_slots_must_be_padded_with_the_id_that_the_table_skips(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"label": 1, "input_ids": [1, 2]}\n{"label": 0, "input_ids": [3]}\n')
    slots = f"data=slots data.path={tmp_path / 'rows.jsonl'} data.cache_dir={tmp_path} data.slots.padding=63"
    assert "slots are padded with 63" in refusal(compose(expand(f"{COMMON} {slots} model.args.padding_idx=0")))
