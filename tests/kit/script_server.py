"""Runs scripts in forks of a process that has imported torch, since that import takes seconds.

A script is `__main__`, imports fastloader itself, and ends through the interpreter's own exit.
The server takes one at a time: it is sent a path and two pipes, and answers a pid, then a status.
"""

import atexit
import gc
import os
import select
import signal
import socket
import subprocess
import sys
import time
import types
from importlib.machinery import SourceFileLoader


class Server:
    def __init__(self):
        self._process = self._socket = self._environment = None
        atexit.register(self.stop)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._socket.close()
            self._process = None

    def _start(self):
        environment = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        if self._process and environment == self._environment:  # torch reads it while importing.
            return
        self.stop()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._environment = environment
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            self._process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()])

    def run(self, path, timeout_s):
        """Returns the status, output and errors, once all that hold the streams have ended."""
        self._start()
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._socket, [os.fsencode(path)], writers)
        for writer in writers:
            os.close(writer)
        pid = None
        try:
            pid = int(self._socket.recv(32))
            out, errors = _read_all(readers, timeout_s)
            return int(self._socket.recv(32)), out, errors
        except BaseException:
            if pid and os.path.exists(f"/proc/{pid}"):
                os.kill(pid, signal.SIGKILL)
            self.stop()  # Or the next script would get this one's status.
            raise
        finally:
            for reader in readers:
                os.close(reader)


def _read_all(readers, timeout_s):
    texts, unfinished = dict.fromkeys(readers, b""), set(readers)
    deadline = time.monotonic() + timeout_s
    while unfinished:
        ready = select.select(unfinished, [], [], max(0, deadline - time.monotonic()))[0]
        if not ready:
            raise TimeoutError(f"The script ran for {timeout_s} s. It wrote {[*texts.values()]}")
        for reader in ready:
            texts[reader] += (part := os.read(reader, 1 << 16))
            if not part:
                unfinished.remove(reader)
    return [text.decode() for text in texts.values()]


def _serve(client):
    """Returns only in a fork, with the path of the script that it is to run."""
    with client:
        while True:
            path, streams, _, _ = socket.recv_fds(client, 4096, 2)
            if not path:
                os._exit(0)
            pid = os.fork()
            for number, stream in enumerate(streams, 1):
                if pid == 0:
                    os.dup2(stream, number)
                os.close(stream)
            if pid == 0:
                return os.fsdecode(path)
            client.send(b"%d" % pid)
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _main():
    import multiprocessing.process

    import numpy as np
    import torch

    gc.freeze()  # Or each script's exit would copy and walk all of torch's objects.
    path = _serve(socket.socket(fileno=int(sys.argv[1])))
    np.random.seed()
    torch.default_generator.seed()
    os.chdir(folder := os.path.dirname(path))
    sys.argv, sys.path[0], multiprocessing.process.ORIGINAL_DIR = [path], folder, folder
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(main.__loader__.source_to_code(main.__loader__.get_data(path), path), vars(main))


if __name__ == "__main__":
    _main()
