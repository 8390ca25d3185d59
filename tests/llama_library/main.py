"""Do the work of llama.cpp's programs with its library, for a build of which only that is at hand.

usage: main.py imatrix MODEL TEXT          the perplexity and the entries of two chunks of 64 tokens
       main.py tokenize MODEL TEXT         the ids, with special tokens read
       main.py quantize MODEL OUTPUT TYPE  write a stock mix, given by its `general.file_type`
       main.py memory MODEL CONTEXT CACHE_TYPE SEQUENCES      log the sizes of the buffers

Results are printed as JSON. It needs the package llama-cpp-python 0.3.38, which holds llama.cpp of November 2026.
"""

import ctypes
import json
import logging
import sys
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from recorder import Recorder

CHUNKS = 2
CHUNK_LEN = 64
F32 = 0


def load(path: str, *, vocab_only: bool = False) -> Any:
    settings = llama.llama_model_default_params()
    settings.vocab_only = vocab_only
    # Repacked weights would be multiplied by other code than the plain one.
    settings.use_extra_bufts = False
    model = llama.llama_model_load_from_file(path.encode(), settings)
    if not model:
        sys.exit("cannot load the model")
    return model


def start(model: Any, settings: Any) -> Any:
    settings.n_threads = settings.n_threads_batch = 1
    context = llama.llama_init_from_model(model, settings)
    if not context:
        sys.exit("cannot make a context")
    return context


def ids_of(model: Any, path: str) -> list[int]:
    text = Path(path).read_bytes()
    ids = (llama.llama_token * (4 * len(text) + 8))()
    vocabulary = llama.llama_model_get_vocab(model)
    count = llama.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)
    return list(ids[:count])


def logits_of(context: Any, chunk: list[int], vocabulary_len: int) -> Any:
    batch = llama.llama_batch_init(len(chunk), 0, 1)
    batch.n_tokens = len(chunk)
    for row, token in enumerate(chunk):
        batch.token[row] = token
        batch.pos[row] = row
        batch.n_seq_id[row] = 1
        batch.seq_id[row][0] = 0
        batch.logits[row] = True
    llama.llama_memory_clear(llama.llama_get_memory(context), True)
    if llama.llama_decode(context, batch) != 0:
        sys.exit("cannot run the model")
    return np.ctypeslib.as_array(
        llama.llama_get_logits(context), (len(chunk), vocabulary_len)
    ).astype(np.float64)


def imatrix(path: str, text: str) -> Any:
    model = load(path)
    vocabulary = llama.llama_model_get_vocab(model)
    recorder = Recorder()
    settings = llama.llama_context_default_params()
    settings.cb_eval = llama.ggml_backend_sched_eval_callback(recorder.observe)
    settings.n_ctx = CHUNK_LEN
    settings.type_k = settings.type_v = F32
    # Only with flash attention does it run the indexer of MiniMax-M3.
    settings.flash_attn_type = int(b"minimax-m3" in Path(path).read_bytes())
    context = start(model, settings)
    ids = ids_of(model, text)
    losses = []
    for first in range(0, CHUNKS * CHUNK_LEN, CHUNK_LEN):
        chunk = ids[first : first + CHUNK_LEN]
        if llama.llama_vocab_get_add_bos(vocabulary):
            chunk[0] = ids[0]
        logits = logits_of(context, chunk, llama.llama_vocab_n_tokens(vocabulary))
        for row in range(CHUNK_LEN // 2, CHUNK_LEN - 1):
            losses.append(
                np.logaddexp.reduce(logits[row]) - logits[row, chunk[row + 1]]
            )
    return [float(np.exp(np.mean(losses))), recorder.entries()]


def tokenize(path: str, text: str) -> list[int]:
    return ids_of(load(path, vocab_only=True), text)


def quantize(path: str, output: str, file_type: str) -> None:
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = int(file_type)
    if (
        llama.llama_model_quantize(
            path.encode(), output.encode(), ctypes.byref(settings)
        )
        != 0
    ):
        sys.exit("cannot quantize the model")


def memory(path: str, context: str, cache_type: str, sequences: str) -> None:
    logging.getLogger("llama-cpp-python").setLevel(logging.DEBUG)
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = int(context), int(sequences)
    settings.type_k = settings.type_v = int(cache_type)
    settings.flash_attn_type = 1
    settings.swa_full = False
    start(load(path), settings)


if __name__ == "__main__":
    commands: dict[str, Any] = {
        "imatrix": imatrix,
        "tokenize": tokenize,
        "quantize": quantize,
        "memory": memory,
    }
    llama.llama_backend_init()
    json.dump(commands[sys.argv[1]](*sys.argv[2:]), sys.stdout)
