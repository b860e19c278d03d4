"""Jobs in which most of an epoch is the same as the last, as people write them."""

import functools
import random

import numpy as np
import torch
from torch.utils.data import Dataset

from ordinary import classifiers, data
from ordinary.setting import REPEATING, program
from ordinary.vision import MEAN, STD, batch_size, crop_size, imagenet_recipe

repeating = functools.partial(program, group=REPEATING)


@repeating("An own class, validation", needs="torchvision")
def own_validation(setting):
    from torchvision import transforms as T

    dataset, crop = classifiers.own_dataset(setting), crop_size(setting)
    steps = [T.Resize(crop * 8 // 7), T.CenterCrop(crop), T.ToTensor(), T.Normalize(MEAN, STD)]
    dataset.transform = T.Compose(steps)
    return setting.train(setting.DataLoader(dataset, batch_size(setting)))


@repeating("ImageFolder, ImageNet recipe", needs="torchvision")
def folder_for_training(setting):
    return classifiers.over_image_folder(setting, imagenet_recipe(setting), shuffle=True)


def _utterances(setting):
    """FLAC files as long as LibriSpeech's, of tones in noise."""
    count, rate = setting.count(12, 256, 256), 16_000

    def write(folder):
        import soundfile

        folder.mkdir()
        rng = np.random.default_rng(0)
        for number in range(count):
            times = np.arange(int(rate * rng.uniform(*setting.count((0.2, 0.4), *[(8, 16)] * 2))))
            tones = sum(np.sin(times * pitch) for pitch in rng.uniform(0.02, 0.5, 4)) / 16
            soundfile.write(
                folder / f"{number}.flac", tones + rng.normal(0, 0.01, len(times)), rate
            )

    return sorted(data.made(setting.folder / f"utterances-{count}", write).glob("*.flac"))


@repeating("Speech features", needs="soundfile torchaudio")
def speech(setting):
    import soundfile
    import torchaudio

    class Utterances(Dataset):
        def __init__(self, paths):
            self.paths = paths
            self.mel = torchaudio.transforms.MelSpectrogram(16_000, 400, hop_length=160, n_mels=80)

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            sound, _ = soundfile.read(self.paths[index], dtype="float32")
            return self.mel(torch.from_numpy(sound)).add(1e-6).log().T, index % data.CLASSES

    def collate(samples):
        features, labels = zip(*samples, strict=True)
        return torch.nn.utils.rnn.pad_sequence(features, batch_first=True), torch.tensor(labels)

    dataset, size = Utterances(_utterances(setting)), setting.count(4, 16, 16)
    return setting.train(setting.DataLoader(dataset, size, shuffle=True, collate_fn=collate))


def _clouds(setting, suffix, save, load):
    """Each file has a cloud of points with their features, and training takes a random part."""
    count, points = setting.count(12, 1024, 1024), setting.count(64, 4096, 4096)

    def write(folder):
        folder.mkdir()
        rng = np.random.default_rng(0)
        for number in range(count):
            arrays = {
                "points": rng.normal(size=(points, 3)).astype("f4"),
                "features": rng.normal(size=(points, 6)).round(2).astype("f4"),
                "labels": rng.integers(0, 20, points),
            }
            save(folder / f"{number}{suffix}", arrays)

    class Clouds(Dataset):
        paths = sorted(data.made(setting.folder / f"clouds{suffix}-{count}", write).iterdir())

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            cloud, start = load(self.paths[index]), random.randrange(points // 2)
            return {name: values[start : start + points // 2] for name, values in cloud.items()}

    return setting.train(setting.DataLoader(Clouds(), batch_size(setting), shuffle=True))


@repeating("One .npz file for each sample, with a random part")
def npz_files(setting):
    def load(path):
        with np.load(path) as archive:
            return {name: archive[name] for name in archive.files}

    return _clouds(setting, ".npz", lambda path, arrays: np.savez_compressed(path, **arrays), load)


@repeating("One .pt file for each sample, with a random part")
def pt_files(setting):
    def save(path, arrays):
        torch.save({name: torch.from_numpy(values) for name, values in arrays.items()}, path)

    return _clouds(setting, ".pt", save, lambda path: torch.load(path, weights_only=True))
