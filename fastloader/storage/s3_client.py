"""Ranges from S3, with the credentials and settings that s3fs finds.

s3fs's `cat_file` does not tell which version of an object answered, so this uses its botocore
client. That spends about four times the CPU on a request that aiohttp does, which bounds a process
at some 700 requests a second. So it only signs a URL for each object, and the ranges go over plain
HTTP. Wherever that fails (a proxy, a private certificate authority, a bucket in another region, a
policy against signed URLs), botocore makes the request.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
import botocore.exceptions
import yarl
from fsspec.implementations.http import HTTPFileSystem

from fastloader.storage.http_client import HttpClient, check_status, validator_of
from fastloader.storage.requests import Facts, Listing, Transient, max_in_flight, timeout_s

Result = TypeVar("Result")

_SIGNED_FOR_S = 900
_REUSED_FOR_S = 300  # botocore renews temporary credentials ten minutes before they end.
_MAX_SIGNED_URLS = 1 << 14


@contextlib.contextmanager
def _botocore_errors(url: str) -> Iterator[None]:
    errors = botocore.exceptions
    try:
        yield
    except errors.ClientError as error:
        answer = error.response["ResponseMetadata"]
        status = answer["HTTPStatusCode"]
        if status in (404, 416):
            raise FileNotFoundError(url) from error
        check_status(
            url, status, error.response.get("Error", {}).get("Code"), answer["HTTPHeaders"]
        )
        raise
    except errors.NoCredentialsError as error:
        raise PermissionError(
            f"Cannot read {url!r}: no AWS credentials were found. For a public bucket, set "
            "FSSPEC_S3_ANON=true."
        ) from error
    except (errors.ReadTimeoutError, errors.ConnectTimeoutError) as error:
        raise TimeoutError from error
    except asyncio.TimeoutError:
        raise
    except errors.SSLError as error:
        raise OSError(f"Cannot read {url!r}: {error}") from error
    except (
        errors.HTTPClientError,
        errors.ConnectionError,
        errors.IncompleteReadError,
        aiohttp.ClientError,
    ) as error:
        raise Transient(f"{type(error).__name__}: {error}") from error
    except errors.BotoCoreError as error:
        raise OSError(f"Cannot read {url!r}: {error}") from error


class S3Client:
    def __init__(self, files: Any, protocol: str) -> None:
        """`files` is an asynchronous S3FileSystem, and becomes this client's."""
        self._files, self._protocol = files, protocol
        files.retries = 1
        files.config_kwargs = {
            "connect_timeout": timeout_s(),
            "read_timeout": timeout_s(),
            "max_pool_connections": max_in_flight(),
            "retries": {"total_max_attempts": 1},
            "signature_version": "s3v4",
            **files.config_kwargs,
        }
        self._connecting = asyncio.Lock()
        self._client: Any = None
        # Not by calling the class, which would add the user's headers for other servers.
        plain = object.__new__(HTTPFileSystem)
        plain.__init__(asynchronous=True, encoded=True)
        self._http = HttpClient(plain, trusts_head=True)
        self._signs = True
        self._signed: dict[tuple[str, str], tuple[str, float]] = {}

    async def _connect(self) -> Any:
        async with self._connecting:
            if self._client is None:
                client = await self._files.set_session()
                host = yarl.URL(client.meta.endpoint_url).host or ""
                if client.meta.config.proxies or (getproxies() and not proxy_bypass(host)):
                    self._signs = False
                self._client = client
        return self._client

    def _parameters(self, url: str) -> dict[str, str]:
        bucket, key, version = self._files.split_path(url)
        versioned = {"VersionId": version} if version else {}
        secrets = self._files.s3_additional_kwargs.items()
        encryption = {name: value for name, value in secrets if name.startswith("SSECustomer")}
        return {"Bucket": bucket, "Key": key, **versioned, **encryption, **self._files.req_kw}

    async def _sign(self, operation: str, url: str) -> str:
        signed, signed_at = self._signed.get((operation, url), (None, 0.0))
        if signed is None or time.monotonic() - signed_at > _REUSED_FOR_S:
            if len(self._signed) >= _MAX_SIGNED_URLS:
                self._signed.clear()
            signed = await self._client.generate_presigned_url(
                operation, self._parameters(url), _SIGNED_FOR_S
            )
            self._signed[operation, url] = signed, time.monotonic()
        return signed

    async def _attempt(
        self,
        operation: str,
        url: str,
        plainly: Callable[[str], Awaitable[Result]],
        through_botocore: Callable[[], Awaitable[Result]],
    ) -> Result:
        with _botocore_errors(url):
            if self._client is None:
                await self._connect()
            was_refused = False
            if self._signs:
                signed = await self._sign(operation, url)
                try:
                    return await plainly(signed)
                except (asyncio.TimeoutError, TimeoutError):
                    raise
                except (Transient, OSError) as error:  # Never shown: it holds the signature.
                    was_refused = isinstance(error, OSError)
            result = await through_botocore()
            if was_refused:
                self._signs = False
            return result

    async def describe(self, url: str) -> Facts | None:
        async def head() -> Facts | None:
            reply = await self._client.head_object(**self._parameters(url))
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            return Facts(reply["ContentLength"], validator_of(headers))

        if not self._parameters(url)["Key"]:
            return None
        try:
            return await self._attempt("head_object", url, self._http.describe, head)
        except FileNotFoundError:
            return None

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        async def get() -> tuple[bytes, Facts | None]:
            span = f"bytes={offset}-{offset + size - 1}"
            reply = await self._client.get_object(Range=span, **self._parameters(url))
            headers = reply["ResponseMetadata"]["HTTPHeaders"]
            total = int(reply.get("ContentRange", f"/{reply['ContentLength']}").rpartition("/")[2])
            with contextlib.closing(reply["Body"]) as body:
                if reply["ContentLength"] != size:
                    return b"", None
                return await body.read(), Facts(total, validator_of(headers))

        try:
            return await self._attempt(
                "get_object", url, lambda signed: self._http.fetch(signed, offset, size), get
            )
        except FileNotFoundError:
            return b"", None

    async def children(self, url: str) -> Listing:
        bucket, key, _ = self._files.split_path(url)
        prefix = key and key.rstrip("/") + "/"
        found: Listing = {}
        with _botocore_errors(url):
            paginator = (await self._connect()).get_paginator("list_objects_v2")
            options = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._files.req_kw}
            async for page in paginator.paginate(**options):
                found |= {entry["Key"]: "file" for entry in page.get("Contents", ())}
                found |= {entry["Prefix"]: "folder" for entry in page.get("CommonPrefixes", ())}
        names = {path.removeprefix(prefix).rstrip("/"): kind for path, kind in found.items()}
        names.pop("", None)  # The empty object that stands for a folder.
        return names

    async def close(self) -> None:
        await self._http.close()
        if self._client is not None:
            await self._client.close()
