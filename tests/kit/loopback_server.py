"""An HTTP server on loopback that can be slow and unreliable. It runs as a process of its own.

It serves a folder, or passes requests on to another loopback server. PUT /.settings changes how it
behaves, and GET /.log gives and clears what it has served.
"""

import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
from email.utils import formatdate
from http.client import HTTPConnection
from urllib.parse import quote, unquote

DEFAULTS = {
    "latency_s": 0.0,
    "drop": 0.0,  # The share of requests whose connection is cut, before or within the answer.
    "busy": 0.0,  # The share that are answered 503.
    "stall": False,  # True, or the method that is never answered.
    "status": None,  # The answer to every request.
    "ranges": True,
    "head": True,
    "listing": True,
    "validators": ["ETag", "Last-Modified"],
    "refuse_signed_urls": False,
    "token": None,  # The value of X-Token that a request must have. False if it may have none.
    "only": "",  # What a path must hold for `status`, `stall` and `redirect` to apply.
    "times": -1,  # How many requests those apply to.
    "headers": {},  # Added to every answer.
    "redirect": None,  # Where requests are sent, or a list to take in turn. "{}" is their path.
    "head_status": 405,  # Where `head` is off.
    "most_bytes": None,  # Of a range in one answer.
    "error_code": None,  # S3's, in the body that goes with `status`.
    "hidden": {},  # By method, the headers that its answers lack.
    "tells_size": True,  # In Content-Range.
    "mirrors": None,  # What the ETag depends on too: "method", or a number of servers in turn.
    "quota": None,  # How many redirects a second are given. The rest are answered 429.
    "ticket": None,  # What "{ticket}" in `redirect` stands for, and a URL with one must have.
    "fixed": {},  # By path, the body that is always given for it.
}


class Server:
    """The handle that a test holds."""

    def __init__(self, target):
        """`target` is a folder, or the port of the server behind."""
        command = [sys.executable, __file__, str(target)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self._process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}"

    def _call(self, method, path, body=None):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path, body)
            return json.load(connection.getresponse())

    def behave(self, **settings):
        """Everything that is not given goes back to its default."""
        assert settings.keys() <= DEFAULTS.keys()
        self._call("PUT", "/.settings", json.dumps(settings))

    def take_log(self):
        """Requests by method, bytes of bodies, the most that were open at once, and their text."""
        return self._call("GET", "/.log")

    def close(self):
        self._process.communicate()


class _Service:
    def __init__(self, target):
        self.target = target
        self.settings = dict(DEFAULTS)
        self.luck = random.Random(0)
        self.in_flight = self.turn = self.spent = 0
        self.window_end_s = 0.0
        self.log = {}
        self.take_log()

    def take_log(self):
        counts = "GET", "HEAD", "bytes", "in_flight", "faults", "refused", "signed", "authorized"
        log, self.log = self.log, dict.fromkeys(counts, 0) | {"requests": []}
        return log

    async def serve(self, reader, writer):
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while await self.serve_one(reader, writer):
                await writer.drain()
        writer.close()

    async def serve_one(self, reader, writer):
        request = await reader.readuntil(b"\r\n\r\n")
        first, *lines = request.decode().rstrip().split("\r\n")
        method, path, _ = first.split(" ")
        headers = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        if path == "/.settings":
            body = await reader.readexactly(int(headers["content-length"]))
            self.settings = {**DEFAULTS, **json.loads(body)}
        if path in ("/.settings", "/.log"):
            writer.write(_reply(200, {}, json.dumps(self.take_log()).encode()))
            return True
        settings, log = self.settings, self.log
        log[method] += 1
        log["requests"].append(request.decode())
        log["authorized"] += "authorization" in headers
        log["signed"] += "X-Amz-Signature" in path
        applies = settings["only"] in path and path != settings["redirect"] and settings["times"]
        settings["times"] -= bool(applies)
        self.in_flight += 1
        log["in_flight"] = max(log["in_flight"], self.in_flight)
        try:
            if applies and settings["stall"] in (True, method):
                return await reader.read() and False
            if settings["latency_s"]:
                await asyncio.sleep(settings["latency_s"])
        finally:
            self.in_flight -= 1
        reply = await self.answer(request, method, path, headers, applies)
        added = "".join(f"\r\n{name}: {value}" for name, value in settings["headers"].items())
        reply = reply.replace(b"\r\n", added.encode() + b"\r\n", 1)
        if self.luck.random() < settings["drop"]:
            log["faults"] += 1
            writer.write(reply[: self.luck.choice([0, self.luck.randrange(len(reply))])])
            return False
        log["bytes"] += len(reply) - reply.index(b"\r\n\r\n") - 4
        writer.write(reply)
        return True

    async def answer(self, request, method, path, headers, applies):
        settings = self.settings
        if self.luck.random() < settings["busy"]:
            self.log["faults"] += 1
            return _reply(503)
        if (body := settings["fixed"].get(unquote(path.partition("?")[0]))) is not None:
            return _reply(200, {}, body.encode())
        if "ticket=" in path and not path.endswith(f"ticket={settings['ticket']}"):
            return _reply(403)
        if applies and settings["redirect"]:
            return self.redirect(path)
        if applies and settings["status"]:
            code = method == "GET" and settings["error_code"]
            body = f"<Error><Code>{code}</Code></Error>" if code else ""
            return _reply(settings["status"], {}, body.encode())
        if settings["refuse_signed_urls"] and "X-Amz-Signature" in path:
            return _reply(403)
        if settings["token"] not in (None, headers.get("x-token", False)):
            self.log["refused"] += 1
            return _reply(401)
        if method == "HEAD" and not settings["head"]:
            return _reply(settings["head_status"])
        if self.target.isdigit():
            return await self.pass_on(request, method)
        reply = self.from_folder(unquote(path.partition("?")[0]), headers, method == "GET")
        return reply if method == "GET" else reply[: reply.index(b"\r\n\r\n") + 4]

    def redirect(self, path):
        settings = self.settings
        if time.monotonic() > self.window_end_s:
            self.window_end_s, self.spent = time.monotonic() + 1, 0
        self.spent += 1
        if settings["quota"] and self.spent > settings["quota"]:
            self.log["refused"] += 1
            return _reply(429, {"RateLimit": '"resolvers";r=0;t=1'})
        targets = settings["redirect"]
        self.turn += 1
        target = targets if isinstance(targets, str) else targets[self.turn % len(targets)]
        return _reply(302, {"Location": target.format(path, ticket=settings["ticket"])})

    async def pass_on(self, request, method):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(self.target))
        writer.write(request[:-2] + b"Connection: close\r\n\r\n")
        reply = await reader.read()
        writer.close()
        return reply.replace(b"Connection: close\r\n", b"", 1)

    def from_folder(self, path, headers, wants_body):
        local = self.target + path
        if os.path.isdir(local) and self.settings["listing"]:
            if not path.endswith("/"):
                return _reply(301, {"Location": quote(path) + "/"})
            names = [e.name + "/" * e.is_dir() for e in os.scandir(local)]
            links = "".join(f'<a href="{quote(name)}">{name}</a>' for name in names)
            return _reply(200, {"Content-Type": "text/html"}, links.encode())
        if not os.path.isfile(local):
            return _reply(404)
        with open(local, "rb", 0) as file:
            stat = os.fstat(file.fileno())
            method, mirrors = "GET" if wants_body else "HEAD", self.settings["mirrors"]
            self.turn += 1
            mirror = method if mirrors == "method" else mirrors and self.turn % mirrors
            known = {
                "ETag": f'"{stat.st_mtime_ns:x}-{stat.st_ino:x}{mirror or ""}"',
                "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
            }
            hidden = self.settings["hidden"].get(method, ())
            fields = {n: known[n] for n in self.settings["validators"] if n not in hidden}
            status, first, size = 200, 0, stat.st_size
            if "range" in headers and self.settings["ranges"]:
                first, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
                if first >= stat.st_size:
                    return _reply(416, {"Content-Range": f"bytes */{stat.st_size}"})
                status, size = 206, min(last + 1, stat.st_size) - first
                size = min(size, self.settings["most_bytes"] or size)
                total = stat.st_size if self.settings["tells_size"] else "*"
                fields["Content-Range"] = f"bytes {first}-{first + size - 1}/{total}"
            file.seek(first)
            body = file.read(size) if wants_body else b""
            return _reply(status, {**fields, "Content-Length": size}, body)


def _reply(status, fields=None, body=b""):
    fields = {"Date": formatdate(time.time(), usegmt=True), "Content-Length": len(body)} | (
        fields or {}
    )
    lines = [f"HTTP/1.1 {status} Status", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


async def _main():
    server = await asyncio.start_server(_Service(sys.argv[1]).serve, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Until the test ends, however it ends.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(_main())
