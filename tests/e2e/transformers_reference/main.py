"""Print as JSON the perplexity and the imatrix entries that `transformers` gives a tiny model.

usage: main.py MODEL.gguf TEXT

It needs the packages torch, gguf and transformers 5.27.1. The model must be in F32.
"""

import json
import sys
from pathlib import Path

import glm5_next
import qwen4exp
import torch
from recorder import Recorder
from stored import Stored

ARCHITECTURES = {"qwen4exp": qwen4exp.load, "glm5-next": glm5_next.load}
CHUNKS = 2
CHUNK_LEN = 64
# These are the ids in the tiny models' vocabulary.
BOS = 1
FIRST_BYTE = 3
SPACE = 259


def chunks_of(text: bytes) -> torch.Tensor:
    tokens = [BOS] + [SPACE if byte == ord(" ") else FIRST_BYTE + byte for byte in text]
    chunks = torch.tensor(tokens[: CHUNKS * CHUNK_LEN]).view(CHUNKS, CHUNK_LEN)
    chunks[:, 0] = BOS
    return chunks


def perplexity(logits: torch.Tensor, chunks: torch.Tensor) -> float:
    """Score only the second half of each chunk, as llama.cpp does."""
    first = CHUNK_LEN // 2
    scored = logits[:, first:-1].flatten(0, 1).double()
    targets = chunks[:, first + 1 :].flatten()
    return float(torch.nn.functional.cross_entropy(scored, targets).exp())


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    stored = Stored(Path(sys.argv[1]))
    chunks = chunks_of(Path(sys.argv[2]).read_bytes())
    recorder = Recorder()
    model = ARCHITECTURES[stored.architecture](stored, recorder)
    output = stored.take("output.weight")
    recorder.watch(output, "output.weight")
    stored.check_all_taken()
    with recorder:
        states = model.eval()(input_ids=chunks, use_cache=False).last_hidden_state
        logits = torch.nn.functional.linear(states, output)
    json.dump([perplexity(logits, chunks), recorder.entries()], sys.stdout)


if __name__ == "__main__":
    main()
