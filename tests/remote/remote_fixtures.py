"""Servers on loopback, and data for them to serve."""

import os
import shutil
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from loopback_server import Server, free_port

from fastloader.readers.storage import requests

ROWS = np.random.default_rng(0).integers(0, 99, (256, 40, 50), np.int32)
KEY, SECRET = "test-key", "test-secret"


@pytest.fixture(scope="module")
def served_folder(tmp_path_factory):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    folder = tmp_path_factory.mktemp("served")
    server = Server(folder)
    yield folder, server
    server.close()


@pytest.fixture
def http(served_folder, request):
    """A fresh folder, its URL, and the server."""
    root, server = served_folder
    name = f"t{len(list(root.iterdir()))}"
    (root / name).mkdir()
    server.behave()
    return SimpleNamespace(folder=root / name, url=f"{server.url}/{name}", server=server)


@pytest.fixture(scope="module")
def second_server(served_folder):
    server = Server(served_folder[0])
    yield server
    server.close()


@pytest.fixture
def elsewhere(second_server):
    """Serves the files of `http` from another origin."""
    second_server.behave()
    return second_server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(requests, "_MAX_FAILURES", 3)
    monkeypatch.setenv("FASTLOADER_REMOTE_TIMEOUT", "0.3")


@pytest.fixture
def options(monkeypatch):
    """fsspec's, for HTTP."""
    conf = pytest.importorskip("fsspec.config").conf
    monkeypatch.setitem(conf, "http", {})
    return conf["http"]


@pytest.fixture(scope="module")
def s3_behind_proxy(tmp_path_factory):
    pytest.importorskip("s3fs")
    rclone = shutil.which("rclone")
    if rclone is None:
        pytest.skip("needs rclone 1.65 or later on PATH")
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    command = [rclone, "serve", "s3", folder, "--addr", f"127.0.0.1:{port}", "--config", os.devnull]
    command += ["--auth-key", f"{KEY},{SECRET}", "--dir-cache-time", "0s", "--quiet"]
    with subprocess.Popen(command, env={"HOME": str(tmp_path_factory.mktemp("home"))}) as process:
        try:
            while not _accepts(port):
                if process.poll() is not None:
                    pytest.skip("this rclone cannot serve S3")
                time.sleep(0.05)
            proxy = Server(port)
            yield folder, proxy
            proxy.close()
        finally:
            process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3(s3_behind_proxy, monkeypatch):
    """Like `http`, for a bucket. The client knows no other endpoint and no real credentials."""
    root, proxy = s3_behind_proxy
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": proxy.url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules["fsspec"].config.conf, "s3", {"endpoint_url": proxy.url})
    bucket = f"bucket{len(list(root.iterdir()))}"
    (root / bucket).mkdir()
    proxy.behave()
    return SimpleNamespace(folder=root / bucket, url=f"s3://{bucket}", server=proxy)


@pytest.fixture(params=["http", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)


def aged(path):
    """A file written within this second would be waited for before it is staged."""
    past = time.time() - 60
    for file in [path, *path.rglob("*")]:
        os.utime(file, (past, past))
    return path


def write_npy(path, rows=ROWS):
    np.save(path, rows)
    return aged(path)


def write_hdf5(path, rows=ROWS):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, chunks=(1, *rows.shape[1:]), compression=1)
    return aged(path)


def epoch_of(loader):
    return np.concatenate([batch for (batch,) in loader])
