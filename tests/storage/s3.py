"""SeaweedFS's S3 server on loopback, behind a relay that can hold up or refuse what clients send."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from tests.jobs.runs import until
from tests.ports import free_ports

LOOPBACK, BUCKET = "127.0.0.1", "runs"
KEY, SECRET = "dummy-key", "dummy-secret"


def environment(port, folder):
    """With these a client asks nobody else, for data or for credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "no_config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "no_credentials"),
        "NO_PROXY": LOOPBACK,
        "no_proxy": LOOPBACK,
    }


@contextmanager
def s3_server(folder):
    """Yields its port, and a client of botocore's own that goes there directly."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {"ip": LOOPBACK, "ip.bind": LOOPBACK, "master.telemetry": "false", "s3.port.iceberg": 0}
    options |= {"dir": folder, "s3": "true", "s3.config": folder / "users.json", "master.volumeSizeLimitMB": 512}
    options |= {"master.peers": "none", "volume.preStopSeconds": 0}
    options |= {f"{part}.localSocket": folder / f"{part}.sock" for part in ("s3", "filer")}
    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://{LOOPBACK}:{ports['s3.port']}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )

    def takes_files():
        assert server.poll() is None, (folder / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            with suppress(client.exceptions.BucketAlreadyExists, client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=BUCKET)
            return client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(10_000))

    with (folder / "log").open("w") as log:
        command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        until(takes_files, "the S3 server", seconds=120)
        yield ports["s3.port"], client
    finally:
        server.kill()
        server.wait()


class Relay:
    """Set `allowance` to hold uploads up after that many more bytes, and `is_down` to answer as a failing store."""

    def __init__(self, target):
        self.allowance, self.is_down, self.sent, self.refused = None, False, 0, 0
        self.is_holding = threading.Event()
        self._target, self._listener = target, socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection((LOOPBACK, self._target))
                threading.Thread(target=self._pass, args=(client, server, True), daemon=True).start()
                threading.Thread(target=self._pass, args=(server, client, False), daemon=True).start()

    def _pass(self, source, sink, is_upwards):
        with suppress(OSError):
            is_held = False
            while data := source.recv(1 << 16):
                if is_upwards and self.is_down:
                    self.refused += 1
                    source.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    break
                if is_upwards and (is_held := is_held or (self.allowance is not None and self.sent > self.allowance)):
                    self.is_holding.set()
                    continue
                self.sent += len(data) if is_upwards else 0
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
