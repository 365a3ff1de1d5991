"""The PyTorch contestants of `benches/compare`: torch_peer.py CASE CONTESTANT DATA_DIR.

One run times one contestant once, and prints the figure.
"""

import gzip
import os
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.multiprocessing.spawn import spawn

BATCH = 64
LR = 1e-3
RANKS = 2
STEP_REPEATS = 15
STEP_SHAPES = {"step-large": (25, 1 << 20), "step-small": (200, 4096)}
SYNC_EVERY = 16


def network(case: str) -> nn.Module:
    layers = nn.Sequential()
    widths = [784, 1024, 1024]
    if case == "train-cnn":
        widths = [800, 128]
        layers.append(nn.Unflatten(1, (1, 28, 28)))
        for before, after in ((1, 16), (16, 32)):
            layers += nn.Sequential(
                nn.Conv2d(before, after, 3), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)
            )
        layers.append(nn.Flatten())
    for before, after in pairwise(widths):
        layers += nn.Sequential(nn.Linear(before, after), nn.ReLU())
    return layers.append(nn.Linear(widths[-1], 10))


def idx_payload(path: Path) -> torch.Tensor:
    packed = path.with_suffix(".gz")
    content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    header = 4 + 4 * content[3]
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)


def train_epoch(case: str, mode: str, data: Path, rank: int = 0, ranks: int = 1) -> float:
    """Samples per second over all ranks, with the images already in memory as floats."""
    images = idx_payload(data / "train-images-idx3-ubyte").view(-1, 784) / 255
    labels = idx_payload(data / "train-labels-idx1-ubyte").long()
    torch.manual_seed(0)
    model = network(case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    averager = PeriodicModelAverager(SYNC_EVERY) if mode == "local-sgd" else None

    start = time.perf_counter()
    for batch in torch.split(torch.randperm(len(labels))[rank::ranks], BATCH):
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        torch.autograd.backward(loss)
        optimizer.step()
        if averager is not None:
            averager.average_parameters(model.parameters())
        optimizer.zero_grad()
    return len(labels) / (time.perf_counter() - start)


def train_as_rank(rank: int, case: str, mode: str, data: Path, meeting_point: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    distributed.init_process_group("gloo", meeting_point, world_size=RANKS, rank=rank)
    figure = train_epoch(case, mode, data, rank, RANKS)
    distributed.barrier()
    distributed.destroy_process_group()
    if rank == 0:
        print(figure)


def step_milliseconds(count: int, size: int) -> float:
    """Freeing the gradients is timed too, because Burn's step consumes them."""
    parameters = [torch.rand(size, requires_grad=True) for _ in range(count)]
    optimizer = torch.optim.AdamW(parameters, lr=LR, fused=True)
    seconds = []
    for _ in range(STEP_REPEATS):
        for parameter in parameters:
            parameter.grad = torch.rand_like(parameter)
        start = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def main(case: str, contestant: str, data: str) -> None:
    mode = contestant.removeprefix("torch ")
    if case in STEP_SHAPES:
        print(step_milliseconds(*STEP_SHAPES[case]))
    elif mode == "threads":
        print(train_epoch(case, mode, Path(data)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (case, mode, Path(data), f"file://{folder}/ranks")
            spawn(train_as_rank, arguments, RANKS)


if __name__ == "__main__":
    main(*sys.argv[1:])
