"""The calls that a user makes."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from fitd import _keras, _options
from fitd._data import Array, Data, Dataset, dataset_from, empty_array
from fitd._job import History, Job
from fitd._model import Model, Problem
from fitd._options import CompileOptions, EvaluateOptions, FitOptions, PredictOptions, whole_number
from fitd._progress import Progress, Verbose
from fitd._rpc import Connection, Error, invalid, unsupported
from fitd.v1 import dataset_pb2, job_pb2, model_pb2, predict_pb2

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def connect(address: str | None = None, token: str | None = None) -> Client:
    """A client of the server at `address`: by default $FITD_SERVER, or else 127.0.0.1:50051.

    The first call makes the connection.
    """
    if token is not None:
        raise unsupported("a token")
    return Client(address or os.environ.get("FITD_SERVER") or "127.0.0.1:50051")


def _validation_data(value: Any) -> Data | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return Data(value)
    if len(value) not in (2, 3):
        raise invalid("validation_data must be (x, y), (x, y, sample_weight) or a dataset")
    return Data(*value)


def _wait_or_cancel(job: Job) -> History:
    """Ctrl-C stops the work, as it does in Keras."""
    try:
        return job.wait()
    except KeyboardInterrupt:
        with suppress(Error):
            job.cancel()
        raise


class Client:
    """Threads may share one.

    A `model` is a Keras model, the path of a `.keras` or JSON file, JSON text, a dict, or a Job
    that has trained one. `x` and `y` are arrays, or lists or dicts of arrays, or `x` is a Dataset.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection = Connection(address)

    def close(self) -> None:
        """Closes the connection. Jobs go on."""
        self._connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fit(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        **options: Unpack[FitOptions],
    ) -> History:
        """Keras's `fit`. A Keras model is updated in place, optimizer state included."""
        return _wait_or_cancel(self.submit(model, x, y, batch_size, epochs, verbose, **options))

    def submit(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        **options: Unpack[FitOptions],
    ) -> Job:
        """`fit` without waiting. The job's `wait` does the rest."""
        _options.check_names(options, FitOptions)
        Progress(verbose)
        request = _options.fit_request(model, batch_size, epochs, options)
        data = Data(x, y, options.get("sample_weight"))
        validation = _validation_data(options.get("validation_data"))
        in_place = model if _keras.is_model(model) else None
        if in_place is not None:
            self._check_in_place(model, options)

        sent = self._send_model(model, data)
        if data.needs_upload or (validation and validation.needs_upload):
            self._check_before_upload(sent, request.compile, training=True)
        request.model.CopyFrom(sent.source)
        request.data.CopyFrom(data.send(self._connection))
        if validation:
            request.validation_data.CopyFrom(validation.send(self._connection))
        return self._submit(job_pb2.SubmitJobRequest(fit=request), in_place, verbose)

    def evaluate(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        *,
        return_dict: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Any:
        """Keras's `evaluate`: the loss, a list of the loss and the metrics, or a dict of them."""
        _options.check_names(options, EvaluateOptions)
        Progress(verbose)
        data = Data(x, y, options.get("sample_weight"))
        request = job_pb2.EvaluateRequest(
            steps=whole_number("steps", options.get("steps")),
            compile=_options.compile_options(options),
            batch_size=whole_number("batch_size", batch_size),
            execution=_options.execution_options(model, options),
        )
        sent = self._send_model(model, data)
        if data.needs_upload:
            self._check_before_upload(sent, request.compile, training=False)
        request.model.CopyFrom(sent.source)
        request.data.CopyFrom(data.send(self._connection))
        job = self._submit(job_pb2.SubmitJobRequest(evaluate=request), None, verbose)
        _wait_or_cancel(job)
        if return_dict:
            return job.logs
        values = list(job.logs.values())
        return values[0] if len(values) == 1 else values

    def predict(
        self,
        model: Any,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        **options: Unpack[PredictOptions],
    ) -> Any:
        """Keras's `predict`: an array, or a list or dict of them, as the model's outputs are."""
        _options.check_names(options, PredictOptions)
        progress = Progress(verbose)
        data = Data(x)
        rows = whole_number("batch_size", batch_size)
        steps = whole_number("steps", options.get("steps"))
        sent = self._send_model(model, data)
        if data.needs_upload:
            self._check_before_upload(sent, None, training=False)
        request = predict_pb2.StreamPredictionsRequest(
            model=sent.source, data=data.send(self._connection), batch_size=rows, steps=steps
        )
        return sent.nest_outputs(self._stream_predictions(request, progress))

    def check(self, model: Any, **options: Unpack[CompileOptions]) -> list[Problem]:
        """Everything in the model that the server cannot run. Empty if it will run."""
        _options.check_names(options, CompileOptions)
        problems = Model(self._connection, model).problems(_options.compile_options(options))
        if _keras.is_model(model) and options.get("optimizer") is None:
            try:
                _keras.check_optimizer(getattr(model, "optimizer", None))
            except Error as error:
                problems.append(Problem("", "optimizer", error.message))
        return problems

    def upload(self, x: Any, y: Any = None, sample_weight: Any = None) -> Dataset:
        """Stores arrays on the server, for any number of calls, until they are deleted."""
        data = Data(x, y, sample_weight)
        return data.stored or data.upload(self._connection, temporary=False)

    def dataset(self, dataset_id: str) -> Dataset:
        """A dataset that was uploaded earlier."""
        request = dataset_pb2.GetDatasetRequest(dataset_id=dataset_id)
        with self._connection.errors():
            message = self._connection.datasets.GetDataset(request).dataset
        return dataset_from(self._connection, message)

    def job(self, job_id: str) -> Job:
        """A job that was submitted earlier, by any process."""
        with self._connection.errors():
            message = self._connection.jobs.GetJob(job_pb2.GetJobRequest(job_id=job_id)).job
        return Job(self._connection, message)

    def jobs(self) -> list[Job]:
        """All jobs, newest first."""
        jobs: list[Job] = []
        request = job_pb2.ListJobsRequest()
        while True:
            with self._connection.errors():
                page = self._connection.jobs.ListJobs(request)
            jobs += (Job(self._connection, message) for message in page.jobs)
            if not page.next_page_token:
                return jobs
            request.page_token = page.next_page_token

    @staticmethod
    def _check_in_place(model: Any, options: Mapping[str, Any]) -> None:
        """The trained state has to fit the optimizer that the Keras model holds."""
        if given := [key for key in CompileOptions.__annotations__ if options.get(key) is not None]:
            raise invalid(f"a Keras model takes its {given[0]} from model.compile()")
        if not model.compiled or model.optimizer is None:
            raise invalid("call model.compile() with an optimizer and a loss before fit()")
        _keras.check_optimizer(model.optimizer)

    def _send_model(self, model: Any, data: Data) -> Model:
        if _keras.is_model(model) and not model.built:
            model.build(data.input_shapes)  # As Keras does on the first batch.
        return Model(self._connection, model)

    @staticmethod
    def _check_before_upload(
        model: Model, compiled: model_pb2.CompileOptions | None, *, training: bool
    ) -> None:
        if compiled is not None and not compiled.loss and not model.is_compiled:
            raise invalid("the model is not compiled: compile it, or give a loss")
        problems = model.problems(compiled)
        # A problem outside the layers may be the optimizer's, which only training needs.
        if problems and (training or any(problem.layer for problem in problems)):
            raise invalid("; ".join(map(str, problems)))

    def _submit(self, request: job_pb2.SubmitJobRequest, model: Any, verbose: Verbose) -> Job:
        with self._connection.errors():
            message = self._connection.jobs.SubmitJob(request).job
        return Job(self._connection, message, model, verbose)

    def _stream_predictions(
        self, request: predict_pb2.StreamPredictionsRequest, progress: Progress
    ) -> list[Array]:
        began = time.monotonic()
        outputs: list[Array] = []
        unfilled: list[Array] = []
        stream = self._connection.predictions.StreamPredictions(request)
        try:
            with self._connection.errors():
                for response in stream:
                    if response.outputs:
                        outputs = [empty_array(spec) for spec in response.outputs]
                        unfilled = [output.reshape(-1).view(np.uint8) for output in outputs]
                    index, chunk = response.output_index, np.frombuffer(response.chunk, np.uint8)
                    unfilled[index][: len(chunk)] = chunk
                    unfilled[index] = unfilled[index][len(chunk) :]
                    rows, size = len(outputs[0]), max(1, sum(output.nbytes for output in outputs))
                    done = rows * (size - sum(map(len, unfilled))) // size
                    progress.update("Predict", done, rows, time.monotonic() - began, {})
        finally:
            stream.cancel()
            progress.clear()
        progress.finish(f"Predict {len(outputs[0])} rows", time.monotonic() - began, 0, {})
        return outputs
