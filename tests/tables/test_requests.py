"""What is refused, and what `launch verify` makes of tables."""

import pytest

from launcher import plugin
from launcher.config import compose
from launcher.errors import RequestError
from launcher.testing import assert_parity
from launcher.topology import resolve_topology
from launcher.training.preflight import preflight
from launcher.verification import verify
from tests.parity.harness import expand
from tests.tables.harness import ANY_IDS, EVICTING, config_for, words

CHANGED = "model._target_=tests.tables.plain.changed_clicks model.args.change"
LLAMA = (
    "model=tiny model.config.tie_word_embeddings=false model.plan.styles.embed_tokens=table data.seq_len=16 "
    "cluster.device=cpu cluster.backend=gloo"
)


def refusal(config):
    with pytest.raises(RequestError) as caught:
        preflight(config, resolve_topology(config.parallel))
    return str(caught.value)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("model.plan.styles.top=table", "top is a Sequential, which cannot be a table"),
        (f"{CHANGED}=tied", "tables.tiny has a weight with two names"),
        (f"{CHANGED}=max_norm", "tables.tiny has max_norm"),
        (f"{CHANGED}=scale_grad_by_freq", "tables.tiny has scale_grad_by_freq"),
        ("model._target_=tests.tables.plain.ReadsWeight", "reads the weight of tables.tiny other than by a lookup"),
        ("engine=deepspeed", "deepspeed cannot train the table"),
        ("plugins.table.optimiser=sgd", "optimizer"),
        ("plugins.table.optimizer=adamw", "use one of sgd, adagrad, adam"),
        ("plugins.table.admit_after=2", "plugins.table.any_ids=[NAME]"),
        ("plugins.table.any_ids=[singel]", "did you mean 'single'"),
        (f"{ANY_IDS} plugins.table.decay=0", "above 0 and at most 1"),
        (f"{ANY_IDS} plugins.table.admit_after=2 plugins.table.admit_probability=0.5", "set only one"),
        (f"{ANY_IDS} plugins.table.evict_every=5", "nothing decays or is evicted"),
        (f"{ANY_IDS} plugins.table.click_weight=5", "also set plugins.table.min_score"),
    ],
)
def test_refusals(more, message):
    assert message in refusal(config_for(more))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("model.config.tie_word_embeddings=true", "has a weight with two names"),
        ("plugins.table.any_ids=[embed_tokens]", "would count the padding"),
        ("model.plan.styles.embed_tokens=embedding plugins.table.host=true", "no module has the style table"),
        ("loss.metrics=[auc]", "one label a row"),
    ],
)
def test_refusals_for_a_language_model(more, message):
    assert message in refusal(compose(expand(f"{LLAMA} {more}")))


def test_the_style_is_refused_without_its_plugin(monkeypatch):
    others = {name: kind for name, kind in plugin.installed_plugins().items() if name != "table"}
    monkeypatch.setattr(plugin, "installed_plugins", lambda: others)
    assert "no installed plugin serves the style table" in refusal(config_for())


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "dp=2 model.args.mode=max train.precision=bf16",
        f"sharding=3 {ANY_IDS} {EVICTING} plugins.table.optimizer=adagrad",
        f"dp=2 {ANY_IDS} model.args.capacity=19 plugins.table.admit_probability=0.01 train.precision=fp16",
        "dp=2 model.freeze=[top,tables.bag] optim=sgd",
    ],
)
def test_verify(more):
    assert_parity(*words(more), plugin="table")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "mp=2 pp=2 sequence_parallel=true",
        "dp=2 pp=2 schedule=zero_bubble train.recompute=true",
        "sep=2 sharding=2 sharding_stage=3 data.pack=true",
        "cp=2 optim=muon",
    ],
)
def test_the_embedding_of_a_language_model_on_the_other_axes(layout):
    assert_parity(*expand(f"{LLAMA} {layout}"), plugin="table")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "mp=2 pp=2 train.recompute=true",
        "sharding=2 sharding_stage=3 train.recompute=selective",
        "dp=2 train.compile=true train.compile_backend=aot_eager",
    ],
)
def test_tables_inside_the_layers(layout):
    deep = f"model._target_=tests.tables.plain.Deep plugins.table.any_ids=[tables.0.table] {EVICTING} {layout}"
    assert_parity(*words(f"{deep} loss.metrics=[auc]", tables="table"), plugin="table")


@pytest.mark.slow
def test_beside_exact_dropout_and_split_convolutions():
    model = "model._target_=tests.tables.plain.Convolving model.plan.styles.filters=spatial train.dropout=exact"
    verdict = verify(config_for(f"{model} dp=2 sep=2 loss.metrics=[auc]"))
    assert verdict.ok and not any("dropout is off" in note for note in verdict.trial.notes)


def lose_a_term(trainer):
    rows = trainer.engine._tables[0]
    add_term = rows.add_term
    rows.add_term = lambda *term: add_term(*term) if trainer.groups.rank == 0 else None


def update_too_far(trainer):
    rate_of = trainer.engine.optimizer.rate_of
    trainer.engine.optimizer.rate_of = lambda name: 1.01 * rate_of(name)


def never_evict(trainer):
    trainer.engine._tables[1].evict = lambda: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tamper", "more", "failure"),
    [
        (lose_a_term, "", ("gradient", "tables.single.weight")),
        (update_too_far, ANY_IDS, ("update", "tables.single.weight")),
        (never_evict, f"{ANY_IDS} plugins.table.decay=0.9", ("state", "tables.bag.shows")),
    ],
)
def test_verify_finds_a_planted_fault(tamper, more, failure):
    verdict = verify(config_for(f"dp=2 {more}"), tamper=tamper)
    assert failure in [(finding.kind, finding.name) for finding in verdict.failures]
