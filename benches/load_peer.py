"""The Python contestants of the `load` cases: load_peer.py CASE CONTESTANT DATA_DIR.

`load_peer.py write FASHION_MNIST_DIR DATA_DIR` first stores the images in each format.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"

import litdata
import numpy as np
import pyarrow as pa
import torch
from litdata.streaming import Cache
from pyarrow import parquet
from torch_peer import idx_payload

BATCH = 256
COPIES = 4
EPOCHS = 3
PIXELS = 784
ROW_GROUP = 1000


def write(fashion_mnist: Path, folder: Path) -> None:
    images = idx_payload(fashion_mnist / "train-images-idx3-ubyte").view(-1, PIXELS).numpy()
    labels = idx_payload(fashion_mnist / "train-labels-idx1-ubyte").numpy()
    rows = np.column_stack([labels, images])
    np.savetxt(folder / "images.csv", rows, "%d", ",")
    np.savetxt(folder / "images.ctf", rows, "|label %d |features" + " %d" * PIXELS)
    decimals = np.column_stack([labels, images / 255 - 0.286])[:20_000]
    np.savetxt(folder / "decimals.ctf", decimals, "|label %d |features" + " %g" * PIXELS)
    features = pa.FixedSizeListArray.from_arrays(images.ravel(), PIXELS)
    table = pa.table({"features": features, "label": labels})
    parquet.write_table(table, folder / "images.parquet", ROW_GROUP)

    images, labels = np.tile(images, (COPIES, 1)), np.tile(labels, COPIES)
    cache = Cache(str(folder / "litdata"), chunk_bytes=8 << 20)
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        cache[row] = {"pixels": image.tobytes(), "label": int(label)}
    cache.done()
    cache.merge()
    np.save(folder / "features.npy", images)
    np.save(folder / "label.npy", labels)


def stack(items: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = bytearray().join(item["pixels"] for item in items)
    images = torch.frombuffer(pixels, dtype=torch.uint8).view(-1, PIXELS)
    return images.float(), torch.tensor([item["label"] for item in items])


def samples_per_second(epoch: Callable[[], Iterable[tuple[torch.Tensor, torch.Tensor]]]) -> float:
    rates = []
    for _ in range(EPOCHS):
        start = time.perf_counter()
        samples = sum(len(labels) for _, labels in epoch())
        rates.append(samples / (time.perf_counter() - start))
    return statistics.median(rates)


def gathered(images: np.ndarray, labels: np.ndarray) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    order = np.random.default_rng().permutation(len(labels))
    for rows in np.array_split(order, len(labels) // BATCH):
        yield torch.from_numpy(images[rows]).float(), torch.from_numpy(labels[rows])


def main(case: str, contestant: str, data: str) -> None:
    folder = Path(data)
    if case == "write":
        write(Path(contestant), folder)
    elif contestant == "litdata":
        dataset = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)
        loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=stack)
        print(samples_per_second(lambda: loader))
    else:
        images, labels = np.load(folder / "features.npy"), np.load(folder / "label.npy")
        print(samples_per_second(lambda: gathered(images, labels)))


if __name__ == "__main__":
    main(*sys.argv[1:])
