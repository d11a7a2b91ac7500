"""Other ways from files to boxes, and the decoders alone."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.peers import MAX_BATCH, RunnerForEachProfile, infer_on_gpu, torchvision_nms
from toolkit.accuracy.matching import THRESHOLD
from toolkit.images.fitting import place
from toolkit.package.origins import located
from toolkit.runtime.detections import Selection
from toolkit.runtime.gpu import cuda
from toolkit.runtime.limits import Limits
from toolkit.runtime.nms import rule_in
from toolkit.runtime.tasks import task_of
from toolkit.system.threads import batches, cores


def opencv_pool(paths):
    import cv2

    with ThreadPoolExecutor(cores()) as pool:
        yield from pool.map(lambda path: cv2.imread(str(path)).shape, paths)


def nvdec_alone(clip):
    """How many frames PyNvVideoCodec decodes, with its own demuxer, to RGB on the GPU."""
    import PyNvVideoCodec as library

    demuxer, stream = library.CreateDemuxer(str(clip)), cuda.Stream()
    with stream:
        decoder = library.CreateDecoder(
            codec=demuxer.GetNvCodecId(),
            cudacontext=cuda.primary_context(),
            cudastream=stream.handle,
            usedevicememory=True,
            outputColorType=library.OutputColorType.RGB,
        )
        return sum(len(decoder.Decode(packet)) for packet in demuxer)


def ultralytics(package):
    from ultralytics import YOLO

    manifest = package.manifest
    model = YOLO(located(manifest).model)
    options = {"imgsz": manifest.variants[0].canvas.height, "conf": THRESHOLD, "iou": manifest.nms_iou}

    def run(paths):
        for batch in batches(paths, MAX_BATCH):
            for result in model.predict(
                list(map(str, batch)), quantize=16, device=0, verbose=False, **options
            ):
                yield result.boxes.data.cpu()

    return run


def torchvision_into_polygraphy(package):
    """nvJPEG in batches of 64, letterboxing and NMS in PyTorch, and wtk's engine. Pixels stay on the GPU."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    manifest, runner = package.manifest, RunnerForEachProfile(package).runners[MAX_BATCH]
    task, limits = task_of(manifest.head), Limits(manifest)
    rule = rule_in(manifest)

    def detect(images):
        canvas = torch.full(
            (MAX_BATCH, *manifest.variants[0].input.shape), 114, dtype=torch.uint8, device="cuda"
        )
        placements = [place(image.shape[2], image.shape[1], manifest.variants[0].canvas) for image in images]
        for slot, image, at in zip(canvas, images, placements, strict=False):
            width, height = at.inner
            resized = torch.nn.functional.interpolate(image[None].half(), (height, width), mode="bilinear")
            slot[at.top : at.top + height, at.left : at.left + width] = resized[0].permute(1, 2, 0)
        candidates = infer_on_gpu(runner, manifest.variants[0], canvas)
        final = torchvision_nms(candidates, rule, [THRESHOLD] * len(images))
        return task.unpack(manifest, limits, final, placements, [Selection(THRESHOLD)] * len(images))

    def run(paths):
        for chunk in batches(paths, 64):
            decoded = decode_jpeg([read_file(str(path)) for path in chunk], ImageReadMode.RGB, "cuda")
            for images in batches(decoded, MAX_BATCH):
                yield from detect(images)

    return run


PEERS = {
    "Ultralytics predict": ultralytics,
    "torchvision's nvJPEG into Polygraphy": torchvision_into_polygraphy,
}
