"""A server with tokens, and its users."""

import subprocess
from types import SimpleNamespace

import fitd
from harness import BIN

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
