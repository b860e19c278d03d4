import os

import torch
from torch.utils.data import Dataset, default_collate

from ordinary import data
from ordinary.setting import program

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _folder(setting):
    return data.image_folder(setting, setting.count(24, 384, 192_000))


def crop_size(setting):
    return setting.count(32, 224, 224)


def batch_size(setting):
    return setting.count(4, 32, 32)


def imagenet_recipe(setting):
    from torchvision import transforms

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(crop_size(setting)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def imagenet_dataset(setting):
    from torchvision import datasets

    return datasets.ImageFolder(_folder(setting), imagenet_recipe(setting))


@program("ImageFolder, v1 transforms", needs="torchvision")
def image_folder(setting):
    return setting.train(
        setting.DataLoader(imagenet_dataset(setting), batch_size(setting), shuffle=True)
    )


@program("ImageFolder, v2 transforms and MixUp", needs="torchvision")
def mixup(setting):
    from torchvision import datasets
    from torchvision.transforms import v2

    transform = v2.Compose(
        [
            v2.PILToTensor(),
            v2.RandomResizedCrop(size=(crop_size(setting),) * 2, antialias=True),
            v2.RandomHorizontalFlip(p=0.5),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean=MEAN, std=STD),
        ]
    )
    dataset = datasets.ImageFolder(_folder(setting), transform)
    mix = v2.RandomChoice([v2.CutMix(num_classes=data.CLASSES), v2.MixUp(num_classes=data.CLASSES)])

    def collate_fn(batch):
        return mix(*default_collate(batch))

    loader = setting.DataLoader(dataset, batch_size(setting), shuffle=True, collate_fn=collate_fn)
    return setting.train(loader)


@program("timm's create_loader", needs="timm")
def timm_loader(setting):
    from timm.data import create_dataset, create_loader

    with setting.patched():
        loader = create_loader(
            create_dataset("", str(_folder(setting)), is_training=True),
            input_size=(3, crop_size(setting), crop_size(setting)),
            batch_size=batch_size(setting),
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            re_prob=0.25,
            use_prefetcher=False,  # It needs a GPU.
            **{"persistent_workers": False, **setting.options},
        )
    return setting.train(loader)


@program("A class over a DataFrame of paths", needs="pandas torchvision")
def frame_of_paths(setting):
    import pandas as pd
    from PIL import Image
    from torchvision import transforms

    class Labelled(Dataset):
        def __init__(self, annotations_file, img_dir, transform):
            self.img_labels = pd.read_csv(annotations_file)
            self.img_dir = img_dir
            self.transform = transform

        def __len__(self):
            return len(self.img_labels)

        def __getitem__(self, idx):
            row = self.img_labels.iloc[idx]
            image = Image.open(os.path.join(self.img_dir, row["image"])).convert("RGB")
            return self.transform(image), self.img_labels.iloc[idx, 1]

    crop = crop_size(setting)
    steps = [transforms.Resize(crop * 8 // 7), transforms.RandomCrop(crop), transforms.ToTensor()]
    table = data.image_table(setting, setting.count(24, 384, 1_000_000))
    dataset = Labelled(*table, transforms.Compose(steps))
    return setting.train(setting.DataLoader(dataset, batch_size(setting), shuffle=True))


@program("Detection with tv_tensors", needs="torchvision")
def detection(setting):
    from torchvision import tv_tensors
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    class Boxes(Dataset):
        def __init__(self, root, annotations, transforms):
            self.root, self.annotations, self.transforms = root, annotations, transforms

        def __len__(self):
            return len(self.annotations)

        def __getitem__(self, idx):
            entry = self.annotations[idx]
            image = tv_tensors.Image(decode_image(os.path.join(self.root, entry["file_name"])))
            boxes = tv_tensors.BoundingBoxes(
                entry["boxes"], format="XYXY", canvas_size=image.shape[-2:]
            )
            target = {"boxes": boxes, "labels": torch.tensor(entry["labels"]), "image_id": idx}
            return self.transforms(image, target)

    transforms = v2.Compose(
        [
            v2.RandomHorizontalFlip(0.5),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
            v2.ToPureTensor(),
        ]
    )
    count = setting.count(24, 384, 118_000)  # As many as COCO has.
    folder = data.image_folder(setting, min(count, 1000))
    dataset = Boxes(folder, data.annotations(setting, count), transforms)
    loader = setting.DataLoader(
        dataset, 8, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )
    return setting.train(loader)


@program("albumentations with OpenCV", needs="albumentations cv2")
def albumented(setting):
    import albumentations as A
    import cv2
    from albumentations.pytorch import ToTensorV2

    class Photos(Dataset):
        def __init__(self, images_filepaths, transform):
            self.images_filepaths, self.transform = images_filepaths, transform

        def __len__(self):
            return len(self.images_filepaths)

        def __getitem__(self, idx):
            path = self.images_filepaths[idx]
            image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
            label = int(os.path.normpath(path).split(os.sep)[-2][-1])
            return self.transform(image=image)["image"], label

    crop = crop_size(setting)
    transform = A.Compose(
        [
            A.SmallestMaxSize(max_size=crop * 8 // 7),
            A.Affine(scale=(0.95, 1.05), rotate=(-15, 15), p=0.5),
            A.RandomCrop(height=crop, width=crop),
            A.RandomBrightnessContrast(p=0.5),
            A.Normalize(mean=MEAN, std=STD),
            ToTensorV2(),
        ],
        seed=137,
    )
    count = setting.count(24, 384, 1_000_000)
    folder = data.image_folder(setting, files := min(count, 1000))
    paths = [f"{folder}/{data.photo_name(number % files)}" for number in range(count)]
    return setting.train(
        setting.DataLoader(Photos(paths, transform), batch_size(setting), shuffle=True)
    )
