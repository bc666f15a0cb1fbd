"""``python -m benchmarks [SECTION ...] [--write]``."""

import argparse
import random

import torch

from benchmarks import (
    fused,
    growth,
    inference,
    options,
    rules,
    sampling,
    sharded,
    softmax,
    training_step,
)
from benchmarks.report import describe_machine, write_to_docs
from benchmarks.timing import ON_GPU

SECTIONS = {
    "step": training_step.run,
    "bfloat16": training_step.run_cpu_bfloat16,
    "options": options.run,
    "rules": rules.run,
    "inference": inference.run,
    "growth": growth.run,
    "softmax": softmax.run,
    "fused": fused.run,
    "fused-memory": fused.run_memory,
    "sampling": sampling.run,
    "sharded": sharded.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time the library.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--write", action="store_true", help="put the results into docs/")
    parser.add_argument("--seed", type=int, help="repeat the random shapes of a run with this seed")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    for name in arguments.sections or SECTIONS:
        if name == "bfloat16" and ON_GPU:
            continue  # That is what "step" times there.
        random.seed(arguments.seed)
        torch.manual_seed(0)
        result = SECTIONS[name]()
        text = f"{describe_machine()}\n\n{result.text}"
        print(f"\n## {name}\n\n{text}", flush=True)
        for miss in result.misses:
            print(f"Target missed: {miss}", flush=True)
        if arguments.write:
            write_to_docs(name, result._replace(text=text))


if __name__ == "__main__":
    main()
