"""Small PyTorch modules in the shape of well-known ones, and ways to compare a trace with them."""

import jax
import numpy as np
import pytest

from tests.helpers import assert_close

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Module(nn.Module):
    """`forward(self, *inputs)` as an argument, with parts as keywords."""

    def __init__(self, forward, buffers=None, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)
        for name, tensor in (buffers or {}).items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def arrays(tree):
    return jax.tree.map(lambda x: x.detach().numpy() if torch.is_tensor(x) else x, tree)


def assert_same_output(model, module, *args, tolerance=1e-4, **keywords):
    expected = module.eval()(*args, **keywords)
    expected = dict(expected) if isinstance(expected, dict) else expected
    fixed = {name: x for name, x in keywords.items() if not torch.is_tensor(x)}
    given = arrays({name: x for name, x in keywords.items() if name not in fixed})
    ours = jax.jit(lambda m, a, k: m(*a, **k, **fixed))(model, arrays(args), given)
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(arrays(expected)), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


def assert_same_state(state, module):
    assert list(state) == list(module.state_dict())
    assert_close(dict(state), arrays(dict(module.state_dict())), 1e-4)


def conv(inputs, outputs, size=3, stride=1, groups=1, act=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), act())


def head(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 5))


def resnet():
    def residual(self, x):
        y = self.second(self.first(x))
        y += x
        return self.relu(y)

    block = Module(
        residual, first=conv(8, 8), second=conv(8, 8, act=nn.Identity), relu=nn.ReLU(inplace=True)
    )
    return nn.Sequential(conv(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1), block, head(8))


def mobilenet():
    gate = nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 2, 1), nn.ReLU(), nn.Conv2d(2, 8, 1), nn.Hardsigmoid()
    )
    return nn.Sequential(
        conv(3, 8, stride=2, act=nn.Hardswish),
        conv(8, 8, 5, groups=8, act=nn.SiLU),
        Module(lambda self, x: x * self.gate(x), gate=gate),
        nn.Dropout2d(0.2),
        head(8),
    )


def densenet():
    def dense(self, x):
        features = [x]
        for layer in self.layers.values():
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    layers = nn.ModuleDict({"one": conv(3, 4), "two": conv(7, 4)})
    return nn.Sequential(Module(dense, layers=layers), nn.AvgPool2d(2), head(11))


def unet():
    def forward(self, x):
        first = self.first(x)
        second = self.second(F.max_pool2d(first, 2))
        bottom = self.bottom(F.max_pool2d(second, 2))
        y = self.merge(torch.cat([second, self.up(bottom)], 1))
        y = F.interpolate(y, scale_factor=2, mode="bilinear", align_corners=True)
        return self.out(torch.cat([first, y], 1))

    return Module(
        forward,
        first=conv(3, 4),
        second=conv(4, 4),
        bottom=nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.LeakyReLU()),
        up=nn.ConvTranspose2d(8, 4, 2, 2),
        merge=conv(8, 4),
        out=nn.Conv2d(8, 2, 1),
    )
