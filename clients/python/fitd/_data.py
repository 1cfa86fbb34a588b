"""Arrays on their way to the server, and datasets that are already there."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fitd._rpc import CHUNK_BYTES, Connection, invalid, unsupported
from fitd.v1 import dataset_pb2, tensor_pb2

Array = NDArray[Any]
# By the name of the model's input or output, or "" to match by position.
NamedArrays = list[tuple[str, Array]]

# The API's types carry NumPy's names.
_DATA_TYPES = {
    name.removeprefix("DATA_TYPE_").lower(): number for name, number in tensor_pb2.DataType.items()
}
_DTYPE_NAMES = {number: name for name, number in _DATA_TYPES.items()} | {0: "float32"}


@dataclass(frozen=True)
class Dataset:
    """Data that the server holds. It stands in for `x` and `y`."""

    id: str
    rows: int
    size_bytes: int
    _shapes: dict[str, tuple[int, ...]] | list[tuple[int, ...]] = field(repr=False, compare=False)
    _connection: Connection = field(repr=False, compare=False)

    def delete(self) -> None:
        """Deletes it from the server, also for others who have uploaded the same data."""
        request = dataset_pb2.DeleteDatasetRequest(dataset_id=self.id)
        with self._connection.errors():
            self._connection.datasets.DeleteDataset(request)


def dataset_from(connection: Connection, message: dataset_pb2.Dataset) -> Dataset:
    named = {spec.name: tuple(spec.shape) for spec in message.x}
    shapes = [tuple(spec.shape) for spec in message.x] if "" in named else named
    return Dataset(message.id, message.rows, message.size_bytes, shapes, connection)


def empty_array(spec: tensor_pb2.TensorSpec) -> Array:
    return np.empty(tuple(spec.shape), np.dtype(_DTYPE_NAMES[spec.dtype]).newbyteorder("<"))


def _array(value: Any, what: str) -> Array:
    if isinstance(value, str | os.PathLike):
        raise unsupported(f"a path as {what}, in place of arrays,")
    if not hasattr(value, "__array__") and not isinstance(value, list | tuple):
        raise unsupported(f"a {type(value).__name__} as {what}, in place of arrays,")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise invalid(f"{what} is not an array: {error}") from None
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.name not in _DATA_TYPES:
        raise invalid(f"{what} has dtype {array.dtype}, and must hold real numbers")
    if array.ndim == 0 or array.size == 0:
        raise invalid(f"{what} has shape {array.shape}, and must hold at least one row of values")
    return array


def _named_arrays(value: Any, what: str) -> NamedArrays:
    if value is None:
        return []
    if isinstance(value, Mapping):
        return [(str(key), _array(value[key], f"{what}[{key!r}]")) for key in sorted(value)]
    # A list of arrays is one array for each input. A list of numbers or of lists is one array.
    if isinstance(value, list | tuple) and value and all(getattr(v, "ndim", 0) for v in value):
        return [("", _array(item, f"{what}[{i}]")) for i, item in enumerate(value)]
    return [("", _array(value, what))]


def _weights(value: Any, rows: int) -> NamedArrays:
    """An output whose weights are None counts each row once."""
    ones = np.broadcast_to(np.float32(1), rows)
    if isinstance(value, Mapping):
        value = {key: ones if part is None else part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        value = [ones if part is None else part for part in value]
    return _named_arrays(value, "sample_weight")


def _spec(name: str, array: Array) -> tensor_pb2.TensorSpec:
    return tensor_pb2.TensorSpec(name=name, dtype=_DATA_TYPES[array.dtype.name], shape=array.shape)


def _chunks(array: Array) -> Iterator[bytes]:
    """The array in row-major little-endian order, never copied whole (it may be a mapped file)."""
    rows = max(1, CHUNK_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), rows):
        block = np.ascontiguousarray(array[start : start + rows], array.dtype.newbyteorder("<"))
        flat = block.reshape(-1).view(np.uint8)
        for offset in range(0, len(flat), CHUNK_BYTES):
            yield flat[offset : offset + CHUNK_BYTES].tobytes()


def _tensor(name: str, array: Array) -> tensor_pb2.Tensor:
    dtype, data = _DATA_TYPES[array.dtype.name], b"".join(_chunks(array))
    return tensor_pb2.Tensor(name=name, dtype=dtype, shape=array.shape, data=data)


class Data:
    """A call's `x`, `y` and `sample_weight`, checked but not yet sent."""

    def __init__(self, x: Any, y: Any = None, sample_weight: Any = None) -> None:
        self.stored = x if isinstance(x, Dataset) else None
        if self.stored and y is not None:
            raise invalid("y must be left out when x is an uploaded dataset")
        if self.stored and sample_weight is not None:
            raise invalid("an uploaded dataset has its own sample_weight: give it to upload()")
        self.x = [] if self.stored else _named_arrays(x, "x")
        self.y = _named_arrays(y, "y")
        if not self.stored and not self.x:
            raise invalid("x is missing")
        if len({len(array) for _, array in self.x + self.y}) > 1:
            x_rows, y_rows = (", ".join(str(len(a)) for _, a in part) for part in (self.x, self.y))
            raise invalid(f"the arrays differ in rows: x has {x_rows} and y has {y_rows or 'none'}")
        rows = self.stored.rows if self.stored else len(self.x[0][1])
        self.weights = _weights(sample_weight, rows)
        if wrong := [len(array) for _, array in self.weights if len(array) != rows]:
            raise invalid(f"sample_weight has {wrong[0]} rows, and x has {rows}")

    @property
    def needs_upload(self) -> bool:
        return sum(array.nbytes for _, array in self.x + self.y + self.weights) > CHUNK_BYTES

    @property
    def input_shapes(self) -> Any:
        """As Keras's `build` takes them."""
        if self.stored:
            shapes = self.stored._shapes
        else:
            shapes = (
                {n: a.shape for n, a in self.x} if self.x[0][0] else [a.shape for _, a in self.x]
            )
        if isinstance(shapes, dict):
            return {name: (None, *shape[1:]) for name, shape in shapes.items()}
        batched = [(None, *shape[1:]) for shape in shapes]
        return batched[0] if len(batched) == 1 else batched

    def upload(self, connection: Connection, *, temporary: bool) -> Dataset:
        def requests() -> Iterator[dataset_pb2.UploadDatasetRequest]:
            raw = dataset_pb2.RawTensors(
                x=[_spec(*named) for named in self.x],
                y=[_spec(*named) for named in self.y],
                sample_weight=[_spec(*named) for named in self.weights],
            )
            header = dataset_pb2.DatasetHeader(raw=raw)
            yield dataset_pb2.UploadDatasetRequest(header=header, temporary=temporary)
            for _, array in self.x + self.y + self.weights:
                for chunk in _chunks(array):
                    yield dataset_pb2.UploadDatasetRequest(chunk=chunk)

        with connection.errors():
            return dataset_from(connection, connection.datasets.UploadDataset(requests()).dataset)

    def send(self, connection: Connection) -> dataset_pb2.DataSource:
        if self.stored:
            return dataset_pb2.DataSource(dataset_id=self.stored.id)
        if self.needs_upload:
            # Only the server can tell when it may go: other callers may hold the same id.
            return dataset_pb2.DataSource(dataset_id=self.upload(connection, temporary=True).id)
        tensors = dataset_pb2.Tensors(
            x=[_tensor(*named) for named in self.x],
            y=[_tensor(*named) for named in self.y],
            sample_weight=[_tensor(*named) for named in self.weights],
        )
        return dataset_pb2.DataSource(tensors=tensors)
