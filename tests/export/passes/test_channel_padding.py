import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from toolkit.export.passes import graphs
from toolkit.export.passes.channel_padding import MULTIPLE, pad_channels
from toolkit.export.passes.fold import fold
from toolkit.runtime.backends.ort_session import cpu_session


class Branches(nn.Module):
    """Its odd channels reach every kind of reader, and one layer runs twice."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Conv2d(3, 51, 3, padding=1), nn.Conv2d(51, 51, 1, bias=False)
        self.depthwise, self.gate = nn.Conv2d(51, 51, 1, groups=51), nn.Conv2d(51, 1, 1)
        self.last = nn.Conv2d(51, 13, 1)

    def forward(self, images):
        features = nn.functional.silu(self.first(images))
        deep = self.twice(self.twice(features).relu())
        mixed = (deep + features) * self.gate(deep).sigmoid()
        return torch.cat([mixed, self.depthwise(features)], 1).softmax(1), self.last(features).sigmoid()


@torch.no_grad()
def test_odd_channels_are_padded_and_every_reader_gets_what_it_got(tmp_path):
    torch.manual_seed(0)
    module, images, path = Branches().eval(), torch.randn(3, 3, 6, 7), tmp_path / "net.onnx"
    torch.onnx.export(module, (images[:2],), path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    model = ir.load(path)
    fold(model, images.numpy(), tmp_path)
    pad_channels(model)
    graphs.save(model, path)

    shapes = [tuple(node.inputs[1].shape)[:2] for node in model.graph if node.op_type == "Conv"]
    wide = 51 + -51 % MULTIPLE
    assert shapes.count((wide, wide)) == 2 and {(wide, 3), (51, 1), (1, wide), (13, wide)} <= set(shapes)
    for ours, theirs in zip(cpu_session(path).run(None, {"x": images.numpy()}), module(images), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
