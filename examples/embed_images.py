"""Turn images into a pretrained ResNet-18's features, once, so that a fleet trains only a head.

pip install huggingface_hub safetensors
python embed_images.py images.npz features.npz

Arrays whose names begin with x are images, as bytes by height, width and colour. The others are
copied. The weights are timm's, from the Hugging Face hub.
"""

import sys

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

SIDE = 128  # it learned on 224, which takes three times as long
MEAN, SPREAD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
WEIGHTS = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def layer(x: torch.Tensor, convolution: str, norm: str, stride: int = 1) -> torch.Tensor:
    kernel = WEIGHTS[f"{convolution}.weight"]
    x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
    parts = ("running_mean", "running_var", "weight", "bias")
    return functional.batch_norm(x, *(WEIGHTS[f"{norm}.{part}"] for part in parts))


def features(images: torch.Tensor) -> torch.Tensor:
    x = ((images / 255 - MEAN) / SPREAD).permute(0, 3, 1, 2)
    x = functional.interpolate(x, SIDE, mode="bilinear")
    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}" for stage in "1234" for block in "01"):
        halves = f"{at}.downsample.0.weight" in WEIGHTS
        inner = layer(x, f"{at}.conv1", f"{at}.bn1", 1 + halves).relu()
        skipped = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if halves else x
        x = (skipped + layer(inner, f"{at}.conv2", f"{at}.bn2")).relu()
    return x.mean(dim=(2, 3))


def embed(images: np.ndarray) -> np.ndarray:
    return torch.cat(list(map(features, torch.from_numpy(images).split(32)))).numpy()


with np.load(sys.argv[1]) as given:
    np.savez(sys.argv[2], **{k: embed(v) if k.startswith("x") else v for k, v in given.items()})
