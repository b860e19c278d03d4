import pickle

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset, random_split

from ordinary import data
from ordinary.setting import program


@program("WebDataset shards", needs="webdataset torchvision")
def web_dataset(setting):
    import webdataset as wds
    from torchvision import transforms

    crop = setting.count(32, 224, 224)
    steps = [transforms.RandomResizedCrop(crop), transforms.ToTensor()]
    shards = data.tar_shards(setting, setting.count(32, 384, 8192))
    # Seeded, since by default it shuffles by the time and the process id.
    dataset = (
        wds.WebDataset(shards, shardshuffle=8, detshuffle=True, seed=1)
        .compose(wds.detshuffle(100, 100, seed=1))
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(transforms.Compose(steps), int)
    )
    return setting.train(setting.DataLoader(dataset, batch_size=setting.count(4, 32, 32)))


@program("LMDB", needs="lmdb")
def lmdb_records(setting):
    import lmdb

    class Records(Dataset):
        def __init__(self, path):
            self.env = lmdb.open(path, readonly=True, lock=False, readahead=False, meminit=False)
            with self.env.begin(write=False) as txn:
                self.keys = list(txn.cursor().iternext(values=False))

        def __len__(self):
            return len(self.keys)

        def __getitem__(self, index):
            with self.env.begin(write=False) as txn:
                image, label = pickle.loads(txn.get(self.keys[index]))
            return torch.from_numpy(image).permute(2, 0, 1).float() / 255, label

    dataset = Records(str(data.lmdb_folder(setting, setting.count(48, 8192, 100_000))))
    with dataset.env:
        return setting.train(setting.DataLoader(dataset, setting.count(8, 128, 128), shuffle=True))


def table_of_features(setting):
    rows, generator = setting.count(200, 50_000, 50_000), torch.Generator().manual_seed(0)
    features = torch.randn(rows, 64, generator=generator)
    dataset = TensorDataset(features, (features[:, 0] > 0).long())
    return random_split(dataset, [0.9, 0.1], generator)


@program("TensorDataset")
def tensors(setting):
    train, _ = table_of_features(setting)
    return setting.train(setting.DataLoader(train, setting.count(16, 256, 256), shuffle=True))


@program("WAV clips of varying length", needs="soundfile")
def clips(setting):
    import soundfile as sf

    class Clips(Dataset):
        def __init__(self, folder):
            self.paths = sorted(folder.glob("*.wav"))

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            samples, _ = sf.read(self.paths[index], dtype="float32")
            return torch.from_numpy(samples) * np.random.uniform(0.5, 1), index % data.CLASSES

    def collate_fn(batch):
        waves, labels = zip(*batch, strict=True)
        lengths = torch.tensor([len(wave) for wave in waves])
        return pad_sequence(waves, batch_first=True), lengths, torch.tensor(labels)

    dataset = Clips(data.wav_folder(setting, setting.count(24, 2048, 100_000)))
    batch_size = setting.count(4, 32, 32)
    loader = setting.DataLoader(dataset, batch_size, shuffle=True, collate_fn=collate_fn)
    return setting.train(loader)


@program("xarray over Zarr", needs="xarray zarr")
def weather(setting):
    import xarray as xr

    class Forecasts(Dataset):
        def __init__(self, store):
            # chunks=None: with dask, torch's forked workers hang once the parent has computed.
            self.ds = xr.open_zarr(store, chunks=None, consolidated=False)

        def __len__(self):
            return self.ds.sizes["time"] - 1

        def __getitem__(self, idx):
            now = self.ds[["t2m", "wind"]].isel(time=idx).to_array().values
            return torch.from_numpy(now), torch.from_numpy(self.ds["t2m"].isel(time=idx + 1).values)

    dataset = Forecasts(data.weather_store(setting, setting.count(17, 193, 8193)))
    return setting.train(setting.DataLoader(dataset, setting.count(4, 16, 16), shuffle=True))
