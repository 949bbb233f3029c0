"""The hub's commit is frozen before launch, against a hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from launcher.checkpoint.export_tokenizer import byte_tokenizer
from launcher.cli.main import main
from launcher.config import thaw
from tests.checkpoint.models import make_model
from tests.checkpoint.published.folders import rewrite, tensors_in
from tests.jobs.runs import LAUNCH, status

OLD, NEW = "a" * 40, "b" * 40
RUN = "model=hf model.path=org/tiny data.seq_len=16 train.global_batch=2 cluster.device=cpu model.freeze=[layers.0]"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server, words = self.server, self.path.partition("?")[0].strip("/").split("/")
        server.requests.append((self.path, server.run_has_begun()))
        is_api = words[0] == "api"
        kind, revision, *rest = (words[4:] or ["revision", "main"]) if is_api else [*words[2:], None]
        commit = server.refs.get(revision, revision)
        if commit not in server.commits:
            return self._reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in server.commits[commit].iterdir()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "revision":
            return self._reply(200, json.dumps({"id": "org/tiny", "sha": commit}).encode())
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return self._reply(200, json.dumps(tree).encode())
        if rest[0] not in files:
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(200, files[rest[0]], {"X-Repo-Commit": commit, "ETag": tags[rest[0]]})

    do_HEAD = do_GET

    def _reply(self, code, body, headers=None):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, run):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.refs, server.commits = [], {"main": OLD, "first": OLD}, {}
    server.run_has_begun = lambda: (run / "status.json").exists() and status(run)["state"] == "running"
    for seed, commit in enumerate((OLD, NEW)):
        folder = server.commits[commit] = tmp_path / commit
        make_model("llama", seed, vocab_size=256).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        (folder / "LICENSE").write_text(commit)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def launch(words, expected=0, **more):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home"), **more}
        env = os.environ | env | {"HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([*LAUNCH, *words.split()], env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == expected, done.stdout + done.stderr
        return done.stdout + done.stderr

    server.launch = launch
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_run_keeps_its_commit_and_its_ranks_ask_the_hub_nothing(hub, run, tmp_path):
    hub.launch(f"{RUN} parallel.mp=2 train.steps=1 run.dir={run}")
    assert thaw(run / "config.yaml").model.revision == OLD
    assert hub.requests
    assert not [path for path, has_begun in hub.requests if has_begun]

    hub.refs["main"] = NEW
    hub.launch(f"{RUN} train.steps=1 run.dir={tmp_path / 'later'}")
    assert thaw(tmp_path / "later/config.yaml").model.revision == NEW
    hub.requests.clear()
    hub.launch(f"{RUN} train.steps=2 run.dir={run}")
    assert not hub.requests
    hub.launch(f"export {run} out")
    assert (tmp_path / "out/LICENSE").read_text() == OLD
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_in(tmp_path / "out")[name], tensors_in(hub.commits[OLD])[name])

    hub.launch(f"{RUN} train.steps=1 run.dir={tmp_path / 'offline'}", HF_HUB_OFFLINE="1")
    assert thaw(tmp_path / "offline/config.yaml").model.revision == NEW
    assert "has no commit, branch or tag 'last'" in hub.launch(f"{RUN} model.revision=last", expected=2)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_sweep_over_revisions_finds_its_points_again(hub, tmp_path):
    hub.refs["main"] = NEW
    for _ in range(2):
        hub.launch(f"-m {RUN} train.steps=1 model.revision=first,main hydra.sweep.dir={tmp_path / 'sweep'}")
        frozen = sorted((tmp_path / "sweep").glob("*/config.yaml"))
        assert [thaw(file).model.revision for file in frozen] == [OLD, NEW]


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_models_own_code_is_that_of_the_commit(hub, run, tmp_path):
    hub.refs["main"] = NEW
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    rewrite(hub.commits[OLD], model_type="own_llama", auto_map=classes)
    (hub.commits[OLD] / "own.py").write_text(OWN_CODE)
    hub.launch(f"{RUN} model.revision=first model.trust_remote_code=true train.steps=1 run.dir={run}")
    assert not [path for path, has_begun in hub.requests if has_begun]
    assert "Not checked" in hub.launch(f"export {run} out")
    assert (tmp_path / "out/own.py").read_text() == OWN_CODE


def test_a_revision_of_a_folder_is_refused(tmp_path, capsys):
    make_model("llama").save_pretrained(tmp_path / "base")
    assert main(["model=hf", "model.path=base", "model.revision=main"]) == 2
    assert "model.revision: is for a hub id" in capsys.readouterr().err
