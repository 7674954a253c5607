"""Models as users would write them, the unusable ones too."""

import torch
from torch import nn


def perceptron(shape, classes):
    return nn.Sequential(
        nn.Linear(*shape, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.1),
        nn.Linear(96, 48), nn.ReLU(), nn.Linear(48, classes),
    )  # fmt: skip


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.path = nn.Sequential(
            *normed(inputs, outputs, 3, stride), nn.ReLU(inplace=True), *normed(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*(normed(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, images):
        summed = self.path(images)
        summed += self.shortcut(images)
        return summed.relu()


def normed(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(
        outputs
    )


def resnet18(shape, classes):
    layers, width = [*normed(shape[0], 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for wider in (64, 64, 128, 128, 256, 256, 512, 512):
        layers.append(Residual(width, wider, wider // width))
        width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


class Assorted(nn.Module):
    """The head comes first among its parts, and one layer is frozen."""

    def __init__(self, shape, classes):
        super().__init__()
        self.out = nn.Linear(12, classes)
        self.plane = nn.Sequential(
            nn.Conv2d(shape[0], 4, 3, stride=2, dilation=2).requires_grad_(False),
            nn.Conv2d(4, 8, (2, 3), stride=(1, 2), padding=1, groups=2),
            nn.GroupNorm(2, 8), nn.GELU(), nn.AvgPool2d(2),
        )  # fmt: skip
        self.line = nn.Sequential(nn.Conv1d(8, 12, 2), nn.Tanh(), nn.MaxPool1d(2))
        self.memory, self.norm = nn.LSTM(12, 12, batch_first=True), nn.LayerNorm(12)

    def forward(self, images):
        steps = self.line(self.plane(images).flatten(2)).transpose(1, 2)
        return self.out(self.norm(self.memory(steps)[0].mean(dim=1)))


def attention(shape, classes):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(shape[0] * shape[1], classes))


def with_softmax(shape, classes):
    return nn.Sequential(nn.Linear(*shape, classes), nn.Softmax(dim=1))


def without_bias(shape, classes):
    return nn.Linear(*shape, classes, bias=False)


def too_wide(shape, classes):
    return nn.Linear(*shape, classes + 1)


def with_hidden_statistics(shape, classes):
    norm = nn.InstanceNorm1d(1, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (1, -1)), norm, nn.Flatten(), nn.Linear(*shape, classes))


def with_batch_statistics(shape, classes):
    norm = nn.BatchNorm1d(*shape, track_running_stats=False)
    return nn.Sequential(norm, nn.Linear(*shape, classes))


class Exotic(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.head = nn.Linear(*shape, classes)

    def forward(self, rows):
        return self.head(torch.digamma(rows + 2))


def tiny(shape, classes):
    """Small enough for a fleet of it to be kept in `tests/releases`, so it must never change."""
    return nn.Sequential(nn.Linear(*shape, 16), nn.ReLU(), nn.Linear(16, classes))
