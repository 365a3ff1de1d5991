"""The PyTorch contestants of `benches/compare`: torch_peer.py CASE CONTESTANT DATA_DIR.

One run times one contestant once, and prints the figure. PEER_DEVICE=cuda moves the steps to a GPU.
"""

import gzip
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.multiprocessing.spawn import spawn
from torch.optim.swa_utils import update_bn

BATCH = 64
LR = 1e-3
RANKS = 2
STEP_REPEATS = 15
STEP_SHAPES = {
    "step-large": (25, 1 << 20),
    "step-small": (200, 4096),
    "step-clip-ema": (25, 1 << 20),
    "step-billion": (60, 1 << 24),
}
TABLE_ROWS = 1_000_000
SYNC_EVERY = 16


def network(case: str) -> nn.Module:
    layers = nn.Sequential()
    widths = [784, 1024, 1024]
    if case in ("train-cnn", "batchnorm"):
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


def run_as_rank(rank: int, case: str, mode: str, data: Path, meeting_point: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    distributed.init_process_group("gloo", meeting_point, world_size=RANKS, rank=rank)
    figure = average() if mode == "averager" else train_epoch(case, mode, data, rank, RANKS)
    distributed.barrier()
    distributed.destroy_process_group()
    if rank == 0:
        print(figure)


def wait_for_device() -> None:
    if torch.get_default_device().type == "cuda":
        torch.cuda.synchronize()


def milliseconds(
    work: Callable[[], object], prepare: Callable[[], object] = tuple, repeats: int = STEP_REPEATS
) -> float:
    seconds = []
    for _ in range(repeats):
        prepare()
        wait_for_device()
        start = time.perf_counter()
        work()
        wait_for_device()
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def dense_step(case: str) -> float:
    """Freeing the gradients is timed too, because Burn's step consumes them."""
    count, size = STEP_SHAPES[case]
    parameters = [torch.rand(size, requires_grad=True) for _ in range(count)]
    averages = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.AdamW(parameters, lr=LR, fused=True)

    def write_gradients() -> None:
        for parameter in parameters:
            parameter.grad = parameter.detach() * 0.5

    def step() -> None:
        if case == "step-clip-ema":
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        if case == "step-clip-ema":
            torch._foreach_lerp_(averages, parameters, 0.001)
        optimizer.zero_grad()

    with torch.no_grad():
        return milliseconds(step, write_gradients)


def sparse_step(case: str, rows: int) -> float:
    table, head = nn.Embedding(rows, 64, sparse=True), nn.Linear(64, 1)
    rule = torch.optim.Adagrad if case == "sparse-adagrad" else torch.optim.SparseAdam
    torch.sparse.check_sparse_tensor_invariants.disable()
    optimizers = (rule(table.parameters()), torch.optim.Adam(head.parameters(), fused=True))

    def step() -> None:
        bags = table(torch.randint(rows, (512, 8))).mean(1)
        torch.autograd.backward(head(bags).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return milliseconds(step, repeats=500)


def average() -> float:
    parameters = [nn.Parameter(torch.rand(1 << 20)) for _ in range(25)]
    for parameter in parameters:
        # The averager passes over parameters without one.
        parameter.grad = torch.zeros_like(parameter)
    with warnings.catch_warnings(action="ignore"):
        averager = PeriodicModelAverager(1)
    return milliseconds(lambda: averager.average_parameters(parameters), distributed.barrier)


def batch_norm(data: Path) -> float:
    images = idx_payload(data / "train-images-idx3-ubyte").view(-1, 784)[:12_800] / 255
    model = network("batchnorm")
    return milliseconds(lambda: update_bn(images.split(BATCH), model), repeats=3)


def main(case: str, contestant: str, data: str) -> None:
    mode = contestant.removeprefix("torch ")
    if "PEER_DEVICE" in os.environ:
        torch.set_default_device(os.environ["PEER_DEVICE"])
    if case in STEP_SHAPES:
        print(dense_step(case))
    elif mode.startswith("sparse"):
        print(sparse_step(case, TABLE_ROWS * (10 if mode.endswith("10x") else 1)))
    elif mode == "update_bn":
        print(batch_norm(Path(data)))
    elif mode == "threads":
        print(train_epoch(case, mode, Path(data)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (case, mode, Path(data), f"file://{folder}/ranks")
            spawn(run_as_rank, arguments, RANKS)


if __name__ == "__main__":
    main(*sys.argv[1:])
