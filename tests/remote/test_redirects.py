"""Where a redirect leads is remembered, and credentials stay with their origin."""

import base64
import time
import zipfile

import numpy as np
import pytest
from remote_fixtures import ROWS, write_npy

import fastloader

aiohttp = pytest.importorskip("aiohttp")
yarl = pytest.importorskip("yarl")
# aiohttp is giving up `auth=`, which programs still pass.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SECRET = "sesame"
BASIC = base64.b64encode(f"me:{SECRET}".encode()).decode()
HEADERS = {"X-Token": SECRET, "Authorization": f"Bearer {SECRET}", "Cookie": f"a={SECRET}"}


def session(**own):
    async def get_client(**options):
        return aiohttp.ClientSession(**own, **options)

    return {"get_client": get_client}


async def session_with_jar(**options):
    """A cookie knows its host, but not its port."""
    jar = aiohttp.CookieJar(unsafe=True)
    jar.update_cookies({"a": SECRET}, yarl.URL("http://127.0.0.1/"))
    return aiohttp.ClientSession(cookie_jar=jar, **options)


async def add_token(request, handler):
    request.headers["X-Token"] = SECRET
    return await handler(request)


def tracing():
    async def on_start(session, context, request):
        request.headers["X-Token"] = SECRET

    config = aiohttp.TraceConfig()
    config.on_request_start.append(on_start)
    return [config]


WAYS = {
    "headers": lambda: {"headers": HEADERS},
    "auth": lambda: {"auth": aiohttp.BasicAuth("me", SECRET)},
    "cookies": lambda: {"cookies": {"a": SECRET}},
    "params": lambda: {"params": {"key": SECRET}},
    "middleware": lambda: {"middlewares": [add_token]},
    "client headers": lambda: {"client_kwargs": {"headers": HEADERS}},
    "client auth": lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("me", SECRET)}},
    "client cookies": lambda: {"client_kwargs": {"cookies": {"a": SECRET}}},
    "client middleware": lambda: {"client_kwargs": {"middlewares": [add_token]}},
    "client tracing": lambda: {"client_kwargs": {"trace_configs": tracing()}},
    "session headers": lambda: session(headers=HEADERS),
    "session auth": lambda: session(auth=aiohttp.BasicAuth("me", SECRET)),
    "session cookies": lambda: session(cookies={"a": SECRET}),
    "session jar": lambda: {"get_client": session_with_jar},
    "url": dict,
}
if not hasattr(aiohttp, "ClientMiddlewareType"):  # Clients have them from version 3.12 on.
    del WAYS["middleware"], WAYS["client middleware"]


def with_secret(server):
    return [SECRET in text or BASIC in text for text in server.take_log()["requests"]]


@pytest.mark.parametrize("form", ["{}/a.npy", "zip://a.npy::{}/a.zip"], ids=["plain", "chain"])
@pytest.mark.parametrize("way", WAYS)
def test_credentials_do_not_follow_a_redirect_to_another_origin(
    http, elsewhere, options, way, form
):
    with zipfile.ZipFile(http.folder / "a.zip", "w") as archive:
        archive.write(write_npy(http.folder / "a.npy", ROWS[:8]), "a.npy")
    options.update(WAYS[way]())
    name = "a.zip" if "::" in form else "a.npy"
    http.server.behave(redirect=f"{elsewhere.url}/{http.folder.name}/{name}")
    url = http.url.replace("//", f"//me:{SECRET}@") if way == "url" else http.url
    np.testing.assert_array_equal(fastloader.open(form.format(url))[::3], ROWS[:8:3])
    assert set(with_secret(http.server)) == {True}
    assert set(with_secret(elsewhere)) == {False}


@pytest.mark.parametrize("way", ["headers", "client headers", "session headers", "url"])
def test_nor_do_they_where_zarr_reads_the_chunks(http, elsewhere, options, way):
    zarr = pytest.importorskip("zarr", "3")
    words = np.array(["a", "bc", "def"])
    zarr.create_array(http.folder / "a.zarr", data=words, zarr_format=2, chunks=(2,))
    options.update(WAYS[way]())
    http.server.behave(redirect=elsewhere.url + "{}")
    url = http.url.replace("//", f"//me:{SECRET}@") if way == "url" else http.url
    array = fastloader.open(f"{url}/a.zarr")
    assert not array.native and array[:].tolist() == words.tolist()
    assert set(with_secret(http.server)) == {True}
    assert set(with_secret(elsewhere)) == {False}


@pytest.mark.parametrize("way", [way for way in WAYS if way != "params"])
def test_credentials_follow_a_redirect_within_the_origin(http, options, way):
    write_npy(http.folder / "a.npy")
    options.update(WAYS[way]())
    http.server.behave(redirect=f"{http.url}/a.npy", only="moved")
    url = http.url.replace("//", f"//me:{SECRET}@") if way == "url" else http.url
    np.testing.assert_array_equal(fastloader.open(f"{url}/moved.npy")[::50], ROWS[::50])
    assert set(with_secret(http.server)) == {True}


def test_a_cookie_for_the_other_host_goes_there(http, elsewhere, options):
    async def get_client(**options):
        client = aiohttp.ClientSession(cookies={"everywhere": SECRET}, **options)
        client.cookie_jar.update_cookies({"theirs": "1"}, yarl.URL("http://localhost/"))
        return client

    write_npy(http.folder / "a.npy")
    options.update(get_client=get_client, headers={"User-Agent": "mine"})
    http.server.behave(redirect=f"http://localhost:{elsewhere.port}{{}}")
    np.testing.assert_array_equal(fastloader.open(f"{http.url}/a.npy")[1], ROWS[1])
    for text in elsewhere.take_log()["requests"]:
        assert "Cookie: theirs=1\r\n" in text and "User-Agent: mine" in text


def test_the_target_is_remembered_until_it_is_refused(http, elsewhere):
    write_npy(http.folder / "a.npy")
    redirect = elsewhere.url + "{}?ticket={ticket}"
    http.server.behave(redirect=redirect, ticket=1)
    elsewhere.behave(ticket=1)
    array = fastloader.open(f"{http.url}/a.npy")
    np.testing.assert_array_equal(array[::8], ROWS[::8])
    assert http.server.take_log()["GET"] == 0
    http.server.behave(redirect=redirect, ticket=2)
    elsewhere.behave(ticket=2)
    np.testing.assert_array_equal(array[1::8], ROWS[1::8])
    assert http.server.take_log()["GET"] == 1


def test_a_redirect_that_leads_to_a_new_file_is_seen_by_the_next_pass(http, elsewhere):
    write_npy(http.folder / "0.npy", ROWS[:8])
    write_npy(http.folder / "1.npy", ROWS[8:16])
    http.server.behave(redirect=f"{elsewhere.url}/{http.folder.name}/0.npy")
    dataset = fastloader.ArrayDataset(fastloader.open(f"{http.url}/latest.npy"))
    with fastloader.DataLoader(dataset, 8) as loader:
        np.testing.assert_array_equal(next(iter(loader))[0], ROWS[:8])
        http.server.behave(redirect=f"{elsewhere.url}/{http.folder.name}/1.npy")
        np.testing.assert_array_equal(next(iter(loader))[0], ROWS[8:16])


@pytest.mark.slow
def test_a_quota_is_waited_for(http, elsewhere, impatient):
    for number in range(12):
        write_npy(http.folder / f"{number}.npy", ROWS[number : number + 1])
    http.server.behave(redirect=elsewhere.url + "{}", quota=4)
    started_s = time.monotonic()
    np.testing.assert_array_equal(fastloader.open(f"{http.url}/{{0..11}}.npy"), ROWS[:12])
    assert http.server.take_log()["refused"] and time.monotonic() - started_s > 1
