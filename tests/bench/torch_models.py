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
    last_step = _module(nn, lambda result: result[0][:, -1])
    table = nn.Embedding(20_000, 128)
    return nn.Sequential(table, recurrent(128, 128, batch_first=True), last_step, nn.Linear(128, 1))


def _bag(nn: Any, sparse: bool) -> Any:
    mean = _module(nn, lambda rows: rows.mean(1))
    table = nn.Embedding(1_000_000, 64, sparse=sparse)
    return nn.Sequential(table, mean, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))


def _module(nn: Any, forward: Callable[..., Any], *parts: Any) -> Any:
    module = nn.Module()
    module.parts, module.forward = nn.ModuleList(parts), forward
    return module


def _normalized(nn: Any, channels: int, filters: int, size: int, stride: int = 1) -> Any:
    conv = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


def _residual(nn: Any, channels: int, filters: int, stride: int, *path: Any) -> Any:
    same = channels == filters and stride == 1
    short = nn.Identity() if same else _normalized(nn, channels, filters, 1, stride)
    long = nn.Sequential(*path)
    return _module(nn, lambda x: long(x).add_(short(x)).relu_(), long, short)


def transfer(nn: Any) -> Any:
    relu = nn.ReLU(inplace=True)
    stack, channels = [_normalized(nn, 3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1  # On the 1x1, as Keras has it.
            path = [_normalized(nn, channels, width, 1, stride), relu]
            path += [_normalized(nn, width, width, 3), relu, _normalized(nn, width, 4 * width, 1)]
            stack.append(_residual(nn, channels, 4 * width, stride, *path))
            channels = 4 * width
    backbone = nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    backbone.requires_grad_(False).eval()
    return nn.Sequential(backbone, nn.Linear(channels, 512), nn.ReLU(), nn.Linear(512, 10))


def transformer(nn: Any) -> Any:
    tokens, positions = nn.Embedding(8000, 64), nn.Embedding(64, 64)
    blocks = [nn.TransformerEncoderLayer(64, 4, 256, 0.1, batch_first=True) for _ in range(2)]
    for block in blocks:  # The Keras model has neither of these two dropouts.
        block.self_attn.dropout = block.dropout.p = 0.0
    embed = _module(nn, lambda x: tokens(x[:, 0]) + positions(x[:, 1]), tokens, positions)
    return nn.Sequential(embed, *blocks, _module(nn, lambda x: x.mean(1)), nn.Linear(64, 4))


def resnet(nn: Any) -> Any:
    def flip_and_shift(x: Any) -> Any:
        maps = x.new_zeros(len(x), 2, 3)
        maps[:, 0, 0] = 2 * x.new_empty(len(x)).bernoulli_() - 1
        maps[:, 1, 1] = 1
        maps[:, :, 2] = x.new_empty(len(x), 2).uniform_(-0.25, 0.25)
        grid = nn.functional.affine_grid(maps, x.shape, align_corners=False)
        return nn.functional.grid_sample(x, grid, padding_mode="reflection", align_corners=False)

    relu = nn.ReLU(inplace=True)
    stack, channels = [_module(nn, flip_and_shift), _normalized(nn, 3, 16, 3), relu], 16
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        path = (
            _normalized(nn, channels, filters, 3, stride),
            relu,
            _normalized(nn, filters, filters, 3),
        )
        stack.append(_residual(nn, channels, filters, stride, *path))
        channels = filters
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


TORCH_MODELS: dict[str, Callable[[Any], Any]] = {
    "mlp": mlp,
    "convnet": convnet,
    "mobilenet": mobilenet,
    "lstm": lambda nn: _text(nn, nn.LSTM),
    "gru": lambda nn: _text(nn, nn.GRU),
    "embedding": lambda nn: _bag(nn, sparse=False),
    "sparse-embedding": lambda nn: _bag(nn, sparse=True),
    "transfer": transfer,
    "transformer": transformer,
    "resnet": resnet,
}
