"""The end of NMS on the GPU, so that a crowded picture costs what an empty one does."""

import struct
from collections.abc import Sequence

from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.cuda import Stream
from toolkit.runtime.gpu.kernels import Kernel

_MOST = 1024  # boxes, as in nms.cu


def needs_finishing(manifest: Manifest, variant: Variant) -> bool:
    types = [output.dtype for output in variant.outputs]
    fits = types[:3] == ["float32", "float32", "int32"] and (variant.outputs[0].shape[0] or 0) <= _MOST
    return manifest.nms_iou is not None and fits


class NmsFinisher:
    def __init__(self, stream: Stream, iou: float) -> None:
        self._kernel = Kernel(stream, "nms", "finish", 7)
        (self._iou,) = struct.unpack("q", struct.pack("d", iou))

    def enqueue(self, outputs: Sequence[Binding], handle: int) -> None:
        images, count = outputs[1].host.shape
        further = (outputs[3].address, outputs[3].host[0, 0].size) if outputs[3:] else (0, 0)
        fields = [*(output.address for output in outputs[:3]), count, self._iou, *further]
        self._kernel.launch(fields, (images, 1, 1), (_MOST, 1), handle)
