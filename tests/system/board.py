"""Reads event files with the tensorboard package, and without the slow import of TensorFlow."""

from collections import defaultdict

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
from tensorboard.util.tensor_util import make_ndarray


def events_of(path):
    """A wrong checksum or a cut record raises."""
    reader = pywrap_tensorflow.PyRecordReader_New(str(path))
    while True:
        try:
            reader.GetNext()
        except errors.OutOfRangeError:
            return
        yield Event.FromString(reader.record())


def read_run(directory):
    """{tag: [(step, plugin, array), ...]} of one run, in the order of its files."""
    found = defaultdict(list)
    for path in sorted(directory.glob("*tfevents*")):
        first, *events = events_of(path)
        assert first.file_version == "brain.Event:2"
        for event in events:
            for value in event.summary.value:
                plugin = value.metadata.plugin_data.plugin_name
                found[value.tag].append((event.step, plugin, make_ndarray(value.tensor)))
    return dict(found)


def scalars(directory):
    """{tag: [(step, value), ...]}"""
    return {
        tag: [(step, float(value)) for step, _, value in points]
        for tag, points in read_run(directory).items()
        if points[0][1] == "scalars"
    }
