"""A server of the caller's own, for notebooks and tests."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

import grpc

from fitd._access import Access
from fitd._client import Client
from fitd._rpc import Error

# Stops the server once standard input has a line, or closes, which it does however this process
# ends.
_KEEPER = 'exec 3<&0; "$@" & server=$!; { read -r _ <&3; kill $server; } 2>&- & wait $server'
_LISTENING = re.compile(r"listening on (\S+:\d+)")
# Those that would let others in, or lock this client out.
_IGNORED = re.compile("FITD_(LISTEN|METRICS_LISTEN|DATA_DIR|TOKENS|INSECURE|TLS.*)")


def _stop(process: subprocess.Popen[bytes], directory: str) -> None:
    process.communicate(b"\n")  # Closing is not enough while a forked child has the pipe too.
    shutil.rmtree(directory, ignore_errors=True)


class LocalServer(Client):
    """A client with its own server. Closing it stops the server, as does the end of the program."""

    def __init__(self, program: str, flags: list[str], data_dir: str | None) -> None:
        directory = tempfile.mkdtemp(prefix="fitd-")
        self.log_path = Path(directory, "log")
        tokens = ["--tokens", os.path.join(directory, "tokens")]
        env = {name: value for name, value in os.environ.items() if not _IGNORED.fullmatch(name)}
        add = [program, "token", "add", "local", "--role", "admin", *tokens]
        token = subprocess.check_output(add, env=env, text=True).strip()

        data = ["--data-dir", data_dir or os.path.join(directory, "data")]
        with self.log_path.open("wb") as log:
            process = subprocess.Popen(
                [
                    "sh",
                    "-c",
                    _KEEPER,
                    "sh",
                    program,
                    "--listen=127.0.0.1:0",
                    *data,
                    *tokens,
                    *flags,
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,  # Ctrl-C is for the fit at hand, not for the server.
            )
        self._stop = weakref.finalize(self, _stop, process, directory)
        while True:
            ended, text = process.poll() is not None, self.log_path.read_text(errors="replace")
            if listening := _LISTENING.search(text):
                break
            if ended:
                self._stop()
                raise Error(
                    grpc.StatusCode.UNAVAILABLE, f"the server did not start: {text.strip()}"
                )
            time.sleep(0.01)
        super().__init__(listening[1], Access(token), reconnect_timeout=0)
        self.token = token
        self._connection.keeps = self  # A Job or a Dataset may outlive the variable with this.

    def close(self) -> None:
        """Stops the server, and deletes its files unless it was given a `data_dir`."""
        super().close()
        self._stop()


def serve(
    *,
    data_dir: str | os.PathLike[str] | None = None,
    program: str | os.PathLike[str] | None = None,
    **flags: object,
) -> LocalServer:
    """Starts a private server, and gives a client of it.

    It listens on a free port of loopback, and lets in only its `token`. `program` is by default
    the `fitd` on the PATH. The rest are the server's flags, like `device="cpu"` or
    `memory_limit="4G"`.
    """
    found = shutil.which(program or "fitd")
    if found is None:
        missing = f"there is no program {program or 'fitd'}"
        advice = "put the bin directory of fitd's package on the PATH, or pass program="
        raise Error(grpc.StatusCode.FAILED_PRECONDITION, f"{missing}: {advice}")
    arguments = []
    for name, value in flags.items():
        if value is not None and value is not False:
            arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return LocalServer(found, arguments, None if data_dir is None else os.fspath(data_dir))
