"""timm's published weights, against PyTorch's functions applied straight to their names."""

import numpy as np
import pytest

import fnet

from ..support import need_torch


def pytorch_logits(torch, weights, x):
    functional = torch.nn.functional

    def step(x, conv, norm, stride=1):
        w = weights[f"{conv}.weight"]
        x = functional.conv2d(x, w, None, stride, w.shape[-1] // 2, groups=x.shape[1] // w.shape[1])
        return functional.batch_norm(
            x, *(weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        )

    def blocks(suffix):
        return sorted(name.removesuffix(suffix) for name in weights if name.endswith(suffix))

    if "fc.weight" in weights:
        x = functional.max_pool2d(step(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for b in blocks(".conv2.weight"):
            stride, deep = 2 if b.endswith(".0") and b != "layer1.0" else 1, f"{b}.conv3.weight" in weights
            y = step(x, f"{b}.conv1", f"{b}.bn1", 1 if deep else stride).relu()
            y = step(y, f"{b}.conv2", f"{b}.bn2", stride if deep else 1)
            y = step(y.relu(), f"{b}.conv3", f"{b}.bn3") if deep else y
            if f"{b}.downsample.0.weight" in weights:
                x = step(x, f"{b}.downsample.0", f"{b}.downsample.1", stride)
            x = (x + y).relu()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
    x = step(x, "conv_stem", "bn1", 2).clamp(0, 6)
    x = step(step(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1").clamp(0, 6), "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for b in blocks(".conv_pwl.weight"):
        y = step(x, f"{b}.conv_pw", f"{b}.bn1").clamp(0, 6)
        y = step(y, f"{b}.conv_dw", f"{b}.bn2", 2 if b[-3:] in ("1.0", "2.0", "3.0", "5.0") else 1).clamp(0, 6)
        x = step(y, f"{b}.conv_pwl", f"{b}.bn3") + (0 if b.endswith(".0") else x)
    x = step(x, "conv_head", "bn2").clamp(0, 6).mean((2, 3))
    return functional.linear(x, weights["classifier.weight"], weights["classifier.bias"])


def photographs():
    from sklearn.datasets import load_sample_images

    x = fnet.layers.resize(np.array(load_sample_images().images) / 255, (224, 224), antialias=True)
    return ((np.asarray(x) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repository"),
    [("resnet18", "resnet18.a1_in1k"), ("resnet50", "resnet50.a1_in1k"), ("mobilenet_v2", "mobilenetv2_100.ra_in1k")],
)
def test_logits_on_photographs(name, repository):
    torch = need_torch()
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    path, x, model = (
        hf_hub_download(f"timm/{repository}", "model.safetensors"),
        photographs(),
        getattr(fnet.models, name)(),
    )
    logits = fnet.predict(model, *fnet.load_torch(path, model, x), x)
    expected = pytorch_logits(torch, load_file(path), torch.tensor(x).movedim(-1, 1)).numpy()
    assert np.abs(logits - expected).max() < 1e-4
