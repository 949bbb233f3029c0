"""`checkpoint.mirror`, against a real S3 server. What is there is read with botocore, not through the product."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from s3fs import S3FileSystem

from launcher.checkpoint import Key, Metadata, folders
from launcher.checkpoint.mirror import Mirror
from launcher.checkpoint.rollback import is_repeated, roll_back
from launcher.cli.main import main
from launcher.config import compose, thaw
from launcher.errors import RequestError
from launcher.run.side_process import RunEnd, SideProcess
from launcher.run.uploads import keep_mirrored
from launcher.start.mirror import prepare_mirror
from tests.checkpoint.helpers import truncate, write_checkpoint
from tests.jobs.runs import (
    LAUNCH,
    Commands,
    assert_matches_one_process,
    launch_while,
    metrics,
    overrides,
    status,
    until,
    until_step,
)
from tests.storage.s3 import BUCKET, Relay, environment, s3_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        needs = "these tests need SeaweedFS's `weed`, which conda-forge has as seaweedfs"
        (pytest.fail if os.environ.get("LAUNCHER_TEST_S3") == "required" else pytest.skip)(needs)
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with s3_server(folder) as found:
            yield found


@pytest.fixture
def s3(server, tmp_path, monkeypatch):
    (port, client), prefix = server, tmp_path.name
    relay = Relay(port)
    for name, value in environment(relay.port, tmp_path).items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()

    def files(folder):
        listed = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/{folder}").get("Contents", [])
        keys = {one["Key"].removeprefix(f"{prefix}/{folder}"): one["Key"] for one in listed if one["Key"][-1] != "/"}
        return {name: client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for name, key in keys.items()}

    def put(name, content):
        client.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=content)

    yield SimpleNamespace(url=f"s3://{BUCKET}/{prefix}", relay=relay, files=files, put=put, client=client)
    relay.close()


def save(run, step, seed=0, elements=1000):
    weights = torch.rand(elements, generator=torch.Generator().manual_seed(seed + step))
    draft = write_checkpoint(run / "checkpoints/.draft", {Key("weight", "w"): weights}, Metadata({"step": step}), 4)
    return draft.rename(draft.with_name(f"step_{step}"))


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def request(run, url, *more):
    return compose([f"run.dir={run}", f"checkpoint.mirror={url}", *more])


def start(run, url, *more):
    """What a launch does ahead of its checks. Returns the steps that the run then has."""
    config = request(run, url, *more)
    prepare_mirror(config, config)
    return [folders.step_of(path) for path in folders.published(run / "checkpoints")]


def uploader(run, url):
    return SideProcess("The copying", keep_mirrored, 0, run_dir=run, url=url)


def test_an_upload_that_is_killed_is_not_resumed_from_and_the_next_one_sends_only_the_rest(s3, tmp_path):
    run, size = tmp_path / "run", 8 << 20
    Mirror(s3.url).upload(save(run, 1))
    second = save(run, 2, elements=size // 4)
    s3.relay.allowance = s3.relay.sent + size * 7 // 8
    process = uploader(run, s3.url)
    try:
        assert s3.relay.is_holding.wait(120)
        until(lambda: any(name.startswith("rank") for name in s3.files("step_2/")), "a file to arrive")
    finally:
        process.kill()
    s3.relay.allowance = None
    assert "manifest.json" not in s3.files("step_2/")
    assert start(tmp_path / "elsewhere", s3.url) == [1]

    before = s3.relay.sent
    assert Mirror(s3.url).upload(second) and not Mirror(s3.url).upload(second)
    assert s3.relay.sent - before < size * 7 // 8
    assert s3.files("step_2/") == files_in(second)
    assert start(tmp_path / "again", s3.url) == [2]
    assert files_in(tmp_path / "again/checkpoints/step_2") == files_in(second)


def test_another_attempt_at_a_step_neither_mixes_with_half_a_copy_nor_destroys_a_whole_one(s3, tmp_path):
    first, second = save(tmp_path / "a", 1), save(tmp_path / "b", 1, seed=5)
    s3.put("step_1/rank_0.safetensors", (second / "rank_0.safetensors").read_bytes())
    Mirror(s3.url).upload(first)
    assert s3.files("step_1/") == files_in(first)
    Mirror(s3.url).upload(second)
    assert s3.files("step_1/") == files_in(second)
    assert {name.partition("/")[2]: data for name, data in s3.files("step_1.replaced-").items()} == files_in(first)


def test_a_damaged_copy_is_named_and_passed_over(s3, tmp_path, caplog):
    for step in (1, 2):
        Mirror(s3.url).upload(saved := save(tmp_path / "run", step))
    s3.put("step_2/rank_1.safetensors", (saved / "rank_1.safetensors").read_bytes()[:-1] + b"x")
    assert start(tmp_path / "new", s3.url) == [1]
    assert f"{s3.url}/step_2/rank_1.safetensors: bytes" in caplog.text
    s3.put("step_1/manifest.json", b"{")
    with pytest.raises(RequestError, match="not a valid manifest"):
        start(tmp_path / "newer", s3.url)
    assert list((tmp_path / "newer/checkpoints").iterdir()) == []


@pytest.mark.slow
def test_a_rollback_reaches_the_mirror_and_can_fetch_its_step_from_there(s3, tmp_path):
    for step in (1, 2, 3):
        Mirror(s3.url).upload(last := save(tmp_path / "run", step))
    new = tmp_path / "new"
    assert start(new, s3.url, "checkpoint.rollback=2") == [2]
    with pytest.raises(RequestError, match=r"has step 3, and .* only step 2"):
        start(new, s3.url)
    roll_back(compose(["checkpoint.rollback=2"]), new, s3.url)
    assert start(new, s3.url) == start(tmp_path / "newer", s3.url) == [2]
    assert {name.partition("/")[2]: data for name, data in s3.files("step_3.replaced-").items()} == files_in(last)


@pytest.mark.slow
def test_a_mirror_that_cannot_be_used_is_refused_unless_the_run_has_checkpoints(s3, tmp_path, monkeypatch, caplog):
    Mirror(s3.url).upload(save(tmp_path / "run", 1))
    with pytest.raises(RequestError, match="already holds step_1"):
        start(tmp_path / "new", s3.url, "checkpoint.resume=null")
    for url, cause in (("nosuch://a", "Protocol not known"), ("runs/a", "neither a URL"), (tmp_path / "new", "own")):
        with pytest.raises(RequestError, match=cause):
            start(tmp_path / "new", url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    S3FileSystem.clear_instance_cache()
    with pytest.raises(RequestError, match=r"checkpoint\.mirror: .* cannot be used: .*signature"):
        start(tmp_path / "new", s3.url)
    assert not (tmp_path / "new").exists()
    assert start(tmp_path / "run", s3.url) == [1] and "goes on from its own checkpoints" in caplog.text


def test_a_checkpoint_that_is_pruned_during_its_upload_arrives_whole(tmp_path, monkeypatch):
    saved = save(tmp_path / "run", 1)
    expected, mirror = files_in(saved), Mirror(str(tmp_path / "mirror"))
    put = mirror._store.put_file
    monkeypatch.setattr(mirror._store, "put_file", lambda *paths: (shutil.rmtree(saved, True), put(*paths)))
    mirror.upload(saved)
    assert files_in(tmp_path / "mirror/step_1") == expected
    assert list(saved.parent.iterdir()) == []


@pytest.mark.slow
def test_uploads_outlast_an_outage_and_pass_over_a_damaged_checkpoint(s3, tmp_path, caplog):
    run = tmp_path / "run"
    truncate(save(run, 1) / "rank_0.safetensors")
    large = save(run, 2, elements=110 << 20)  # Each file goes up in several parts.
    s3.relay.is_down = True
    process = uploader(run, s3.url)
    try:
        until(lambda: "step_2 could not be copied" in caplog.text, "a failed try")
        s3.relay.is_down = False
        process.ask_to_end(is_done=True)
        assert process.wait(200) == 0
    finally:
        process.kill()
    assert s3.files("step_2/") == files_in(large) and not s3.files("step_1/")
    assert "step_1 is not copied" in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_run_killed_in_mid_upload_goes_on_from_the_mirror_on_an_empty_disk(s3, tmp_path):
    run, commands, words = tmp_path / "run", Commands(tmp_path), [f"checkpoint.mirror={s3.url}", "checkpoint.every=2"]
    assert main(overrides(2, *words, f"run.dir={run}")) == 0
    size = sum(map(len, s3.files("step_2/").values()))
    s3.relay.allowance = s3.relay.sent + size // 2
    process = commands.start(*LAUNCH, *overrides(4, *words, f"run.dir={run}"))
    try:
        until(lambda: s3.relay.is_holding.is_set() or process.poll() is not None, "the upload", seconds=400)
        assert process.poll() is None, process.said()
    finally:
        process.kill()
        process.wait()
    until(lambda: not commands.survivors(), "the uploader to end with its launch", seconds=60)
    s3.relay.allowance = None
    assert s3.files("step_4/") and "manifest.json" not in s3.files("step_4/")

    shutil.rmtree(run)
    assert main(overrides(6, *words, "parallel.dp=2", f"run.dir={run}")) == 0
    assert_matches_one_process(run, 6)
    for step in (2, 4, 6):
        assert s3.files(f"step_{step}/") == files_in(run / f"checkpoints/step_{step}")


@pytest.mark.slow
def test_a_run_whose_last_copy_fails_says_so_and_the_same_command_makes_it(s3, tmp_path, capsys):
    run = tmp_path / "run"
    assert main(overrides(2, f"run.dir={run}")) == 0
    s3.relay.is_down, command = True, overrides(3, f"run.dir={run}", f"checkpoint.mirror={s3.url}")
    assert main(command) == 1
    assert "could not be copied" in capsys.readouterr().err and status(run)["state"] == "failed"
    s3.relay.is_down = False
    assert main(command) == 0
    assert s3.files("step_3/") == files_in(run / "checkpoints/step_3")
    assert_matches_one_process(run, 3)


@pytest.mark.slow
def test_a_run_that_is_stopped_copies_the_step_that_it_saves(tmp_path):
    run = tmp_path / "run"
    words = overrides(10**6, f"checkpoint.mirror={tmp_path}/mirror", f"run.dir={run}")
    assert launch_while(lambda: (until_step(run, 2), os.kill(os.getpid(), signal.SIGTERM)), words) == 143
    (saved,) = (run / "checkpoints").iterdir()
    assert files_in(tmp_path / "mirror" / saved.name) == files_in(saved)


@pytest.mark.slow
def test_a_point_of_a_sweep_resumes_from_its_own_mirror_and_from_no_other(tmp_path):
    def sweep(name, *varied):
        words = overrides(2, f"checkpoint.mirror={tmp_path}/mirror", f"hydra.sweep.dir={tmp_path / name}", *varied)
        assert main(["-m", *words]) == 0
        return [Path(thaw(path).checkpoint.mirror) for path in sorted(tmp_path.glob(f"{name}/*/config.yaml"))]

    (other,) = sweep("a", "optim.lr=0.001")
    alike = sweep("b", "cluster.grace=100,200")
    assert len({other, *alike}) == 3
    for point, mirror in zip("01", alike, strict=True):
        assert_matches_one_process(tmp_path / "b" / point, 2)
        assert files_in(mirror / "step_2") == files_in(tmp_path / f"b/{point}/checkpoints/step_2")
    assert sweep("c", "optim.lr=0.001") == [other]
    assert metrics(tmp_path / "c/0") == metrics(tmp_path / "a/0"), "with the same times, so no step was taken again"


@pytest.mark.slow
def test_a_rollback_is_not_repeated_by_a_run_that_has_lost_its_folder(tmp_path):
    run, url, back = tmp_path / "run", str(tmp_path / "mirror"), "checkpoint.rollback=1"
    for step in (1, 2):
        Mirror(url).upload(save(run, step))
    roll_back(request(run, url, back), run, url)
    Mirror(url).upload(save(run, 3))
    shutil.rmtree(run)
    for folder in (run, tmp_path / "new"):
        again = request(folder, url, back, "cluster.rendezvous=localhost:1")
        assert start(folder, url, back, "cluster.rendezvous=localhost:1") == [3]
        roll_back(again, folder, url)
        assert is_repeated(again, folder) and list(Mirror(url).steps()) == [3, 1]

    (run / "checkpoints/.rollback").unlink()
    assert start(run, url, back) == [3, 1]
    roll_back(request(run, url, back), run, url)
    assert list(Mirror(url).steps()) == [1]


@pytest.mark.parametrize(("damaged", "more"), [([2], []), ([1, 2], []), ([2], ["checkpoint.rollback=2"])])
def test_a_damaged_checkpoint_gives_way_to_its_copy(damaged, more, tmp_path):
    run, url = tmp_path / "run", str(tmp_path / "mirror")
    for step in (1, 2):
        Mirror(url).upload(saved := save(run, step))
    expected = files_in(saved)
    for step in damaged:
        truncate(run / f"checkpoints/step_{step}/rank_0.safetensors")
    assert start(run, url, *more) == [2, 1]
    assert files_in(saved) == expected != files_in(run / "checkpoints/step_2.damaged")


def test_a_step_that_is_damaged_in_both_places_leaves_the_run_its_earlier_one(tmp_path):
    run, url = tmp_path / "run", str(tmp_path / "mirror")
    for step in (1, 2):
        Mirror(url).upload(saved := save(run, step))
    for folder in (saved, tmp_path / "mirror/step_2"):
        truncate(folder / "rank_0.safetensors")
    start(run, url)
    assert folders.newest_checkpoint(run).step == 1


def test_a_request_that_is_wrong_in_itself_fetches_nothing(tmp_path):
    Mirror(str(tmp_path / "mirror")).upload(save(tmp_path / "old", 1))
    words = [f"checkpoint.mirror={tmp_path}/mirror", f"run.dir={tmp_path}/run", "cluster.min_nodes=2"]
    assert main(["cluster.device=cpu", *words]) == 2
    assert not (tmp_path / "run").exists()


def test_uploads_outlast_an_error_of_the_runs_own_disk(tmp_path, monkeypatch, caplog):
    saved, ending = save(tmp_path / "run", 1), RunEnd()
    errors = [OSError(errno.ESTALE, "Stale file handle")]

    def published(folder):
        if errors:
            ending.set()
            raise errors.pop()
        return folders.published(folder)

    monkeypatch.setattr("launcher.run.uploads.published", published)
    assert keep_mirrored(ending, str(tmp_path / "run"), str(tmp_path / "mirror")) == 0
    assert files_in(tmp_path / "mirror/step_1") == files_in(saved) and "Stale file handle" in caplog.text


def test_without_the_stores_package_the_error_gives_the_install_command(tmp_path, monkeypatch):
    fsspec_registry = sys.modules["fsspec.registry"]
    monkeypatch.delitem(fsspec_registry._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(RequestError, match=r"pip install 'parallel-launcher\[s3\]'"):
        start(tmp_path, "s3://runs/a", "cluster.dry_run=true")
