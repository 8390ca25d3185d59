"""Runs lim-imatrix and llama-imatrix on a file, and compares their entries."""

import importlib
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import text
from numpy.typing import NDArray

# Mean squared inputs by the name of the weight.
Entries = dict[str, NDArray[np.float64]]

JOB = f"-c {text.CHUNK_LEN} --chunks {text.CHUNKS} --process-output -t 1"
# Keys and values in f32, so that llama.cpp has no more rounding than it must.
EXACT = f"-b {text.CHUNK_LEN} -fa off -ctk f32 -ctv f32 --fit off"
# Without flash attention, llama.cpp does not run an indexer of blocks.
BLOCK_INDEXER = ("indexer.q_proj.weight", "indexer.k_proj.weight")


@dataclass
class Outcome:
    entries: Entries
    perplexity: float


def lim_imatrix(binary: Path, model: Path) -> Outcome:
    return run(binary, model, "ours.gguf", "--precision f32 --force")


def llama_imatrix(binary: Path, model: Path) -> Outcome:
    return run(binary, model, "theirs.gguf", EXACT)


def run(binary: Path, model: Path, output_name: str, flags: str) -> Outcome:
    source, output = model.with_name("text.txt"), model.with_name(output_name)
    source.write_text(text.TEXT)
    command = [str(binary), "-m", str(model), "-f", str(source), "-o", str(output)]
    command += f"{JOB} {flags}".split()
    # llama.cpp prints from a thread that it does not wait for, and may lose its last lines.
    for _ in range(20):
        done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            said = done.stderr.decode(errors="replace").splitlines()
            raise RuntimeError("\n".join([f"{binary.name} failed:", *said[-4:]]))
        if found := re.search(rb"PPL = (\S+) \+/-", done.stdout):
            return Outcome(read_entries(output), float(found[1]))
    raise RuntimeError(f"{binary.name} printed no perplexity")


def read_entries(path: Path) -> Entries:
    """An expert that saw no token reads as 1, as in the quantizer."""
    # The converter has put this package on the path.
    reader = importlib.import_module("gguf").GGUFReader(path)
    tensors = {tensor.name: np.array(tensor.data, float) for tensor in reader.tensors}
    entries = {}
    for name, sums in tensors.items():
        if name.endswith(".in_sum2"):
            weight = name.removesuffix(".in_sum2")
            counts = tensors[f"{weight}.counts"].reshape(-1, 1)
            means = sums.reshape(len(counts), -1) / np.maximum(counts, 1)
            entries[weight] = np.where(counts > 0, means, 1).flatten()
    return entries


def worst_error(ours: Entries, theirs: Entries) -> float:
    """An entry's error is sum(|ours - theirs|) / sum(theirs)."""
    unmatched = ours.keys() ^ theirs.keys()
    if lone := sorted(name for name in unmatched if not name.endswith(BLOCK_INDEXER)):
        raise ValueError(f"only one program has entries for {lone}")
    errors = [
        abs(ours[name] - theirs[name]).sum() / theirs[name].sum() for name in theirs
    ]
    return float(np.max(errors))
