"""The pipelines of libraries for scans, graphs and maps."""

from ordinary import project_data
from ordinary.setting import project


@project("MONAI, Dataset", needs="monai nibabel")
def scans(setting):
    from monai import transforms as T
    from monai.data import CacheDataset, DataLoader, Dataset

    both, patch = ["image", "label"], setting.count(8, 96, 96)
    steps = [
        T.LoadImaged(both),
        T.EnsureChannelFirstd(both),
        T.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
        T.CropForegroundd(both, source_key="image", allow_smaller=True),
        T.Orientationd(both, axcodes="RAS"),
        T.Spacingd(both, pixdim=(1.5, 1.5, 1.5), mode=("bilinear", "nearest")),
        T.RandCropByPosNegLabeld(both, "label", (patch,) * 3, num_samples=4, image_key="image"),
    ]
    recipe = T.Compose(steps).set_random_state(0)
    scans = project_data.scans(setting, setting.count(3, 4, 4, 12))
    is_cached = setting.is_cached_by_its_library
    dataset = CacheDataset(scans, recipe, progress=False) if is_cached else Dataset(scans, recipe)
    with setting.patched():
        loader = DataLoader(dataset, batch_size=1, shuffle=True, **setting.options)
    return setting.train(loader)


@project("PyG, TUDataset", needs="torch_geometric")
def graphs(setting):
    from torch_geometric.datasets import TUDataset
    from torch_geometric.loader import DataLoader

    # With its raw files in place it downloads nothing.
    dataset = TUDataset(project_data.molecules(setting, setting.count(24, 4096, 4096)), "MOLECULES")
    with setting.patched():
        loader = DataLoader(dataset, setting.count(8, 64, 64), shuffle=True, **setting.options)
    return setting.train(loader)


@project("torchgeo, RasterDataset", needs="torchgeo")
def maps(setting):
    from torchgeo.datasets import RasterDataset, stack_samples
    from torchgeo.samplers import RandomGeoSampler

    dataset = RasterDataset(project_data.scenes(setting, 4))
    sampler = RandomGeoSampler(dataset, setting.count(32, 256, 256), setting.count(12, 96, 96))
    batch_size = setting.count(4, 8, 8)
    loader = setting.DataLoader(dataset, batch_size, sampler=sampler, collate_fn=stack_samples)
    return setting.train(loader)
