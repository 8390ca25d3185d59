"""Runs the classes behind llama.cpp's convert_hf_to_gguf.py, from its source folder.

A random checkpoint has no tokenizer, so the step that writes the vocabulary is ours. Keys and
tensors are the converter's.
"""

import contextlib
import importlib
import io
import json
import logging
import sys
from pathlib import Path
from typing import Any

import text

# GGUF's types of token.
UNKNOWN_TYPE, CONTROL_TYPE, UNUSED_TYPE, BYTE_TYPE = 2, 3, 5, 6


def convert(source: Path, checkpoint: Path, file: Path) -> str:
    """Write the checkpoint to `file` in F32, and return its architecture."""
    # The converter needs the `gguf` package of its own version.
    sys.path[:0] = {str(source), str(source / "gguf-py")} - set(sys.path)
    conversion = importlib.import_module("conversion")
    gguf = importlib.import_module("gguf")

    logging.disable(logging.WARNING)
    # Gemma's class counts the tokens in this file.
    tokenizer = {"model": {"vocab": [*range(text.VOCABULARY_LEN)]}, "added_tokens": []}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))

    settings = conversion.ModelBase.load_hparams(checkpoint, False)
    name = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    model_class = conversion.get_model_class(name)
    # As with --no-mtp, since `transformers` builds no prediction layers.
    model_class.no_mtp = model_class.supports_mtp_export
    model = model_class(checkpoint, gguf.LlamaFileType.ALL_F32, file, eager=True)
    # Mistral's class hands all work to another.
    model = getattr(model, "impl", model)
    model.set_vocab = lambda: add_vocabulary(model.gguf_writer)
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
        model.write()
    return str(model.gguf_writer.arch)


def add_vocabulary(writer: Any) -> None:
    tokens = [(f"<0x{byte:02X}>", BYTE_TYPE) for byte in range(256)]
    tokens += [("<unk>", UNKNOWN_TYPE), ("<s>", CONTROL_TYPE), ("</s>", CONTROL_TYPE)]
    unused = range(len(tokens), text.VOCABULARY_LEN)
    tokens += [(f"<unused{number}>", UNUSED_TYPE) for number in unused]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([spelling for spelling, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_unk_token_id(text.UNKNOWN)
    writer.add_bos_token_id(text.BOS)
    writer.add_eos_token_id(text.EOS)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
