"""Keras's logs, from the API's list of numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from fitd.v1 import job_pb2


def logs_of(metrics: Iterable[job_pb2.Metric]) -> dict[str, Any]:
    """Numbers, and as in Keras an array for a metric with a value per class or threshold."""
    logs: dict[str, Any] = {}
    arrays: dict[str, list[float]] = {}
    for metric in metrics:
        name, bracket, place = metric.name.rpartition("[")
        if bracket and place == f"{len(arrays.get(name, ()))}]":
            logs[name] = None  # Keeps its place in the order.
            arrays.setdefault(name, []).append(metric.value)
        else:
            logs[metric.name] = metric.value
    return logs | {name: np.array(values, np.float32) for name, values in arrays.items()}
