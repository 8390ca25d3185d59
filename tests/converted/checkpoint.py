"""A small `transformers` model with random weights, its files and its perplexity."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import text
import torch
import transformers
from table import Row, Settings

TOKENS = {
    "vocab_size": text.VOCABULARY_LEN,
    "bos_token_id": text.BOS,
    "eos_token_id": text.EOS,
    "pad_token_id": text.UNKNOWN,
}

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def build(row: Row, seed: int) -> Any:
    torch.manual_seed(seed)
    model_class = getattr(transformers, row.model_class)
    config = configure(model_class.config_class, row)
    model = model_class._from_config(
        config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    for name, values in model.state_dict().items():
        values.copy_(random_like(name, values))
    return model.eval()


def configure(config_class: Any, row: Row) -> Any:
    """A model for images gets the row's settings in its text half, and a small tower."""
    parts = config_class.sub_configs
    own = copy.deepcopy(row.own)
    if "text_config" not in parts:
        return config_class(**known_to(config_class, row.common | TOKENS) | own)
    tower = known_to(parts["vision_config"], row.common) | own.pop("vision_config", {})
    language = known_to(parts["text_config"], row.common | TOKENS) | own
    return config_class(text_config=language, vision_config=tower)


def known_to(config_class: Any, settings: Settings) -> Settings:
    fields = {*inspect.signature(config_class).parameters, *config_class.attribute_map}
    return {name: value for name, value in settings.items() if name in fields}


def random_like(name: str, initial: torch.Tensor) -> torch.Tensor:
    """Weights of a size at which a mistake in any part of the forward pass shows."""

    def uniform(low: float, high: float) -> torch.Tensor:
        return torch.empty(initial.shape).uniform_(low, high)

    if name.endswith("tid2eid"):
        # Each token's experts, among the first four.
        return torch.rand(len(initial), 4).argsort()[:, : initial.shape[1]]
    if not initial.is_floating_point():
        return initial
    if name.endswith("A_log"):
        # A slow decay, so that the state matters over many tokens.
        return uniform(0.05, 1).log()
    if name.endswith(("correction_bias", "expert_bias")):
        return uniform(-0.1, 0.1)
    if name.endswith("bias"):
        return uniform(-0.4, 0.4)
    if initial.dim() < 2 or "norm" in name.rsplit(".", 2)[-2]:
        # Some norms start from 1, and others from 0.
        return initial + uniform(-0.4, 0.4)
    if len(initial) == text.VOCABULARY_LEN:
        return 0.2 * torch.randn(initial.shape)
    return torch.randn(initial.shape).div(initial.shape[-1] ** 0.5)


def save(model: Any, row: Row, folder: Path) -> None:
    """Write the checkpoint in the form in which such models are published."""
    model.save_pretrained(folder)
    config = folder / "config.json"
    settings = json.loads(config.read_text()) | row.published
    for key in row.unpublished:
        del settings[key]
    config.write_text(json.dumps(settings))

    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    for old, new in row.renamed.items():
        tensors = {name.replace(old, new): values for name, values in tensors.items()}
    for name, values in tensors.items():
        if name.endswith(tuple(row.transposed)):
            tensors[name] = values.mT.contiguous()
    safetensors.torch.save_file(tensors, file)


def perplexity(model: Any) -> float:
    """Score only the second half of each chunk, as llama.cpp does."""
    chunks = torch.tensor(text.chunks())
    with torch.no_grad():
        logits = model(input_ids=chunks, use_cache=False).logits
    first = text.CHUNK_LEN // 2
    scored = logits[:, first:-1].flatten(0, 1).double()
    targets = chunks[:, first + 1 :].flatten()
    return float(torch.nn.functional.cross_entropy(scored, targets).exp())
