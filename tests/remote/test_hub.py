"""hf:// URLs, against an imitation of the hub on loopback. huggingface_hub is the oracle."""

import json
import socket

import numpy as np
import pytest
from remote_fixtures import write_npy

import fastloader

pytestmark = pytest.mark.imports("huggingface_hub")
fsspec = pytest.importorskip("fsspec")
huggingface_hub = pytest.importorskip("huggingface_hub")
SAMPLES = np.random.default_rng(0).integers(0, 255, (200, 100_000), np.uint8)


@pytest.fixture
def hub(http, elsewhere, monkeypatch):
    """The URL of a repository. As the hub does, it redirects to a server that holds the files."""
    repository = f"datasets/me/{http.folder.name}"
    size = write_npy(http.folder / "a b.npy", SAMPLES).stat().st_size
    api = {
        f"/api/{repository}": {"id": f"me/{http.folder.name}"},
        f"/api/{repository}/tree/main": [
            {"type": "file", "path": "a b.npy", "size": size, "oid": "1"}
        ],
    }
    http.server.behave(
        fixed={path: json.dumps(answer) for path, answer in api.items()},
        only="/resolve/main/a%20b.npy",
        redirect=f"{elsewhere.url}/{http.folder.name}/a%20b.npy",
    )
    look_up = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        assert host == "127.0.0.1", f"a test must not reach {host}"
        return look_up(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    # The first two are what HF_ENDPOINT sets at import. With only one, it asks the real hub.
    settings = {
        "ENDPOINT": http.server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": http.server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": http.server.url, "token": "sesame"})
    return f"hf://{repository}"


def test_only_the_samples_are_downloaded_and_the_hub_is_left_alone(hub, http, elsewhere):
    array = fastloader.open(f"{hub}/*.npy")
    opening = http.server.take_log()["requests"]
    assert all("Bearer sesame" in text for text in opening)
    np.testing.assert_array_equal(array[::10], SAMPLES[::10])
    log = elsewhere.take_log()
    assert log["bytes"] < 1.05 * SAMPLES[::10].nbytes and not log["authorized"]
    assert http.server.take_log()["requests"] == []
    with fsspec.open(f"{hub}/a b.npy", cache_type="none") as file:
        file.seek(128)
        assert array[0].tobytes() == file.read(100_000)


def test_what_the_hub_lacks_is_not_found(hub):
    with pytest.raises(FileNotFoundError, match=r"b\.npy"):
        fastloader.open(f"{hub}/b.npy")


def test_another_file_system_does_not_read_ahead(hub, elsewhere):
    class Other(huggingface_hub.HfFileSystem):
        protocol = "other"

    fsspec.register_implementation("other", Other, clobber=True)
    fsspec.config.conf["other"] = fsspec.config.conf["hf"]
    try:
        array = fastloader.open(f"{hub.replace('hf:', 'other:')}/a b.npy")
        np.testing.assert_array_equal(array[::50], SAMPLES[::50])
    finally:
        del fsspec.config.conf["other"]
    assert elsewhere.take_log()["bytes"] < 1.2 * SAMPLES[::50].nbytes
