"""A job of several processes gives the results of one."""

import json

import numpy as np
import pytest

from board import read_run, scalars
from fitd.v1 import job_pb2
from harness import Server
from ranks import assert_alike, needs_mpi, on, result, said
from wire import (
    CLASSIFIER,
    CLASSIFYING,
    Code,
    blobs,
    fails,
    final,
    fit,
    history,
    inline,
    layer,
    logs,
    sequential,
    tensor,
)

pytestmark = needs_mpi

ROWS = 22  # In batches of 7: shards of 4 + 3 or 3 + 2 + 2, and a last batch of one row.
RANDOM = np.random.default_rng(0)
LABELS = np.arange(ROWS) % 3
HEAD = layer("Dense", units=3, activation="softmax")
MOMENTUM = json.dumps(layer("SGD", learning_rate=0.1, momentum=0.5))
L2 = layer("L2", l2=0.05)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--oversubscribe") as crowded:
        yield crowded


def normal(*shape):
    return RANDOM.normal(size=(ROWS, *shape)).astype("f")


def ids(steps, vocabulary):
    return RANDOM.integers(0, vocabulary, (ROWS, steps))


def case(shape, layers, x, y=LABELS, weights=None, **settings):
    data = inline(x, y)
    if weights is not None:
        data["tensors"]["sample_weight"] = [tensor(weights)]
    return {
        "model": {"json": sequential(shape, *layers)},
        "compile": {**CLASSIFYING, "optimizer": MOMENTUM, **settings},
        "data": data,
        "validation_data": data,
        "validation_batch_size": 5,
        "batch_size": 7,
        "epochs": 2,
    }


def scored(loss, *metrics):
    return {"loss": json.dumps(loss), "metrics": [json.dumps(metric) for metric in metrics]}


def loss_object(kind, **config):
    return {**layer(kind, **config), "module": "keras.losses"}


CASES = {
    "convolutional": case(
        [8, 8, 2],
        [
            layer("Conv2D", filters=4, kernel_size=3, activation="relu", kernel_regularizer=L2),
            layer("SpatialDropout2D", rate=0.2),
            layer("MaxPooling2D"),
            layer("Flatten"),
            layer("Dropout", rate=0.3),
            layer("Dropout", rate=0.2, noise_shape=[1, 36]),
            HEAD,
        ],
        normal(8, 8, 2),
    ),
    "lstm": case(
        [5, 3], [layer("LSTM", units=6, dropout=0.2, recurrent_dropout=0.2), HEAD], normal(5, 3)
    ),
    "sparse embedding": case(
        [4],
        [
            layer("Embedding", input_dim=200, output_dim=5, embeddings_regularizer=L2),
            layer("GlobalAveragePooling1D"),
            HEAD,
        ],
        ids(4, 60),
        optimizer=json.dumps(layer("Adam", learning_rate=0.01, epsilon=1e-3)),
        sparse_adam=True,
    ),
    "synchronized normalization": case(
        [4, 3],
        [
            layer("Dense", units=5, activity_regularizer=L2),
            layer("BatchNormalization", synchronized=True, momentum=0.5),
            layer("Flatten"),
            HEAD,
        ],
        normal(4, 3),
    ),
    "masks and sample weights": case(
        [5],
        [
            layer("Embedding", input_dim=4, output_dim=4, mask_zero=True),
            layer("BatchNormalization", synchronized=True),
            layer("TimeDistributed", layer=layer("Dropout", rate=0.2)),
            HEAD,
        ],
        ids(5, 4) | (np.arange(5) == 0),
        ids(5, 3),
        weights=RANDOM.uniform(size=(ROWS, 5)).astype("f"),
        optimizer=json.dumps(layer("SGD", learning_rate=0.1, global_clipnorm=0.1)),
    ),
    "losses of a whole batch": case(
        [4],
        [layer("Dense", units=3, activation="sigmoid")],
        normal(4),
        np.eye(3, dtype="f")[LABELS],
        **scored(
            layer("Dice"),
            loss_object("MeanSquaredError", reduction="sum", name="summed"),
            layer("Hinge"),
            layer("AUC"),
            layer("R2Score"),
        ),
    ),
    "augmentation": {
        **case([6, 6, 3], [layer("Flatten"), HEAD], normal(6, 6, 3)),
        "augment": ["RandomFlip", json.dumps(layer("RandomRotation", factor=0.2))],
    },
    "buckets": case(
        [4],
        [layer("Dense", units=600, activation="tanh")] * 2 + [HEAD],
        normal(4),
        loss=json.dumps(layer("SparseCategoricalCrossentropy", reduction="sum")),
        optimizer=json.dumps(layer("SGD", learning_rate=0.003)),
    ),
}
MAIN = ["convolutional", "lstm", "sparse embedding"]


@pytest.mark.parametrize(
    ("name", "processes"), [(name, 2) for name in MAIN] + [(name, 3) for name in CASES]
)
def test_ranks_match_one_process(server, name, processes):
    events = fit(server, **CASES[name], execution=on(processes))
    assert final(events).execution.num_processes == processes
    assert_alike(server, events, fit(server, **CASES[name], execution=on(1)))
    if name == "sparse embedding":  # The table's 4,000 bytes are in no sum.
        assert int(said(events).split(" bytes to sum")[0].split()[-1]) < 200
    if name == "buckets":  # The large kernel, what comes before and after it, and the faults.
        assert "4 exchanges" in said(events)


def test_uneven_shards(server):
    request = {"data": inline(*blobs(5)), "batch_size": 4}
    request["compile"] = {**CLASSIFYING, "optimizer": MOMENTUM}
    events = fit(server, **request, execution=on(2))
    assert result(server, events)["optimizer/vars/0"] == 2
    assert_alike(server, events, fit(server, **request, execution=on(1)))


def test_normalization_takes_each_ranks_statistics_and_averages_the_moving_ones(server):
    x = np.array([[0], [2], [4], [10], [20]], "f")
    events = fit(
        server,
        model={"json": sequential([1], layer("BatchNormalization", momentum=0.0))},
        compile={"optimizer": "sgd", "loss": "mse"},
        data=inline(x, 0 * x),
        shuffle=False,
        execution=on(2),
    )
    weights = result(server, events)
    assert weights["layers/batch_normalization/vars/2"] == pytest.approx(x.mean())
    variance = (3 * x[:3].var() + 2 * x[3:].var()) / 5
    assert weights["layers/batch_normalization/vars/3"] == pytest.approx(variance)


def test_frozen_layers_are_cached_on_each_rank(server):
    frozen = layer("Dense", units=6, activation="relu", trainable=False)
    request = case([4], [frozen, layer("Dropout", rate=0.2), HEAD], normal(4))
    events = fit(server, **request, execution=on(2))
    assert "are computed once" in said(events)
    assert_alike(server, events, fit(server, **request, cache_frozen=False, execution=on(1)))


def test_tensorboard_gets_the_summaries_of_rank_0(server, tmp_path):
    board = json.dumps(layer("TensorBoard", histogram_freq=1, update_freq=2, profile_batch=2))
    runs = []
    for processes in (1, 2):
        job_id = final(fit(server, callbacks=[board], execution=on(processes))).id
        saved = server.client.job(job_id).download_tensorboard(tmp_path / str(processes))
        runs.append((sorted(read_run(saved / "train")), scalars(saved / "train")["batch_loss"]))
    assert runs[0][0] == runs[1][0]
    assert any("histogram" in tag for tag in runs[1][0])
    np.testing.assert_allclose(runs[0][1], runs[1][1], rtol=1e-5)


def test_an_evaluation_is_split_too(server):
    def evaluate(processes):
        request = job_pb2.EvaluateRequest(
            model={"json": CLASSIFIER},
            compile=CLASSIFYING,
            data=inline(*blobs(33)),
            execution=on(processes),
        )
        return logs(final([response.event for response in server.jobs.Evaluate(request)]))

    assert evaluate(2) == pytest.approx(evaluate(1), rel=1e-5)


@pytest.mark.parametrize("kind", ["MixUp", "CutMix"])
def test_mixing_images_is_refused_by_name(server, kind):
    request = CASES["augmentation"] | {"augment": [json.dumps(layer(kind, name="mixer"))]}
    with fails(Code.UNIMPLEMENTED, '"mixer" works across the rows'):
        fit(server, **request, execution=on(2))


def test_a_bad_label_on_another_rank_is_named(server):
    x, y = blobs(8)
    y[6] = 3
    with fails(Code.INVALID_ARGUMENT, "row 6"):
        fit(server, data=inline(x, y), shuffle=False, execution=on(2))


@pytest.mark.parametrize(
    ("crossing", "loss", "name"),
    [
        (layer("Softmax", axis=0, name="across"), "mse", "across"),
        (layer("UnitNormalization", axis=0, name="across"), "mse", "across"),
        (layer("GRU", units=2, stateful=True, return_sequences=True, name="keeps"), "mse", "keeps"),
        (layer("Dense", units=2), json.dumps(layer("CosineSimilarity", axis=0)), "loss"),
    ],
)
def test_what_works_across_rows_is_refused_by_name(server, crossing, loss, name):
    model = json.loads(sequential([3, 2], crossing))
    model["config"]["layers"][0]["config"]["batch_shape"][0] = 4
    x = np.ones((8, 3, 2), "f")
    request = {"model": {"json": json.dumps(model)}, "data": inline(x, x), "batch_size": 4}
    request["compile"] = {"optimizer": "sgd", "loss": loss}
    with fails(Code.UNIMPLEMENTED, f'"{name}"', "num_processes=1"):
        fit(server, **request, execution=on(2))
    assert history(fit(server, **request, execution=on(1)))
