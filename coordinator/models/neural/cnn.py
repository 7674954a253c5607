"""FedDAM's image model, written as any user's own would be. The paper gives only its depth and
its 256 features; the other widths are ours.
"""

import itertools

from torch import Tensor, nn

_WIDTHS = (16, 32, 64, 256)


def cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """For images of (channels, height, width), or with their one or three channels last."""
    if len(shape) != 3:
        raise ValueError(f"it takes images with three axes, not rows of shape {shape}")
    channels_last = shape[0] not in (1, 3)
    layers: list[nn.Module] = [_ChannelsFirst()] if channels_last else []
    for inputs, outputs in itertools.pairwise((shape[-1 if channels_last else 0], *_WIDTHS)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], classes)
    )


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, 1)
