"""fsspec's and AWS's settings reach every request."""

import pickle
import ssl
import zipfile

import pytest
from record_writers import assert_same
from remote_fixtures import KEY, ROWS, SECRET, epoch_of, write_npy

import fastloader
from fastloader import ArrayDataset, DataLoader

fsspec = pytest.importorskip("fsspec")
aiohttp = pytest.importorskip("aiohttp")
TOKEN = {"X-Token": "sesame"}


async def session_with_token(**options):
    return aiohttp.ClientSession(headers=TOKEN, **options)


@pytest.mark.parametrize(
    "options",
    [{"headers": TOKEN}, {"client_kwargs": {"headers": TOKEN}}, {"get_client": session_with_token}],
    ids=lambda options: next(iter(options)),
)
def test_fsspecs_http_options_apply(http, monkeypatch, options):
    write_npy(http.folder / "a.npy")
    http.server.behave(token="sesame")
    with pytest.raises(PermissionError, match="401"):
        fastloader.open(f"{http.url}/a.npy")
    monkeypatch.setitem(fsspec.config.conf, "http", options)
    assert_same(fastloader.open(f"{http.url}/*.npy")[::50], ROWS[::50])


def test_options_set_in_code_stay_with_the_array_and_reach_new_interpreters(http, monkeypatch):
    write_npy(http.folder / "a.npy")
    http.server.behave(token="sesame")
    with monkeypatch.context() as patch:
        patch.setitem(fsspec.config.conf, "http", {"headers": TOKEN})
        patch.setitem(fsspec.config.conf, "ftp", {"does not pickle": ssl.create_default_context()})
        dataset = ArrayDataset(fastloader.open(f"{http.url}/a.npy"))
    options = {"worker_mode": "process", "multiprocessing_context": "forkserver"}
    with DataLoader(dataset, 64, num_workers=1, **options) as loader:
        assert_same(epoch_of(loader), ROWS)
    assert b"sesame" not in pickle.dumps(dataset)


@pytest.mark.parametrize("place", ["fsspec", "profile"])
def test_s3_credentials_are_found_where_s3fs_finds_them(s3, monkeypatch, tmp_path, place):
    write_npy(s3.folder / "a.npy")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(PermissionError, match="no AWS credentials"):
        fastloader.open(f"{s3.url}/a.npy")
    (tmp_path / "keys").write_text(f"[p]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    options = {"key": KEY, "secret": SECRET} if place == "fsspec" else {"profile": "p"}
    fsspec.config.conf["s3"].update(options)
    assert_same(fastloader.open(f"{s3.url}/a.npy")[::50], ROWS[::50])


def test_a_public_bucket_needs_no_credentials(s3, http, monkeypatch):
    """To a reader with no signature, a bucket is a web server."""
    write_npy(http.folder / "a.npy")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fsspec.config.conf["s3"].update(anon=True, endpoint_url=http.server.url)
    assert_same(fastloader.open(f"s3://{http.folder.name}/a.npy")[::50], ROWS[::50])


def test_headers_for_web_servers_are_not_sent_to_s3(s3, monkeypatch):
    write_npy(s3.folder / "a.npy")
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": TOKEN})
    s3.server.behave(token=False)
    array = fastloader.open(f"{s3.url}/a.npy")
    assert_same(array[::50], ROWS[::50])
    assert s3.server.take_log()["refused"] == 0


def test_options_reach_each_link_of_a_chained_url(http, monkeypatch):
    with zipfile.ZipFile(http.folder / "a.zip", "w") as archive:
        archive.write(write_npy(http.folder / "a.npy"), "a.npy")
    http.server.behave(token="sesame")
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": TOKEN})
    assert_same(fastloader.open(f"zip://a.npy::{http.url}/a.zip")[9], ROWS[9])
