"""Pipelines whose targets move with the image: masks and boxes."""

import contextlib
import io
import json
import os
import random

import numpy as np
import torch

from ordinary import project_data
from ordinary.setting import project
from ordinary.vision import MEAN, STD


class PairSteps:
    """torchvision's reference scripts have their own Compose, for an image with its target."""

    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, image, target):
        for step in self.steps:
            image, target = step(image, target)
        return image, target


@project("torchvision, segmentation preset", needs="torchvision")
def segmentation(setting):
    from torchvision import transforms as T
    from torchvision.datasets import VOCSegmentation
    from torchvision.transforms import functional as F

    base, crop = setting.count((40, 32), (520, 480), (520, 480))

    def resize(image, mask):
        side = random.randint(base // 2, base * 2)
        nearest = T.InterpolationMode.NEAREST
        return F.resize(image, side, antialias=True), F.resize(mask, side, nearest)

    def flip(image, mask):
        return (F.hflip(image), F.hflip(mask)) if random.random() < 0.5 else (image, mask)

    def cut(image, mask):
        if min(image.size) < crop:
            margins = (0, 0, *(max(0, crop - side) for side in image.size))
            image, mask = F.pad(image, margins), F.pad(mask, margins, fill=255)
        window = T.RandomCrop.get_params(image, (crop, crop))
        return F.crop(image, *window), F.crop(mask, *window)

    def to_tensors(image, mask):
        floats = F.convert_image_dtype(F.pil_to_tensor(image), torch.float)
        return F.normalize(floats, MEAN, STD), torch.as_tensor(np.array(mask), dtype=torch.int64)

    def padded(tensors, fill):
        shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
        batch = tensors[0].new_full((len(tensors), *shape), fill)
        for place, tensor in zip(batch, tensors, strict=True):
            place[..., : tensor.shape[-2], : tensor.shape[-1]].copy_(tensor)
        return batch

    def collate(samples):
        images, masks = zip(*samples, strict=True)
        return padded(images, 0), padded(masks, 255)

    root = project_data.voc(setting, setting.count(12, 96, 96))
    dataset = VOCSegmentation(root, transforms=PairSteps(resize, flip, cut, to_tensors))
    loader = setting.DataLoader(
        dataset, setting.count(4, 8, 8), shuffle=True, collate_fn=collate, drop_last=True
    )
    return setting.train(loader)


@project("torchvision, detection preset", needs="pycocotools torchvision")
def detection(setting):
    from pycocotools import mask as run_lengths
    from torchvision.datasets import CocoDetection
    from torchvision.transforms import functional as F

    def mask_of(polygons, width, height):
        layers = run_lengths.decode(run_lengths.frPyObjects(polygons, height, width))
        return torch.as_tensor(layers, dtype=torch.uint8).any(dim=2)

    def to_target(image, objects):
        objects = [each for each in objects if not each["iscrowd"]]
        column = lambda name: torch.tensor([each[name] for each in objects])  # noqa: E731
        boxes = column("bbox")
        boxes[:, 2:] += boxes[:, :2]
        boxes[:, 0::2].clamp_(0, image.width)
        boxes[:, 1::2].clamp_(0, image.height)
        masks = torch.stack([mask_of(each["segmentation"], *image.size) for each in objects])
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return image, {
            "boxes": boxes[has_area],
            "labels": column("category_id")[has_area],
            "masks": masks[has_area],
            "image_id": objects[0]["image_id"],
            "area": column("area"),
            "iscrowd": column("iscrowd"),
        }

    def flip(image, target):
        if torch.rand(1) < 0.5:
            target["boxes"][:, [0, 2]] = image.width - target["boxes"][:, [2, 0]]
            image, target["masks"] = F.hflip(image), target["masks"].flip(-1)
        return image, target

    def to_floats(image, target):
        return F.convert_image_dtype(F.pil_to_tensor(image), torch.float), target

    root = project_data.coco(setting, setting.count(12, 96, 96))
    steps = PairSteps(to_target, flip, to_floats)
    with contextlib.redirect_stdout(io.StringIO()):
        dataset = CocoDetection(root / "images", root / "instances.json", transforms=steps)
    loader = setting.DataLoader(
        dataset, 2, shuffle=True, collate_fn=lambda samples: tuple(zip(*samples, strict=True))
    )
    return setting.train(loader)


@project("ultralytics, mosaic", needs="ultralytics")
def mosaic(setting):
    os.environ["YOLO_CONFIG_DIR"] = str(setting.folder)  # Its import writes settings there.
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    root = project_data.coco(setting, setting.count(12, 256, 256))
    options, batch = (
        get_cfg(overrides={"imgsz": setting.count(64, 640, 640)}),
        setting.count(4, 8, 8),
    )
    classes = {"names": {label: str(label) for label in range(80)}, "nc": 80, "channels": 3}
    dataset = build_yolo_dataset(options, str(root / "images"), batch, classes)
    with setting.patched():  # It takes no persistent_workers, since its one iterator never ends.
        loader = build_dataloader(dataset, batch, setting.options["num_workers"], device="cpu")
        return setting.train(loader)


@project("mmengine, detection", needs="cv2 mmengine")
def open_mmlab(setting):
    import cv2
    from mmengine import fileio
    from mmengine.dataset import BaseDataset
    from mmengine.runner import Runner
    from mmengine.structures import BaseDataElement, InstanceData

    longest, shortest = setting.count((133, 80), (1333, 800), (1333, 800))

    # These four do the work of mmdetection's default steps.
    def load(sample):
        content = np.frombuffer(fileio.get(sample["img_path"]), np.uint8)
        boxes = np.array([each["bbox"] for each in sample["instances"]], np.float32)
        return sample | {"img": cv2.imdecode(content, cv2.IMREAD_COLOR), "boxes": boxes}

    def resize(sample):
        height, width = shape = sample["img"].shape[:2]
        scale = min(longest / max(shape), shortest / min(shape))
        image = cv2.resize(sample["img"], (round(width * scale), round(height * scale)))
        return sample | {"img": image, "boxes": sample["boxes"] * scale, "scale_factor": scale}

    def flip(sample):
        sample["flip"] = np.random.rand() < 0.5
        if sample["flip"]:
            sample["img"] = np.flip(sample["img"], 1)
            sample["boxes"][:, [0, 2]] = sample["img"].shape[1] - sample["boxes"][:, [2, 0]]
        return sample

    def pack(sample):
        if sample["img"].flags.c_contiguous:
            inputs = torch.from_numpy(sample["img"]).permute(2, 0, 1).contiguous()
        else:
            inputs = torch.from_numpy(np.ascontiguousarray(sample["img"].transpose(2, 0, 1)))
        labels = torch.tensor([each["label"] for each in sample["instances"]])
        target = BaseDataElement(
            metainfo={name: sample[name] for name in ("img_path", "scale_factor", "flip")},
            gt_instances=InstanceData(bboxes=torch.from_numpy(sample["boxes"]), labels=labels),
        )
        return {"inputs": inputs, "data_samples": target}

    class Coco(BaseDataset):
        def load_data_list(self):
            content = json.loads(fileio.get_text(self.ann_file))
            samples = [
                {"img_path": f"{self.data_root}/images/{image['file_name']}", "instances": []}
                for image in content["images"]
            ]
            for each in content["annotations"]:
                x, y, width, height = each["bbox"]
                instance = {"bbox": [x, y, x + width, y + height], "label": each["category_id"]}
                samples[each["image_id"]]["instances"].append(instance)
            return samples

    root = project_data.coco(setting, setting.count(12, 96, 96))
    dataset = Coco("instances.json", data_root=str(root), pipeline=[load, resize, flip, pack])
    config = {"dataset": dataset, "batch_size": 2, "sampler": {"type": "DefaultSampler"}}
    with setting.patched():
        loader = Runner.build_dataloader(config | setting.options, seed=0)
    return setting.train(loader, before_epoch=loader.sampler.set_epoch)
