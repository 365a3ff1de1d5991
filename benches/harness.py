"""What `compare` and `accuracy` share: building, running, and fetching peers and data."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEBIAN_DATA = Path("usr/share/datasets/fashion-mnist")
LOOPBACK = ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]


def run(*command: str | Path, cwd: Path = ROOT, env: dict[str, str] | None = None) -> str:
    """The command's standard output. Its errors go to ours, and its failure ends the run."""
    environment = os.environ | (env or {})
    result = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return result.stdout


@cache
def scratch() -> Path:
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1"))
    folder = Path(metadata["target_directory"]) / "compare"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def built(target: str, mpi: bool) -> str:
    """The path of a Cargo target, such as `--bench=workloads`, after an optimized build."""
    features = "parquet,mpi" if mpi else "parquet"
    build = ["cargo", "build", "--release", target, f"--features={features}"]
    messages = map(json.loads, run(*build, "--message-format=json-render-diagnostics").splitlines())
    return next(str(message["executable"]) for message in messages if message.get("executable"))


def mpirun(ranks: int) -> list[str]:
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *LOOPBACK, "-n", str(ranks)]


@cache
def peer_python() -> Path:
    python = scratch() / "venv/bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", scratch() / "venv")
    run(
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "torch",
        "numpy",
        "pyarrow",
        "litdata",
        "matplotlib",
    )
    return python


@cache
def fashion_mnist() -> Path:
    if ("/" / DEBIAN_DATA).is_dir():
        return "/" / DEBIAN_DATA
    if not (scratch() / DEBIAN_DATA).is_dir():
        if not shutil.which("apt-get"):
            sys.exit("give --data a folder with Fashion-MNIST's IDX files")
        run("apt-get", "download", "dataset-fashion-mnist", cwd=scratch())
        run("dpkg", "--extract", next(scratch().glob("dataset-fashion-mnist*.deb")), scratch())
    return scratch() / DEBIAN_DATA
