"""The habits of web servers, mirrors, the Hugging Face hub and S3, imitated on loopback."""

import os
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from remote_fixtures import ROWS, epoch_of, write_npy

import fastloader

HABITS = {
    "an ETag on HEAD alone": {"hidden": {"GET": ["ETag"]}},
    "an ETag on GET alone": {"hidden": {"HEAD": ["ETag"]}},
    "nothing on GET": {"hidden": {"GET": ["ETag", "Last-Modified"]}},
    "nothing on HEAD": {"hidden": {"HEAD": ["ETag", "Last-Modified"]}},
    "an ETag for each method": {"mirrors": "method"},
    "two mirrors": {"mirrors": 2},
    "five mirrors": {"mirrors": 5, "validators": ["ETag"]},
    "HEAD fails": {"head": False, "head_status": 500},
    "HEAD says empty": {"head": False, "head_status": 200},
    "no size": {"tells_size": False},
    "no size and no HEAD": {"tells_size": False, "head": False},
}


def write_version(path, rows, time_s):
    os.utime(write_npy(path, rows), (time_s, time_s))


@pytest.mark.parametrize("habit", HABITS)
def test_a_server_is_read_as_fsspec_reads_it_and_its_changes_show(http, impatient, habit):
    fsspec = pytest.importorskip("fsspec")
    write_version(http.folder / "a.npy", ROWS[:40], 1e9)
    http.server.behave(**HABITS[habit])
    array = fastloader.open(url := f"{http.url}/a.npy")
    wanted = fsspec.filesystem("http").cat_file(url, 128, 128 + ROWS[:40].nbytes)
    with fastloader.DataLoader(fastloader.ArrayDataset(array), 8, num_workers=2) as loader:
        for _ in range(2):
            assert epoch_of(loader).tobytes() == wanted
        assert (loader.stats().lane, loader.stats().native_fallbacks) == ("native", {})
    write_version(http.folder / "a.npy", ROWS[40:80], 1e9 + 5)
    np.testing.assert_array_equal(array[::4], ROWS[40:80:4])


def test_mirrors_that_hold_different_files_are_not_mixed(http, elsewhere):
    for number in range(2):
        write_version(http.folder / f"{number}.npy", np.full_like(ROWS, number), 1e9)
    targets = [f"{elsewhere.url}/{http.folder.name}/{n}.npy?ticket={{ticket}}" for n in range(2)]
    array, seen = None, set()
    for ticket in range(4):
        http.server.behave(redirect=targets, ticket=ticket)
        elsewhere.behave(ticket=ticket)
        array = fastloader.open(f"{http.url}/a.npy") if array is None else array
        seen |= set(array[ticket::16, 0, 0].tolist())
    assert len(seen) == 1


def test_a_session_that_raises_for_a_status_still_finds_what_is_absent(http, options, impatient):
    options.update(client_kwargs={"raise_for_status": True})
    with pytest.raises(FileNotFoundError):
        fastloader.open(f"{http.url}/a.npy")


@pytest.mark.parametrize("moment", ["opening", "reading"])
def test_the_request_timeout_of_s3_is_tried_again(remote, moment):
    write_npy(remote.folder / "a.npy")
    array = fastloader.open(f"{remote.url}/a.npy")
    remote.server.behave(status=400, error_code="RequestTimeout", times=5)
    array = fastloader.open(f"{remote.url}/a.npy") if moment == "opening" else array
    np.testing.assert_array_equal(array[9], ROWS[9])


@pytest.mark.parametrize("event", ["ExpiredToken", "NO_PROXY"])
def test_s3_keeps_to_signed_urls(s3, monkeypatch, event):
    write_npy(s3.folder / "a.npy")
    monkeypatch.setenv("AWS_TEST_EVENT", event)  # For a client that no other test has used.
    if event == "NO_PROXY":
        monkeypatch.setenv("NO_PROXY", "localhost")
    array = fastloader.open(f"{s3.url}/a.npy")
    if event == "ExpiredToken":
        s3.server.behave(status=400, error_code=event, times=1)
        np.testing.assert_array_equal(array[1], ROWS[1])
    s3.server.take_log()
    np.testing.assert_array_equal(array[::16], ROWS[::16])
    log = s3.server.take_log()
    assert log["signed"] == log["GET"] == 16


SESSION = """<CreateSessionResult><Credentials><SessionToken>token</SessionToken>
<SecretAccessKey>session-secret</SecretAccessKey><AccessKeyId>session-key</AccessKeyId>
<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"""


def test_an_s3_express_bucket_is_signed_as_botocore_signs_it(s3, http):
    fsspec, botocore = pytest.importorskip("fsspec"), pytest.importorskip("botocore.session")
    bucket = "data--use1-az4--x-s3"
    (folder := http.folder.parent / bucket).mkdir()
    write_npy(folder / "a.npy")
    fsspec.config.conf["s3"].update(endpoint_url=http.server.url)
    http.server.behave(fixed={f"/{bucket}": SESSION, f"/{bucket}/": SESSION})

    def signer(url):
        query = dict(parse_qsl(urlsplit(url).query))
        key, _, *scope = query["X-Amz-Credential"].split("/")
        return key, scope, query.get("X-Amz-S3session-Token")

    np.testing.assert_array_equal(fastloader.open(f"s3://{bucket}/a.npy")[::50], ROWS[::50])
    sent = [text.split()[1] for text in http.server.take_log()["requests"] if "a.npy" in text]
    client = botocore.get_session().create_client("s3", endpoint_url=http.server.url)
    wanted = signer(client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a.npy"}))
    assert "s3express" in wanted[1] and all(signer(url) == wanted for url in sent)
