import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from toolkit.export.passes import graphs
from toolkit.export.passes.fold import fold
from toolkit.export.passes.pool_padding import concatenate_pool_padding
from toolkit.runtime.backends.ort_session import cpu_session


@pytest.mark.parametrize(("fill", "rewritten"), [(0.0, True), (-1.0, False)])
def test_zero_padding_before_a_pool_loses_its_pad_and_keeps_its_values(tmp_path, fill, rewritten):
    module = nn.Sequential(nn.ConstantPad2d((0, 1, 2, 1), fill), nn.MaxPool2d(2, 1))
    images, path = torch.randn(3, 2, 5, 7), tmp_path / "net.onnx"
    torch.onnx.export(module, (images[:2],), path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    model = ir.load(path)
    fold(model, images.numpy(), tmp_path)
    concatenate_pool_padding(model)
    graphs.save(model, path)
    assert any(node.op_type == "Pad" for node in model.graph) != rewritten
    np.testing.assert_array_equal(cpu_session(path).run(None, {"x": images.numpy()})[0], module(images))
