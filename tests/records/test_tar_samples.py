"""Tar shards as people make them: mixed types, stray files, gaps and the habits of each tool."""

import pickle
import shutil
import subprocess

import pytest
import torch
from record_writers import write_mds
from test_tar_reading import as_url, as_webdataset_reads, everything, webdataset, write_tar

from fastloader import DataLoader, RecordDataset

COLUMNS = ["jpg;png", "txt"]


def photos(numbers, lacking=()):
    for n in numbers:
        for field in ("png", "jpg", "png jpg")[n % 3].split():
            yield f"{n}.{field}", f"{field} {n}".encode()
        if n not in lacking:
            yield f"{n}.txt", b"caption %d" % n


def as_webdataset_picks(paths, columns):
    samples = webdataset.WebDataset([*map(as_url, paths)], shardshuffle=False)
    picked = samples.to_tuple(*columns, handler=webdataset.ignore_and_continue)
    return [dict(zip(columns, values, strict=True)) for values in picked]


@pytest.mark.parametrize("lacking", [(), (0, 7, 9)])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_alternatives_strays_and_gaps_are_as_in_webdataset(tmp_path, mode, lacking):
    shards = [
        [("README.md", b"?"), *photos(range(5), lacking), ("meta.json", b"{}")],
        [("LICENSE.md", b"?")],
        [*photos(range(5, 9), lacking)],
        [*photos([9], lacking)],
    ]
    paths = [write_tar(tmp_path / f"{n}.tar", files, mode) for n, files in enumerate(shards)]
    columns = [*COLUMNS, "__key__"]
    wanted = as_webdataset_picks(paths, columns)
    dataset = RecordDataset(tmp_path, columns=columns, skip_incomplete=bool(lacking))
    assert len(wanted) == 10 - len(lacking)
    assert everything(dataset) == everything(pickle.loads(pickle.dumps(dataset))) == wanted
    with DataLoader(dataset, 4, num_workers=2) as loader:
        assert list(loader) == list(torch.utils.data.DataLoader(wanted, 4))
        assert (loader.stats().lane, loader.stats().native_fallbacks) == ("native", {})


@pytest.mark.parametrize("stray", [[], [("README.md", b"?")]])
@pytest.mark.parametrize("lacking", [(), (3,)])
@pytest.mark.parametrize("columns", [None, ["jpg", "txt"]])
def test_the_advice_of_the_error_works(tmp_path, stray, lacking, columns):
    files = [file for file in photos(range(12), lacking) if int(file[0].split(".")[0]) % 3 < 2]
    path = write_tar(tmp_path / "a.tar", files + stray)
    with pytest.raises(ValueError, match="Pass ") as caught:
        RecordDataset(path, columns=columns)
    arguments = str(caught.value).partition("Pass ")[2].partition(" to ")[0]
    dataset = RecordDataset(path, **eval(f"dict({arguments})"))
    assert everything(dataset) == as_webdataset_picks([path], COLUMNS)


def test_no_sample_is_left_out_unasked(tmp_path):
    path = write_tar(tmp_path / "a.tar", photos(range(6), lacking=[4]))
    with pytest.raises(ValueError, match=r"'4' in .*a\.tar.*skip_incomplete=True"):
        RecordDataset(path, columns=COLUMNS)
    with pytest.raises(ValueError, match=r"'0' in .*\['png', 'txt'\]"):
        RecordDataset(path, columns=["jpg"])
    with pytest.raises(ValueError, match=r"no column 'webp;gif'.*'jpg', 'png', 'txt'"):
        RecordDataset(path, columns=["webp;gif", "txt"], skip_incomplete=True)
    apart = write_tar(
        tmp_path / "b.tar", [*photos([0]), *sorted(photos([1, 4]), key=lambda f: f[1])]
    )
    with pytest.raises(ValueError, match=r"'1' in .*b\.tar.*--sort=name"):
        RecordDataset(apart, columns=COLUMNS, skip_incomplete=True)
    never = write_tar(tmp_path / "c.tar", [("0.jpg", b"a"), ("1.png", b"b")])
    with pytest.raises(ValueError, match=r"No sample.*'jpg;png'"):
        RecordDataset(never, skip_incomplete=True)


def test_mds_has_alternatives_too(tmp_path):
    write_mds(tmp_path / "a", {"label": "int"}, [{"label": 1}])
    write_mds(tmp_path / "b", {"cls": "int", "label": "int"}, [{"cls": 2, "label": 0}])
    with DataLoader(RecordDataset(tmp_path, columns=["cls;label"]), 2, num_workers=1) as loader:
        assert [batch["cls;label"].tolist() for batch in loader] == [[1, 2]]
        assert (loader.stats().lane, loader.stats().native_fallbacks) == ("native", {})


@pytest.mark.parametrize(("count", "columns"), [(300, None), (3, None), (3, ["jpg"])])
def test_a_dot_in_a_key_is_named_as_the_cause(tmp_path, count, columns):
    files = [(f"{kind}.{n}.jpg", b"x") for n in range(count) for kind in ["cat"]]
    path = write_tar(tmp_path / "a.tar", [*files, (f"dog.{count}.jpg", b"x")])
    with pytest.raises((OSError, ValueError), match=r"'cat\.\d+\.jpg'.*first dot"):
        RecordDataset(path, columns=columns)


@pytest.mark.parametrize(
    "command",
    ["bsdtar -J", "bsdtar -z", "bsdtar -j", "bsdtar -b 8192", "tar -b 8192", "tar -z -b 16384"],
)
def test_what_a_tool_writes_to_a_pipe_reads(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command.split()[0]}")
    files = dict(photos([1, 4]))
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    written = subprocess.check_output([*command.split(), "-cf", "-", *files], cwd=tmp_path)
    (path := tmp_path / "a.tar").write_bytes(written)
    with DataLoader(RecordDataset(path), 2, num_workers=1) as loader:
        assert list(loader) == list(torch.utils.data.DataLoader(as_webdataset_reads(path), 2))


def test_xz_may_be_padded_with_zeros(tmp_path):
    path = write_tar(tmp_path / "shard", photos([1, 4]), "w:xz")
    wanted = as_webdataset_reads(path)
    path.write_bytes(path.read_bytes().ljust(20 * 10240, b"\0"))
    assert everything(RecordDataset(path)) == wanted


@pytest.mark.parametrize(
    ("start", "cause"),
    [(b"\x28\xb5\x2f\xfd", "zstd"), (b"\x04\x22\x4d\x18", "LZ4"), (b"PK\x03\x04", "zip")],
)
def test_another_packing_is_named_however_short(tmp_path, start, cause):
    (tmp_path / "a.tar").write_bytes(start + bytes(100))
    with pytest.raises(OSError, match=cause):
        RecordDataset(tmp_path)


@pytest.mark.posix
def test_no_shard_in_a_folder_is_lost_or_repeated(tmp_path):
    (deep := tmp_path.joinpath(*"abcdefg")).mkdir(parents=True)
    paths = [write_tar(f / "x.tar", photos([n])) for f, n in ((deep, 1), (tmp_path, 4))]
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert everything(RecordDataset(tmp_path)) == as_webdataset_reads(*paths)
    (tmp_path / "y.tar").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match=r"y\.tar.*leads nowhere"):
        RecordDataset(tmp_path)


def test_a_dot_in_one_key_loses_no_sample(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("Paris.jpg", b"a"), ("St.Louis.jpg", b"b")])
    with pytest.raises(ValueError, match=r"'St\.louis\.jpg'.*first dot"):
        RecordDataset(path, columns=["jpg"])


@pytest.mark.parametrize(("stray", "skips"), [("README.md", False), ("meta.json", True)])
def test_a_stray_file_is_no_column_by_default(tmp_path, stray, skips):
    path = write_tar(tmp_path / "a.tar", [(stray, b"?"), *photos([1, 4])])
    found = everything(RecordDataset(path, skip_incomplete=skips))
    assert found == as_webdataset_picks([path], ["__key__", "jpg", "txt"])
