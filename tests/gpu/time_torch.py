"""Times eager PyTorch on a GPU, on the workloads of fitd-gpu. It needs nothing but torch.

Usage: time_torch.py mlp|mobilenet STEPS EPOCHS [DEVICE]
"""

import itertools
import statistics
import sys
import time

import torch
from torch import nn


def mobilenet():
    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    convolutions = [nn.Conv2d(3, 32, 3, 2, 1, bias=False)]
    for block, (before, after) in enumerate(itertools.pairwise(widths)):
        stride = 2 if block and after > before else 1
        convolutions.append(nn.Conv2d(before, before, 3, stride, 1, groups=before, bias=False))
        convolutions.append(nn.Conv2d(before, after, 1, bias=False))
    model = nn.Sequential()
    for convolution in convolutions:
        model.extend([convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU6(True)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(1e-3), nn.Linear(1024, 120)])
    return model, (3, 224, 224), 120, 1


def mlp():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(True), nn.Linear(128, 10)), (784,), 10, 32


def main(name, steps, epochs, device="cuda"):
    steps, epochs = int(steps), int(epochs)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, as fitd has it
    model, row_shape, classes, batch_size = {"mlp": mlp, "mobilenet": mobilenet}[name]()
    x = torch.rand(steps * batch_size, *row_shape, device=device)
    y = torch.randint(classes, (len(x),), device=device)
    model.to(device)
    if x.dim() == 4:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def epoch_seconds():
        start = time.perf_counter()
        for rows in torch.randperm(len(x), device=device).split(batch_size):
            adam.zero_grad()
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            loss.backward()
            adam.step()
        loss.item()  # waits for the device
        return time.perf_counter() - start

    seconds = statistics.median([epoch_seconds() for _ in range(epochs)][1:])
    print(f"  {'PyTorch':16} {1e3 * seconds / steps:9.4f} ms a step  (eager, {torch.__version__})")


if __name__ == "__main__":
    main(*sys.argv[1:])
