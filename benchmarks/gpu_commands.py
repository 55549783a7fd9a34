"""Whole commands on the CPU, on cuDNN and on Triton. Run `python -m benchmarks.gpu_commands DATA`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import run_process

FILES = {"lm": "ptb.valid.txt", "classify": "train.tsv", "tag": "wikigold.conll.txt", "seq2seq": "kor.txt"}
# The device and GATEWORK_EXPERIMENTAL_GPU. The first Triton run also compiles kernels that are not cached.
RUNS = {"CPU": ("cpu", "0"), "cuDNN": ("cuda", "0"), "Triton": ("cuda", "1"), "again": ("cuda", "1")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a directory that has {', '.join(FILES.values())}")
    parser.add_argument("--commands", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    print(f"{'seconds':10}{''.join(f'{name:>9}' for name in RUNS)}")
    for command in options.commands:
        print(f"{command:10}", end="")
        for device, switch in RUNS.values():
            os.environ["GATEWORK_EXPERIMENTAL_GPU"] = switch
            with tempfile.TemporaryDirectory() as directory:
                arguments = [command, next(options.data.rglob(FILES[command])), "--epochs", options.epochs]
                arguments += ["--device", device, "--out", Path(directory, "run")]
                seconds = run_process(sys.executable, "-m", "gatework", *arguments).seconds
            print(f"{seconds:9.1f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
