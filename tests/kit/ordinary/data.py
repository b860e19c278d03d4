"""The programs' generated data. Each input is written once for each folder."""

import io
import os
import pickle
import shutil
import tarfile
import wave

import numpy as np

CLASSES = 10
_DISTINCT_PHOTOS = 64


def made(path, write):
    if not path.exists():
        draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
        write(draft)
        try:
            draft.rename(path)
        except OSError:  # Another process was quicker.
            shutil.rmtree(draft)
    return path


def photo(number, size):
    from PIL import Image

    rng = np.random.default_rng(number)
    coarse = Image.fromarray(rng.integers(0, 256, (12, 16, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize(size, Image.BICUBIC), np.int16)
    pixels = pixels + rng.integers(-12, 12, pixels.shape, dtype=np.int16)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def photo_size(setting):
    return (64, 48) if setting.size == "tiny" else (500, 375)


def _photos(setting):
    return [photo(number, photo_size(setting)) for number in range(_DISTINCT_PHOTOS)]


def photo_name(number):
    return f"class{number % CLASSES}/{number:07}.jpg"


def image_folder(setting, count):
    """All but the first few files are hard links."""

    def write(folder):
        for label in range(CLASSES):
            (folder / f"class{label}").mkdir(parents=True)
        for number, content in enumerate(_photos(setting)[:count]):
            (folder / photo_name(number)).write_bytes(content)
        for number in range(_DISTINCT_PHOTOS, count):
            os.link(folder / photo_name(number % _DISTINCT_PHOTOS), folder / photo_name(number))

    return made(setting.folder / f"images-{setting.size}-{count}", write)


def image_table(setting, rows):
    """A CSV file of names and labels, and the folder that they are in."""
    files = min(rows, 1000)

    def write(path):
        lines = (f"{photo_name(row % files)},{row % CLASSES},{row / 7}\n" for row in range(rows))
        path.write_text("image,label,weight\n" + "".join(lines))

    return made(setting.folder / f"labels-{rows}.csv", write), image_folder(setting, files)


def annotations(setting, count):
    rng, (width, height) = np.random.default_rng(0), photo_size(setting)
    corners = rng.uniform(0, 0.5, (count, 3, 4)) + np.array([0, 0, 0.5, 0.5])
    boxes = (corners * [width, height, width, height]).tolist()
    return [
        {
            "file_name": photo_name(number % min(count, 1000)),
            "boxes": boxes[number][: 1 + number % 3],
            "labels": list(range(1 + number % 3)),
        }
        for number in range(count)
    ]


def _words(setting):
    # As many as BERT's vocabulary has.
    return [f"w{number:x}" for number in range(setting.count(300, 30_000, 30_000))]


def sentences(setting, count):
    rng, words = np.random.default_rng(0), np.array(_words(setting))
    distinct = [" ".join(rng.choice(words, rng.integers(8, 120))) for _ in range(min(count, 2000))]
    return [distinct[number % len(distinct)] + f" w{number % 16:x}" for number in range(count)]


def tokenizer_folder(setting):
    def write(folder):
        import tokenizers
        from transformers import PreTrainedTokenizerFast

        special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
        vocabulary = {word: at for at, word in enumerate([*special.values(), *_words(setting)])}
        core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        core.normalizer = tokenizers.normalizers.BertNormalizer()
        core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        wrapper = PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=128, **special)
        wrapper.save_pretrained(folder)

    return made(setting.folder / f"tokenizer-{setting.size}", write)


def parquet_files(setting, count, shards=8):
    def write(folder):
        import pyarrow.parquet

        folder.mkdir()
        table = pyarrow.table({"text": sentences(setting, count), "label": np.arange(count) % 2})
        for shard in range(shards):
            part = table.slice(shard * count // shards, count // shards)
            pyarrow.parquet.write_table(part, folder / f"{shard}.parquet", row_group_size=1000)

    folder = made(setting.folder / f"parquet-{setting.size}-{count}", write)
    return sorted(map(str, folder.iterdir()))


def token_file(setting, count):
    tokens = lambda: np.random.default_rng(0).integers(0, 50_000, count, dtype=np.uint16)  # noqa: E731
    return made(setting.folder / f"tokens-{count}.bin", lambda path: tokens().tofile(path))


def tar_shards(setting, count, shards=8):
    def write(folder):
        folder.mkdir()
        photos = _photos(setting)
        for shard in range(shards):
            with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
                for number in range(shard, count, shards):
                    parts = {"jpg": photos[number % len(photos)], "cls": b"%d" % (number % CLASSES)}
                    for extension, content in parts.items():
                        member = tarfile.TarInfo(f"{number:07}.{extension}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))

    folder = made(setting.folder / f"shards-{setting.size}-{count}", write)
    return f"{folder}/{{000..{shards - 1:03}}}.tar"


def lmdb_folder(setting, count):
    def write(folder):
        import lmdb

        rng = np.random.default_rng(0)
        with lmdb.open(str(folder), map_size=1 << 32) as env, env.begin(write=True) as txn:
            for number in range(count):
                image = rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)
                txn.put(b"%08d" % number, pickle.dumps((image, number % CLASSES)))

    return made(setting.folder / f"lmdb-{count}", write)


def wav_folder(setting, count):
    def write(folder):
        folder.mkdir()
        rng = np.random.default_rng(0)
        for number in range(min(count, 64)):
            with wave.open(str(folder / f"{number:06}.wav"), "wb") as clip:
                clip.setparams((1, 2, 16_000, 0, "NONE", ""))
                frames = rng.integers(1, 5) * setting.count(500, 16_000, 16_000)
                clip.writeframes(rng.integers(-9000, 9000, frames, dtype="<i2").tobytes())
        for number in range(64, count):
            os.link(folder / f"{number % 64:06}.wav", folder / f"{number:06}.wav")

    return made(setting.folder / f"clips-{setting.size}-{count}", write)


def weather_store(setting, steps):
    def write(path):
        import pandas as pd
        import xarray as xr

        rng, axes = np.random.default_rng(0), ("time", "lat", "lon")
        fields = {name: (axes, rng.random((steps, 32, 64), "f4")) for name in ("t2m", "wind")}
        times = pd.date_range("2000-01-01", periods=steps, freq="6h")
        weather = xr.Dataset(
            fields, {"time": times, "lat": np.arange(32.0), "lon": np.arange(64.0)}
        )
        chunks = {name: {"chunks": (8, 32, 64)} for name in fields}
        weather.to_zarr(path, encoding=chunks, consolidated=False)

    return made(setting.folder / f"weather-{steps}.zarr", write)
