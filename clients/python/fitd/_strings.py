"""Arrays of strings. On the wire, each is its size in 4 bytes and then its bytes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitd._rpc import invalid


def is_strings(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "OSTU"


def is_text_list(value: Any) -> bool:
    """A list of strings, or of lists of them."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str | bytes)


def check(array: NDArray[Any], what: str) -> None:
    for index, item in enumerate(array.flat if array.dtype.kind in "OT" else ()):
        if not isinstance(item, str | bytes):
            row = index // (array.size // len(array))
            raise invalid(
                f"{what} has dtype {array.dtype}, and must hold real numbers or only strings, "
                f"but row {row} has {item!r:.60}"
            )


def pack(strings: Iterable[str | bytes]) -> bytes:
    encoded = (s if isinstance(s, bytes) else s.encode(errors="surrogateescape") for s in strings)
    return b"".join(len(s).to_bytes(4, "little") + s for s in encoded)


def unpack(data: bytes) -> NDArray[Any]:
    """Objects of `str`. Bytes that are not UTF-8 are escaped so that `pack` restores them."""
    strings, end = [], 0
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end].decode(errors="surrogateescape"))
    return np.array(strings, object)
