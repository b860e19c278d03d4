"""WebDataset's tar shards. The webdataset library is the oracle."""

import gzip
import io
import os
import pickle
import shutil
import subprocess
import tarfile
import warnings

import numpy as np
import pytest
import torch
from loader_kit import read_counters
from loopback_server import Server
from record_writers import assert_same, write_array_record, write_mds

from fastloader import Cache, ChunkShuffleSampler, DataLoader, RecordDataset
from fastloader.readers.formats import record_file, tar

webdataset = pytest.importorskip("webdataset")
FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


def as_url(path):
    """webdataset takes a drive's letter for a scheme."""
    return f"file:{path}" if os.path.splitdrive(path)[0] else str(path)


def as_webdataset_reads(*paths):
    samples = webdataset.WebDataset([as_url(path) for path in paths], shardshuffle=False)
    return [{k: v for k, v in s.items() if k not in ("__url__", "__local_path__")} for s in samples]


def write_tar(path, files, mode="w", **options):
    """`files` has a name with bytes, or with another type of member."""
    with tarfile.open(path, mode, **options) as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.mtime = 1e9 + 0.5
            if isinstance(data, tuple):
                member.type, member.linkname = data
            member.size = len(data) if isinstance(data, bytes) else 0
            archive.addfile(member, io.BytesIO(data) if member.size else None)
    return path


def write_shards(folder, shards=3, samples=10, size=3000, suffix=".tar"):
    rng = np.random.default_rng(0)
    pattern = f"{folder}/%03d{suffix}"
    with webdataset.ShardWriter(as_url(pattern), maxcount=samples, verbose=0) as writer:
        for number in range(shards * samples):
            data = rng.bytes(int(rng.integers(size // 2, size)))
            writer.write({"__key__": f"{number:05d}", "jpg": data, "cls": number % 7})
    return sorted(folder.glob(f"*{suffix}"))


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("seed", range(2 * int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))))
def test_samples_are_those_of_webdataset(tmp_path, kind, mode, seed):
    rng, files = np.random.default_rng(seed), []
    folders = ["", "./", "a.b/", "é 犬/", "\udcff/", "d" * 60 + "/" + "e" * 70 + "/"]
    folders += ["x" * 300 + "/"] * (kind != "ustar")
    others = [("README", b"?"), ("__meta__/a.b", b"?"), ("empty.d", (tarfile.DIRTYPE, ""))]
    others += [("link.jpg", (tarfile.SYMTYPE, "t" * (90 if kind == "ustar" else 200)))]
    for number in range(30):
        for extension in rng.permutation(["JPG", "seg.png", "cls"]):
            size = rng.choice([0, 1, 511, 512, 513, 20_000])
            files.append((f"{folders[number % len(folders)]}{number}.{extension}", rng.bytes(size)))
            files += [others[rng.integers(len(others))]] * (rng.random() < 0.2)
    path = write_tar(tmp_path / "a.tar", files, mode, format=FORMATS[kind])
    wanted, dataset = as_webdataset_reads(path), RecordDataset(path)
    assert len(wanted) == 30 and everything(dataset) == wanted
    order = rng.integers(-30, 30, 50).tolist()
    assert pickle.loads(pickle.dumps(dataset)).__getitems__(order) == [wanted[i] for i in order]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("options", ["--format=ustar", "--format=pax", "-z", "-b2048"])
def test_what_the_tar_command_writes_reads(tmp_path, options):
    (folder := tmp_path / ("long" * 24)).mkdir()
    names = [f"{folder.name}/{n}.{extension}" for n in range(5) for extension in ("json", "txt")]
    for name in names:
        (tmp_path / name).write_text(name)
    subprocess.run(["tar", "-c", options, "-f", "shard", *names], cwd=tmp_path, check=True)
    assert everything(RecordDataset(tmp_path / "shard")) == as_webdataset_reads(tmp_path / "shard")


def test_a_member_of_8_gib_is_passed_over_by_its_size(tmp_path):
    for kind in ("gnu", "pax"):
        with open(tmp_path / "a.tar", "wb") as file:
            for name, size in (("0.cls", 0), ("0.mp4", 8 << 30), ("1.cls", 0)):
                member = tarfile.TarInfo(name)
                member.size = size
                file.write(member.tobuf(FORMATS[kind]))
                file.seek(size, os.SEEK_CUR)
            file.write(bytes(1024))
        assert RecordDataset(tmp_path / "a.tar", columns=["__key__"])[1] == {"__key__": "1"}


def test_the_litter_of_macos_is_passed_over(tmp_path):
    path = write_tar(
        tmp_path / "a.tar", [("d/._0.jpg", b"?"), ("d/0.jpg", b"x"), ("d/.DS_Store", b"")]
    )
    assert everything(RecordDataset(path)) == [{"__key__": "d/0", "jpg": b"x"}]


def test_shards_are_named_by_ranges_globs_and_folders(tmp_path):
    paths = write_shards(tmp_path, shards=12, samples=2)
    (tmp_path / "000.tar.idx").write_text("v1.2")
    for source in (tmp_path / "{000..011}.tar", tmp_path / "*.tar", tmp_path, paths):
        assert everything(RecordDataset(source)) == as_webdataset_reads(*paths)
    for written in ("0{10..08}.tar", "{001,004}.tar", "0{0..1}{0..1}.tar"):
        wanted = as_webdataset_reads(
            *webdataset.shardlists.expand_urls(f"{tmp_path.as_posix()}/{written}")
        )
        assert everything(RecordDataset(tmp_path / written)) == wanted
    with pytest.raises(FileNotFoundError, match=r"012\.tar"):
        RecordDataset(tmp_path / "{000..012}.tar")
    with pytest.raises(ValueError, match="limit"):
        RecordDataset(tmp_path / "{0..99999999999}.tar")


def test_an_archive_beside_other_records_is_not_taken_for_a_shard(tmp_path):
    write_mds(tmp_path / "streams" / "a", {"x": "int"}, [{"x": 1}])
    (tmp_path / "streams.tar.gz").write_bytes(b"half a download")
    assert everything(RecordDataset(tmp_path)) == [{"x": 1}]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("batch_size", [7, 1500])
def test_batches_are_native_and_as_torch_collates_them(tmp_path, suffix, batch_size):
    paths = write_shards(tmp_path, 2, batch_size + 3, 300_000 // batch_size, suffix)
    dataset, samples = RecordDataset(tmp_path), as_webdataset_reads(*paths)
    nest = torch.utils.data.ConcatDataset([RecordDataset(path) for path in paths])
    for source in (dataset, nest):
        torch.manual_seed(0)
        wanted = list(torch.utils.data.DataLoader(samples, batch_size, shuffle=True))
        torch.manual_seed(0)
        with DataLoader(source, batch_size, shuffle=True, num_workers=2) as loader:
            assert list(loader) == wanted
            assert (loader.stats().lane, loader.stats().native_fallbacks) == ("native", {})


def test_bytes_and_text_of_the_other_formats_are_native_too(tmp_path):
    records = [b"", b"a" * 9_000_000, b"bc"]
    text = [{"id": n, "text": "é" * n, "raw": bytes(n)} for n in range(3)]
    folder = write_mds(tmp_path / "b", {"id": "int", "text": "str", "raw": "bytes"}, text)
    for source in (write_array_record(tmp_path / "a", records), folder):
        with DataLoader(dataset := RecordDataset(source), 3, num_workers=2) as loader:
            assert_same(list(loader), list(torch.utils.data.DataLoader(dataset, 3)))
            assert loader.stats().lane == "native"
    shard = folder / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes().replace("éé".encode(), b"\xff" * 4))
    with pytest.raises(ValueError, match=r"record 2 of .*shard\.00000.*'text' does not decode"):
        list(DataLoader(dataset, 3, num_workers=1))


def test_only_the_bytes_of_a_sample_are_read(tmp_path):
    write_shards(tmp_path, size=100_000)
    dataset = RecordDataset(tmp_path, columns=["jpg"])
    assert len(dataset[17]["jpg"]) == read_counters(dataset)["bytes_read"]


@pytest.mark.parametrize("mode", ["auto", "process"])
def test_a_gzipped_shard_is_one_chunk(tmp_path, mode):
    paths = write_shards(tmp_path, 16, 20, 10_000, ".tar.gz")
    dataset = RecordDataset(tmp_path, cache=Cache("2MB"))
    sampler = ChunkShuffleSampler(dataset)
    assert 3 < sampler.buffer_chunks < 10
    with DataLoader(dataset, 4, sampler=sampler, num_workers=2, worker_mode=mode) as loader:
        keys = [key for batch in loader for key in batch["__key__"]]
        assert loader.stats().cache_misses == len(paths)
    assert keys != sorted(keys) == [sample["__key__"] for sample in as_webdataset_reads(*paths)]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_shards_are_read_by_url_in_few_requests(tmp_path, suffix):
    pytest.importorskip("aiohttp")
    paths = write_shards(tmp_path, 2, 100, 400_000 if suffix == ".tar" else 4000, suffix)
    wanted, server = as_webdataset_reads(*paths), Server(tmp_path)
    try:
        dataset = RecordDataset(f"{server.url}/{{000..001}}{suffix}")
        assert dataset[150] == wanted[150] and server.take_log()["GET"] < 30
        sampler = ChunkShuffleSampler(dataset)
        with DataLoader(dataset, None, sampler=sampler, num_workers=0) as loader:
            assert sorted(loader, key=lambda sample: sample["__key__"]) == wanted
        assert server.take_log()["GET"] < 30
    finally:
        server.close()


@pytest.fixture
def scans(monkeypatch):
    counted, scan = [], tar.TarFile.scan
    monkeypatch.setattr(tar.TarFile, "scan", lambda file: counted.append(1) or scan(file))
    return counted


def test_a_shard_is_indexed_once_until_it_changes(tmp_path, scans):
    (folder := tmp_path / "shards").mkdir()
    paths, cache = write_shards(folder), Cache(0, directory=tmp_path / "kept")
    dataset = RecordDataset(folder, cache=cache)
    for _ in range(2):
        assert len(list(DataLoader(pickle.loads(pickle.dumps(dataset)), 5, num_workers=1))) == 6
    assert everything(RecordDataset(folder, cache=cache)) == everything(dataset) and len(scans) == 3
    write_tar(paths[1], [("new.jpg", b"x"), ("new.cls", b"1")])
    assert dataset[10]["__key__"] == "new" and len(dataset) == 21 and len(scans) == 4
    rng = np.random.default_rng(0)
    for _ in range(20):
        for index in (tmp_path / "kept" / "fastloader-index-1").iterdir():
            data = bytearray(index.read_bytes())
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
            index.write_bytes(
                data[: rng.choice([len(data), len(data), rng.integers(len(data)) + 1])]
            )
        assert everything(RecordDataset(folder, cache=cache)) == everything(dataset)


def test_a_long_wait_shows_its_progress(tmp_path, monkeypatch, capsys):
    write_shards(tmp_path)
    RecordDataset(tmp_path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(record_file, "_QUIET_S", 0)
    RecordDataset(tmp_path)
    first, last = capsys.readouterr().err.splitlines()
    assert "(0 of 3 files)" in first and "100% (3 of 3 files)" in last


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_shard_that_is_cut_short_anywhere_is_refused(tmp_path, is_packed):
    files = [(f"{'n' * 120}{n}.bin", bytes([n + 1]) * 700) for n in range(3)]
    whole = write_tar(tmp_path / "a.tar", files).read_bytes()
    whole = gzip.compress(whole) if is_packed else whole[: len(whole.rstrip(b"\0")) + 324 + 512]
    for size in range(4, len(whole), 1 if is_packed else 127):
        (tmp_path / "a.tar").write_bytes(whole[:size])
        with pytest.raises(OSError, match=r"a\.tar.*cut short"):
            RecordDataset(tmp_path)
    for size in range(512, len(whole) * (not is_packed), 512):
        (tmp_path / "a.tar").write_bytes(whole[:size])
        with pytest.raises(OSError, match=r"a\.tar.*cut short"):
            RecordDataset(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:1030] + b"?" + data[1031:], "header at byte 1,024 is damaged"),
        (lambda data: data[:1024] + bytes(1024) + data[2048:], "ends at byte 1,024, but more"),
        (lambda data: data[:1024] + bytes(9_000_000), "not fully downloaded"),
        (lambda data: data + data, "joined with cat"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "CRC"),
        (lambda data: b"<html>" * 200, "not a tar file"),
        (lambda data: b"\x28\xb5\x2f\xfd" + data, "zstd"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b"", "empty"),
    ],
)
def test_a_damaged_shard_loses_no_samples_in_silence(tmp_path, spoil, cause):
    files = [(f"{n}.bin", b"x") for n in range(3)]
    path = write_tar(tmp_path / "a.tar", files, format=tarfile.USTAR_FORMAT)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises((OSError, ValueError), match=rf"a\.tar.*{cause}"):
        RecordDataset(tmp_path)


@pytest.mark.slow
def test_mutated_headers_read_or_are_refused(tmp_path):
    files = [(f"{'é' * 70}{n}.{field}", b"x" * 30) for n in range(2) for field in "ab"]
    sound, rng = write_tar(tmp_path / "a.tar", files).read_bytes(), np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        data, block = bytearray(sound), 512 * int(rng.integers(16))
        at = block + int(rng.choice([rng.integers(20), rng.integers(124, 136), 156]))
        data[at] = rng.choice([*b"\0 079=\x80\xffLSx-", rng.integers(256)])
        if data[block + 257 :].startswith(b"ustar"):
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
        (tmp_path / "a.tar").write_bytes(data)
        try:
            everything(RecordDataset(tmp_path / "a.tar"))
        except (OSError, ValueError) as error:
            assert "a.tar" in str(error)
            refused += 1
    assert 100 < refused < 1400


def test_samples_whose_fields_differ_are_named(tmp_path):
    write_tar(tmp_path / "a.tar", [("0.jpg", b"a"), ("0.cls", b"1"), ("1.jpg", b"b")])
    write_tar(tmp_path / "b.tar", [("2.jpg", b"c"), ("2.txt", b"")])
    with pytest.raises(
        ValueError, match=r"'0' in .*\['cls', 'jpg'\], but '1' in .*a\.tar.*columns="
    ):
        RecordDataset(tmp_path / "a.tar")
    with pytest.raises(ValueError, match=r"'2' in .*b\.tar.* but '0' in .*a\.tar"):
        RecordDataset(tmp_path, columns=["txt"])
    with pytest.raises(ValueError, match="no column 'png'"):
        RecordDataset(tmp_path, columns=["png"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loader = DataLoader(RecordDataset(tmp_path, columns=["jpg"]), 3, num_workers=1)
        assert list(loader) == [{"jpg": [b"a", b"b", b"c"]}] and loader.stats().lane == "native"
    with pytest.raises(OSError, match="sample '0' has the field 'jpg' twice"):
        RecordDataset(write_tar(tmp_path / "c.tar", [("0.jpg", b""), ("0.JPG", b"")]))
