"""Fetches ranges from S3, with the credentials and settings that s3fs finds.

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

import aiohttp
import botocore.exceptions

from fastloader.readers.storage.http_client import (
    check_status,
    facts_in,
    is_proxied,
    private_client,
)
from fastloader.readers.storage.requests import (
    Facts,
    Listing,
    Transient,
    max_in_flight,
    remember,
    timeout_s,
)

Result = TypeVar("Result")

_SIGNED_FOR_S = 900
_REUSED_FOR_S = 300  # botocore renews temporary credentials ten minutes before they end.
_REFUSED_FOR_S = 60  # botocore serves a bucket so long after it refuses a new signature.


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
        code = error.response.get("Error", {}).get("Code")
        check_status(url, status, code, answer["HTTPHeaders"])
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


def _keep_version_4(signature_version: Any, **event: Any) -> str | None:
    """botocore would sign URLs by version 2, which newer buckets refuse.

    Setting version 4 for the client would also keep S3 Express from its own kind of signature.
    """
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class S3Client:
    def __init__(self, files: Any) -> None:
        """`files` is an asynchronous S3FileSystem, and becomes this client's."""
        self._files = files
        files.retries = 1
        files.config_kwargs = {
            "connect_timeout": timeout_s(),
            "read_timeout": timeout_s(),
            "max_pool_connections": max_in_flight(),
            "retries": {"total_max_attempts": 1},
            **files.config_kwargs,
        }
        self._connecting = asyncio.Lock()
        self._client: Any = None
        self._http = private_client(trusts_head=True)
        self._signs = True
        self._signed: dict[tuple[str, str], tuple[str, float]] = {}
        self._refused_until_s: dict[str, float] = {}

    async def _connect(self) -> Any:
        async with self._connecting:
            if self._client is None:
                client = await self._files.set_session()
                client.meta.events.register_first("choose-signer.s3", _keep_version_4)
                has_proxy = client.meta.config.proxies or is_proxied(client.meta.endpoint_url)
                self._signs = not has_proxy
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
            signed = await self._client.generate_presigned_url(
                operation, self._parameters(url), _SIGNED_FOR_S
            )
            remember(self._signed, (operation, url), (signed, time.monotonic()))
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
            bucket, refusals = self._files.split_path(url)[0], 0
            signs = self._signs and time.monotonic() >= self._refused_until_s.get(bucket, 0)
            while signs and refusals < 2:  # A token may have ended before its signature.
                signed = await self._sign(operation, url)
                # Neither error is ever shown: it holds the signature.
                try:
                    return await plainly(signed)
                except (asyncio.TimeoutError, TimeoutError):
                    raise
                except Transient:
                    break
                except OSError:
                    refusals += 1
                    if self._signed.get((operation, url), ("",))[0] == signed:
                        del self._signed[operation, url]
            result = await through_botocore()
            if refusals == 2:
                self._refused_until_s[bucket] = time.monotonic() + _REFUSED_FOR_S
            return result

    async def _get(self, url: str, offset: int, size: int) -> tuple[bytes | None, Facts]:
        """Asks botocore. The bytes are None if the object is too short."""
        span = f"bytes={offset}-{offset + size - 1}"
        reply = await self._client.get_object(Range=span, **self._parameters(url))
        total = int(reply.get("ContentRange", f"/{reply['ContentLength']}").rpartition("/")[2])
        with contextlib.closing(reply["Body"]) as body:
            data = await body.read() if reply["ContentLength"] == size else None
        return data, facts_in(reply["ResponseMetadata"]["HTTPHeaders"], total)

    async def describe(self, url: str) -> Facts | None:
        async def head() -> Facts | None:
            try:
                reply = await self._client.head_object(**self._parameters(url))
            except botocore.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 400:
                    raise
                return (await self._get(url, 0, 1))[1]  # Only a body tells the cause.
            return facts_in(reply["ResponseMetadata"]["HTTPHeaders"], reply["ContentLength"])

        if not self._parameters(url)["Key"]:
            return None
        try:
            return await self._attempt("head_object", url, self._http.describe, head)
        except FileNotFoundError:
            return None

    async def fetch(self, url: str, offset: int, size: int) -> tuple[bytes, Facts | None]:
        async def get() -> tuple[bytes, Facts | None]:
            data, facts = await self._get(url, offset, size)
            return (b"", None) if data is None else (data, facts)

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
        names.pop("", None)  # This empty object stands for a folder.
        return names

    async def close(self) -> None:
        await self._http.close()
        if self._client is not None:
            await self._client.close()
