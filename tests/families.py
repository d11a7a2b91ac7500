"""Each supported family with untrained weights that give real scores, and that family's own answers.

A maker takes a scratch folder and returns a `Family`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from toolkit import Detections
from toolkit.accuracy.matching import Agreement, Pairing, pair_boxes
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.images.fitting import fit
from toolkit.images.masks import Masks, trimmed
from toolkit.package.manifest import Canvas

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")

CLASSES = ["ant", "bee", "cat", "dog", "eel"]


@dataclass
class Family:
    model: str
    side: int
    answer: Callable  # uint8 images of one shape to the family's own `Detections`
    options: dict = field(default_factory=dict)
    labels: tuple = ()
    frames: tuple = ()  # the shapes of image to try, if not the canvas's

    def results(self, detector):
        """The family's own, and the detector's."""
        stacks = [photographs(*shape) for shape in self.frames or [(self.side,)]]
        expected = [found for images in stacks for found in self.answer(images)]
        found = [each for images in stacks for each in detector(images, 0.3)]
        # Ultralytics drops an object whose mask is empty.
        return expected, [each[list(map(np.any, each.masks))] if each.masks else each for each in found]

    def agreement(self, detector):
        pairings = (pair_boxes(*pair) for pair in zip(*self.results(detector), strict=True))
        return sum((_without_slivers(each).agreement for each in pairings), Agreement())


def _without_slivers(pairs):
    """A box on the padding is clipped to a line or a sliver, whose IoU is down to rounding."""
    theirs, ours = ((f.boxes[:, 2:] - f.boxes[:, :2]).min(1) >= 1 for f in (pairs.reference, pairs.found))
    return Pairing(
        pairs.reference[theirs], pairs.found[ours], pairs.reference_iou[theirs], pairs.found_iou[ours]
    )


def photographs(height, width=None):
    canvas = Canvas(height=height, width=width or height, resize="stretch")
    return np.stack([fit(read_image(path), canvas)[0] for path in find_images(None)])


def save_frames(folder, shapes):
    folder.mkdir()
    for height, width in shapes:
        for index, pixels in enumerate(photographs(height, width)):
            Image.fromarray(pixels).save(folder / f"{index}-{height}.png", compress_level=1)
    return folder


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def detections(boxes, scores, labels, images):
    limits = images.shape[2:0:-1] * 2
    return Detections(boxes.numpy().clip(0, limits), scores.numpy(), labels.int().numpy())


@torch.no_grad()
def liven(model, run, scorers, confident=30, classes=None):
    """Scale an untrained model to the photographs, until about `confident` scores a layer pass 0.5.

    `classes` is given for softmax scorers, with the background's index.
    """
    model.eval()
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
        nn.init.constant_(norm.weight, 0.3)
        nn.init.constant_(norm.bias, 0.3)  # keeps activations near their linear part, so errors do not grow
    run()
    for norm in norms:
        norm.eval().running_var.clamp_(min=float(norm.running_var.mean()))

    def spread(layer, inputs, logits):
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        table = logits.movedim(axis, -1).flatten(0, -2) - layer.bias
        scale = 1.5 / (table - table.mean(0)).std()
        layer.weight *= scale
        layer.bias.copy_(-table.mean(0) * scale)
        ranked = (table * scale + layer.bias).flatten().sort(descending=True).values
        layer.bias -= ranked[min(confident, len(ranked) // 20)]
        if classes:
            # With the background's logit fixed at 0, a softmax behaves much as a sigmoid does.
            count, background = classes
            layer.weight[background::count] = layer.bias[background::count] = 0
        return layer.forward(*inputs)

    hooks = [layer.register_forward_hook(partial(_once, spread, set())) for layer in scorers]
    run()
    for hook in hooks:
        hook.remove()
    return model


def _once(hook, seen, layer, *rest):
    if layer not in seen:
        seen.add(layer)
        return hook(layer, *rest)


def torchvision_family(name, side, folder, short=None, frames=(), seed=0):
    from torchvision.models import get_model

    torch.manual_seed(seed)
    sizes = {} if "ssd" in name else {"min_size": short or side, "max_size": side}
    # Few proposals: among an untrained model's many near-ties, rounding would decide which are kept.
    sizes |= {"rpn_pre_nms_top_n_test": 50, "rpn_post_nms_top_n_test": 100} if "rcnn" in name else {}
    arguments = {"weights_backbone": None, "num_classes": 5, **sizes}
    model, images = get_model(name, **arguments), list(floats(photographs(*frames[0] if frames else [side])))
    if "rcnn" in name:
        liven(model, partial(model, images), [model.rpn.head.cls_logits])
        scorers, classes = [model.roi_heads.box_predictor.cls_score], (5, 0)
    elif "ssd" in name:
        last = [[*part.modules()][-1] for part in model.head.classification_head.module_list]
        scorers, classes = last, (5, 0)
    else:
        scorers, classes = [model.head.classification_head.cls_logits], None
    if "fcos" in name:
        # Untrained, half of its box edges are cut to 0, and boxes without an area overlap nothing.
        nn.init.constant_(model.head.regression_head.bbox_reg.bias, 2.0)
    liven(model, partial(model, images), scorers, 60 if "rcnn" in name else 30, classes)
    torch.save(model.state_dict(), folder / "weights.pth")
    (folder / "net.py").write_text(
        f"from torchvision.models import get_model\ndef build(): return get_model({name!r}, **{arguments})"
    )

    @torch.no_grad()
    def answer(images):
        return [detections(**found, images=images) for found in model(list(floats(images)))]

    return Family(
        f"{folder / 'net.py'}:build", side, answer, {"weights": str(folder / "weights.pth")}, frames=frames
    )


def _narrowed(config):
    """RT-DETR with every kind of layer, but a quarter of the channels and few repeats."""
    for layer in config["backbone"] + config["head"]:
        layer[1] = min(layer[1], 2)
        layer[3] = [value // 4 if isinstance(value, int) and value >= 32 else value for value in layer[3]]
    # Width, queries (one for every anchor, as below), points, heads, layers and hidden width.
    config["head"][-1][3] += [64, 20 * 20 + 10 * 10 + 5 * 5, 4, 8, 2, 128]
    return config


@torch.no_grad()
def _liven_yoloe(head, run):
    """Its scores are the likeness of each cell's embedding to each class's."""

    def spread(layer, inputs, logits):
        table = (logits - layer.bias) * (scale := 1.5 / logits.std())
        layer.logit_scale += scale.log()
        layer.bias.fill_(-float(table.flatten().topk(10).values[-1]))

    hooks = [layer.register_forward_hook(spread) for layer in head.cv4]
    run()
    for hook in hooks:
        hook.remove()


_TASKS = {"seg": ("segment", "SegmentationModel"), "pose": ("pose", "PoseModel"), "obb": ("obb", "OBBModel")}


def ultralytics_family(config, side, form, folder, frames=(), end_to_end=True, channels=3, **exporting):
    ultralytics = pytest.importorskip("ultralytics")
    from ultralytics.nn import tasks
    from ultralytics.utils import torch_utils

    # Its predict and export set PyTorch's threads to this for good, and eight in each worker swamp a machine.
    torch_utils.NUM_THREADS = torch.get_num_threads()
    torch.manual_seed(0)
    is_detr = "rtdetr" in config
    task, kind = _TASKS.get(config.removesuffix(".yaml").partition("-")[2], ("detect", "DetectionModel"))
    if is_detr:
        model = tasks.RTDETRDetectionModel(_narrowed(tasks.yaml_model_load(config)), nc=5, verbose=False)
    elif "yoloe" in config:
        model = tasks.YOLOEModel(config, nc=5, verbose=False)
        model.set_classes(CLASSES, nn.functional.normalize(torch.randn(1, 5, 512), dim=2))
    else:
        model = getattr(tasks, kind)(config, ch=channels, nc=5, verbose=False)
    model.names, head = dict(enumerate(CLASSES)), model.model[-1]
    if is_detr:
        scorers = [head.enc_score_head, head.dec_score_head[-1]]
    else:
        scorers = [branch[-1] for branch in (*head.cv3, *getattr(head, "one2one_cv3", ()))]
        for branch in (*head.cv2, *getattr(head, "one2one_cv2", ())):
            branch[-1].bias.data = -0.7 * torch.arange(head.reg_max).repeat(4) + 2
    run = partial(model, floats(photographs(side))[:, :channels])
    liven(model, run, [] if "yoloe" in config else scorers, 30 if is_detr else 10)
    if "yoloe" in config:
        _liven_yoloe(head, run)
    if task == "segment":
        # Each mask is then a pattern, and not all of its box or none of it.
        head.proto.cv3.bn.bias.data.zero_()
    path, mode = folder / "model.pt", {}
    if hasattr(head, "one2one_cv3") and end_to_end:
        model.end2end, mode = True, {"nms": False}
    # As training leaves it: half precision, with its arguments.
    torch.save({"model": model.half(), "ema": None, "train_args": {"imgsz": side, "task": task}}, path)
    load = ultralytics.RTDETR if is_detr else ultralytics.YOLO
    if form != "pt":
        extra = {"simplify": False} if form == "onnx" else {}
        path = load(str(path)).export(format=form, imgsz=side, device="cpu", **extra, **mode | exporting)

    def answer(images):
        bgr = list(images[..., ::-1].copy())
        if channels == 1:
            bgr = [np.array(Image.fromarray(each).convert("L"))[..., None] for each in images]
        results = load(str(folder / "model.pt")).predict(
            bgr, imgsz=side, conf=0.3, rect=False, retina_masks=True, device="cpu", **mode
        )
        return [_as_detections(found, images) for found in results]

    return Family(str(path), side, answer, {"trust_pickle": form == "pt"}, tuple(CLASSES), frames)


def _as_detections(found, images):
    boxes, further = found.boxes if found.obb is None else found.obb, {}
    if found.obb is not None:
        further["rotated"] = found.obb.xywhr.numpy()
    if found.keypoints is not None:
        further["keypoints"] = found.keypoints.data.numpy()
    if found.masks is not None:
        further["masks"] = Masks(*images.shape[1:3], list(map(trimmed, found.masks.data.numpy() > 0)))
    return replace(detections(boxes.xyxy, boxes.conf, boxes.cls, images), **further)


def _small_vit_config(transformers, name):
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [1, 2]}
    shape |= {"image_size": 128, "patch_size": 16, "initializer_range": 0.1}
    decoder = {"d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 64, "group_detr": 1, "init_std": 0.1}
    decoder["num_queries"] = 8 * 8  # one for every anchor
    if name == "rf_detr":
        return {"backbone_config": transformers.RfDetrDinov2Config(**shape, num_windows=2), **decoder}
    backbone = transformers.LwDetrViTConfig(**shape, num_windows=4, window_block_indices=[0])
    return {"backbone_config": backbone, "projector_scale_factors": [1.0], **decoder}


def _small_config(transformers, name):
    common = {"id2label": dict(enumerate(CLASSES)), "num_queries": 30}
    layers = {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_ffn_dim": 64,
        "decoder_ffn_dim": 64,
    }
    stages = {"hidden_sizes": [16, 32, 64, 128], "depths": [1] * 4, "embedding_size": 16}
    if name == "yolos":
        shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        return {"id2label": common["id2label"], "num_detection_tokens": 30, "image_size": [96, 128], **shape}
    if name in ("detr", "conditional_detr", "table-transformer"):
        backbone = transformers.ResNetConfig(**stages, out_features=["stage4"])
        return {"backbone_config": backbone, "init_std": 0.15, **common, **layers}
    if name == "deformable_detr":
        backbone = transformers.ResNetConfig(**stages, out_features=["stage2", "stage3", "stage4"])
        return {"backbone_config": backbone, "init_std": 0.15, **common, **layers}
    if name == "dab-detr":
        backbone = transformers.ResNetConfig(**stages, out_features=["stage4"])
        layers["hidden_size"] = layers.pop("d_model")
        return {"backbone_config": backbone, "init_std": 0.15, **common, **layers}
    if name in ("rf_detr", "lw_detr"):
        return _small_vit_config(transformers, name) | {"id2label": common["id2label"]}
    if name in ("d_fine", "deimv2"):
        backbone = transformers.HGNetV2Config(
            stem_channels=[3, 16, 16],
            stage_in_channels=[16, 16, 32, 64],
            stage_mid_channels=[8, 8, 16, 32],
            stage_out_channels=[16, 32, 64, 128],
            stage_num_blocks=[1] * 4,
            stage_numb_of_layers=[2] * 4,
            hidden_sizes=[16, 32, 64, 128],
            out_indices=[2, 3, 4],
        )
    else:
        backbone = transformers.RTDetrResNetConfig(**stages, out_indices=[2, 3, 4])
    channels = {
        "encoder_in_channels": [32, 64, 128],
        "decoder_in_channels": [64] * 3,
        "encoder_hidden_dim": 64,
    }
    # A query for every anchor: which of an untrained model's near-ties make the cut is down to rounding.
    common["num_queries"] = 16 * 16 + 8 * 8 + 4 * 4
    return {"backbone_config": backbone, "freeze_backbone_batch_norms": False, **common, **layers, **channels}


def huggingface_family(name, processor_name, folder, frames=(), **settings):
    transformers = pytest.importorskip("transformers")

    torch.manual_seed(0)
    side, config = 128, transformers.AutoConfig.for_model(name, **_small_config(transformers, name))
    model = transformers.AutoModelForObjectDetection.from_config(config)
    processor = getattr(transformers, processor_name)(**{"size": {"height": side, "width": side}, **settings})

    def run(images):
        inputs = processor(list(images), return_tensors="pt")
        return model(pixel_values=inputs.pixel_values) if name == "yolos" else model(**inputs)

    if hasattr(model, "class_labels_classifier"):
        scorers = [[*model.class_labels_classifier.modules()][-1]]
    elif not hasattr(model.model, "enc_score_head"):
        scorers = [[*model.class_embed.modules()][-1]]
    else:
        scorers = [model.model.enc_score_head, model.model.decoder.class_embed[-1]]
    if name in ("rf_detr", "lw_detr"):
        # The rank of a proposal picks its query. With queries all alike, near-ties among those do not matter.
        model.model.query_feat.weight.data[:] = model.model.query_feat.weight.data[0].clone()
        model.model.reference_point_embed.weight.data.zero_()
    is_softmax = name in ("detr", "table-transformer", "yolos")
    liven(
        model,
        partial(run, photographs(*frames[0] if frames else [side])),
        scorers,
        classes=(6, 5) if is_softmax else None,
    )
    if is_softmax:
        scorers[0].bias.data[-1] -= 1.5  # its queries are so alike that few would stand out
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")

    @torch.no_grad()
    def answer(images):
        # RT-DETR pays no heed to the mask, so its boxes are shares of the padded square.
        extent = [max(images.shape[1:3])] * 2 if name == "rt_detr" else images.shape[1:3]
        results = processor.post_process_object_detection(run(images), 0.3, [extent] * len(images))
        return [detections(**found, images=images) for found in results]

    # Untrained, it cannot show what its boxes are shares of.
    options = {"boxes_of": "image"} if "pad_size" in settings and name != "rt_detr" else {}
    return Family(str(folder / "model"), side, answer, options, tuple(CLASSES), frames)


FAMILIES = {
    "ssd": partial(torchvision_family, "ssd300_vgg16", 300),
    "ssdlite": partial(torchvision_family, "ssdlite320_mobilenet_v3_large", 320),
    "retinanet": partial(torchvision_family, "retinanet_resnet50_fpn", 128),
    "fcos": partial(torchvision_family, "fcos_resnet50_fpn", 120),  # a size that needs padding
    # With seed 0, two overlapping proposals' logits differ by 0.0005, a sixth of FP16's error there. NMS then
    # keeps either, and an untrained head finds a box in only one. test_families.py checks this seed for that.
    "faster-rcnn": partial(torchvision_family, "fasterrcnn_resnet50_fpn", 160, seed=3),
    "yolov5u-pt": partial(ultralytics_family, "yolov5n.yaml", 160, "pt"),
    "yolov8-torchscript": partial(ultralytics_family, "yolov8n.yaml", 160, "torchscript"),
    "yolov8-onnx": partial(ultralytics_family, "yolov8n.yaml", 160, "onnx"),
    "yolo11-pt": partial(ultralytics_family, "yolo11n.yaml", 160, "pt"),
    "yolo11-torchscript": partial(ultralytics_family, "yolo11n.yaml", 160, "torchscript"),
    "yolov10-pt": partial(ultralytics_family, "yolov10n.yaml", 160, "pt"),
    "yolov10-torchscript": partial(ultralytics_family, "yolov10n.yaml", 160, "torchscript"),
    "yolo26-pt": partial(ultralytics_family, "yolo26n.yaml", 160, "pt"),
    "yolo26-pt-nms": partial(ultralytics_family, "yolo26n.yaml", 160, "pt", end_to_end=False),
    "yolov9-pt": partial(ultralytics_family, "yolov9t.yaml", 160, "pt"),
    "yoloe-pt": partial(ultralytics_family, "yoloe-11n.yaml", 160, "pt"),
    "yolo11-grey-pt": partial(ultralytics_family, "yolo11n.yaml", 160, "pt", channels=1),
    "yolo11-onnx-nms": partial(ultralytics_family, "yolo11n.yaml", 160, "onnx", nms=True),
    "yolo11-onnx-nms-batch-2": partial(ultralytics_family, "yolo11n.yaml", 160, "onnx", nms=True, batch=2),
    "rtdetr-pt": partial(ultralytics_family, "rtdetr-l.yaml", 160, "pt"),
    "rtdetr-torchscript": partial(ultralytics_family, "rtdetr-l.yaml", 160, "torchscript"),
    "hf-detr": partial(huggingface_family, "detr", "DetrImageProcessor"),
    "hf-table-transformer": partial(huggingface_family, "table-transformer", "DetrImageProcessor"),
    "hf-conditional-detr": partial(huggingface_family, "conditional_detr", "ConditionalDetrImageProcessor"),
    "hf-yolos": partial(huggingface_family, "yolos", "YolosImageProcessor"),
    "hf-rt-detr": partial(huggingface_family, "rt_detr", "RTDetrImageProcessor"),
    "hf-rt-detr-v2": partial(huggingface_family, "rt_detr_v2", "RTDetrImageProcessor"),
    "hf-d-fine": partial(huggingface_family, "d_fine", "RTDetrImageProcessor"),
    "hf-deimv2": partial(huggingface_family, "deimv2", "RTDetrImageProcessor"),
    "hf-rf-detr": partial(huggingface_family, "rf_detr", "RfDetrImageProcessor"),
    "hf-lw-detr": partial(huggingface_family, "lw_detr", "DeformableDetrImageProcessor"),
    "hf-deformable-detr": partial(huggingface_family, "deformable_detr", "DeformableDetrImageProcessor"),
    "hf-dab-detr": partial(huggingface_family, "dab-detr", "ConditionalDetrImageProcessor"),
}

# Other shapes and sizes than the canvas's, so that wtk's resizing and padding are held to the library's.
_FRAMES = {"frames": ((270, 480), (480, 270))}
_PADDED = {
    "size": {"max_height": 128, "max_width": 128},
    "do_pad": True,
    "pad_size": {"height": 128, "width": 128},
    **_FRAMES,
}
FITS = {
    "retinanet": partial(torchvision_family, "retinanet_resnet50_fpn", 160, short=96, **_FRAMES),
    "faster-rcnn": partial(torchvision_family, "fasterrcnn_resnet50_fpn", 160, short=96, **_FRAMES),
    "yolo11": partial(ultralytics_family, "yolo11n.yaml", 160, "pt", frames=((1080, 1920), (333, 250))),
    "hf-detr-padded": partial(huggingface_family, "detr", "DetrImageProcessor", **_PADDED),
    "hf-conditional-detr-padded": partial(
        huggingface_family, "conditional_detr", "ConditionalDetrImageProcessor", **_PADDED
    ),
    "hf-table-transformer-padded": partial(
        huggingface_family, "table-transformer", "DetrImageProcessor", **_PADDED
    ),
    "hf-rt-detr-padded": partial(huggingface_family, "rt_detr", "RTDetrImageProcessor", **_PADDED),
    "hf-detr-bicubic-unscaled": partial(
        huggingface_family, "detr", "DetrImageProcessor", resample=3, do_rescale=False, **_FRAMES
    ),
    "hf-yolos-nearest-rescaled": partial(
        huggingface_family, "yolos", "YolosImageProcessor", resample=0, rescale_factor=1 / 128, **_FRAMES
    ),
}

# Masks, keypoints and rotated boxes: each of the three families in each kind of file.
_MIXED = {"frames": ((270, 480), (333, 250), (100, 75))}
TASKS = {
    f"{family}-{task}-{form}": partial(ultralytics_family, f"{family}n-{task}.yaml", 160, form, **_MIXED)
    for turn, family in enumerate(["yolov8", "yolo11", "yolo26"])
    for task, form in zip(_TASKS, (["pt", "torchscript", "onnx"] * 2)[turn:], strict=False)
}
for _task in "seg", "pose":
    TASKS[f"yolo11-{_task}-onnx-nms"] = partial(
        ultralytics_family, f"yolo11n-{_task}.yaml", 160, "onnx", nms=True, **_MIXED
    )
TASKS["yolo26-seg-pt-nms"] = partial(
    ultralytics_family, "yolo26n-seg.yaml", 160, "pt", end_to_end=False, **_MIXED
)
