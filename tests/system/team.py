"""A server with tokens, and its users."""

import os
import subprocess
from types import SimpleNamespace

import pytest

import fitd
from harness import BIN, Server, ServerError

ROLES = {"root": "admin", "alice": "train", "bob": "train", "app": "predict"}


def token_command(*arguments, env=None):
    command = [BIN / "fitd", "token", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, env=env)


def add_token(path, name, role):
    result = token_command("add", name, "--role", role, "--tokens", path)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def add_team(path):
    return {name: add_token(path, name, role) for name, role in ROLES.items()}


def user(server, token):
    """A stand-in for the server in wire.py's functions, whose calls carry the token."""
    client = fitd.connect(server.address, token=token)
    return SimpleNamespace(client=client, token=token, **vars(client._connection))


def fitctl(server, *arguments, status=0, **env):
    """All that it prints."""
    command = [BIN / "fitctl", "--server", server.address, *arguments]
    env = {"LC_ALL": "C.UTF-8", **{name: str(value) for name, value in env.items()}}
    env["TSAN_OPTIONS"] = os.environ.get("TSAN_OPTIONS", "")
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert result.returncode == status, result.stderr
    assert "Sanitizer" not in result.stderr
    return result.stdout + result.stderr


def refusal_to_start(directory, *flags):
    with pytest.raises(ServerError, match=r"did not start \(status [12]\)") as caught:
        Server(directory, *flags).start()
    assert "Sanitizer" not in str(caught.value)
    return str(caught.value)
