import onnx
import onnx_ir as ir
import pytest

from tests.support import assert_finds, export_model, found_in, onnx_of, scene, wtk, zoo
from toolkit.export.fp16_emulation import run_half
from toolkit.export.passes import graphs
from toolkit.export.passes.fp16 import to_half


def found_in_fp16(path, scratch):
    return found_in(run_half(path, scene(7).pixels[None], scratch))[0]


@pytest.mark.parametrize(
    ("model", "kept"), [("Squares", ["Mul", "Div"]), ("Guarded", ["Add", "Sqrt", "Div"])]
)
def test_only_the_nodes_that_fp16_would_break_stay_fp32(tmp_path, scenes, model, kept):
    package = export_model(zoo(model), tmp_path / "safe", scenes)
    operators = {node.name: node.op_type for node in onnx.load(onnx_of(package, "fp16")).graph.node}
    assert [operators[name] for name in package.manifest.variants[0].graphs["fp16"].kept_fp32] == kept
    assert_finds(found_in_fp16(onnx_of(package, "fp16"), tmp_path), scene(7))

    # Without them it really does go wrong, and the emulation shows it.
    naive = ir.load(onnx_of(package, "fp32"))
    to_half(naive)
    graphs.save(naive, tmp_path / "naive.onnx")
    assert len(found_in_fp16(tmp_path / "naive.onnx", tmp_path)) == 0


def test_a_loss_of_precision_exits_1_and_names_the_layer(tmp_path, scenes):
    arguments = ("export", zoo("Cancels"), "-o", tmp_path / "out", "--size", 96, "--images", scenes)
    result = wtk(*arguments)
    assert result.exit_code == 1 and not (tmp_path / "out").exists()
    assert "The first layer that diverges is /network/Sub (Sub)" in result.stderr
    assert wtk(*arguments, "--precision", "fp32").exit_code == 0
