"""The models of workloads.py in plain PyTorch. Images come channels first, and outputs are logits.

Each function takes the torch.nn module, so that listing the models loads no framework.
"""

from collections.abc import Callable
from typing import Any


def mlp(nn: Any) -> Any:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))


def convnet(nn: Any) -> Any:
    stack = []
    for channels, filters in ((1, 32), (32, 64)):
        stack += [nn.Conv2d(channels, filters, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*stack, nn.Flatten(), nn.Dropout(0.5), nn.Linear(5 * 5 * 64, 10))


def mobilenet(nn: Any) -> Any:
    def normalized(channels: int, filters: int, size: int, stride: int, groups: int = 1) -> Any:
        conv = nn.Conv2d(channels, filters, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(filters), nn.ReLU6(inplace=True))

    stack, channels = [normalized(3, 32, 3, stride=2)], 32
    for filters in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if filters > max(channels, 64) else 1
        stack += [normalized(channels, channels, 3, stride, groups=channels)]
        stack += [normalized(channels, filters, 1, stride=1)]
        channels = filters
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(1e-3), nn.Linear(channels, 120)]
    return nn.Sequential(*stack, *head)


def _text(nn: Any, recurrent: Any) -> Any:
    last_step = nn.Module()
    last_step.forward = lambda result: result[0][:, -1]
    table = nn.Embedding(20_000, 128)
    return nn.Sequential(table, recurrent(128, 128, batch_first=True), last_step, nn.Linear(128, 1))


def _bag(nn: Any, sparse: bool) -> Any:
    mean = nn.Module()
    mean.forward = lambda rows: rows.mean(1)
    table = nn.Embedding(1_000_000, 64, sparse=sparse)
    return nn.Sequential(table, mean, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


TORCH_MODELS: dict[str, Callable[[Any], Any]] = {
    "mlp": mlp,
    "convnet": convnet,
    "mobilenet": mobilenet,
    "lstm": lambda nn: _text(nn, nn.LSTM),
    "gru": lambda nn: _text(nn, nn.GRU),
    "embedding": lambda nn: _bag(nn, sparse=False),
    "sparse-embedding": lambda nn: _bag(nn, sparse=True),
}
