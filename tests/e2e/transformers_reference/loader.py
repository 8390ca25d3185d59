"""Puts the tensors of a GGUF file into a model, and has their inputs recorded."""

import torch
from recorder import Recorder
from stored import Stored


class Loader:
    def __init__(
        self, model: torch.nn.Module, stored: Stored, recorder: Recorder
    ) -> None:
        self.stored = stored
        self.recorder = recorder
        self.unset = model.state_dict()
        self.source_prefix = ""
        self.target_prefix = ""

    def enter_layer(self, layer: int) -> None:
        self.source_prefix = f"blk.{layer}."
        self.target_prefix = f"layers.{layer}."

    def name(self, source: str) -> str:
        return self.source_prefix + source

    def take(self, source: str) -> torch.Tensor:
        return self.stored.take(self.name(source))

    def put(self, target: str, values: torch.Tensor) -> torch.Tensor:
        place = self.unset.pop(self.target_prefix + target)
        if place.squeeze().shape != values.squeeze().shape:
            raise ValueError(f"{target} has shape {place.shape}, not {values.shape}")
        return place.copy_(values.reshape(place.shape))

    def copy(self, target: str, source: str) -> None:
        self.put(target, self.take(source))

    def matrix(
        self, target: str, *kinds: str, rows: torch.Tensor | None = None
    ) -> None:
        """Join the rows of some weights, which get entries. `rows` reorders them."""
        parts = [torch.atleast_2d(self.take(f"{kind}.weight")) for kind in kinds]
        values = torch.cat(parts, dim=-2)
        place = self.put(target, values if rows is None else values[rows])
        for kind in kinds:
            self.recorder.watch(place, self.name(f"{kind}.weight"))

    def modules(self, prefix: str, kinds: dict[str, str]) -> None:
        """Load linear modules, each from one weight."""
        for module, kind in kinds.items():
            self.matrix(f"{prefix}.{module}.weight", kind)

    def mlp(self, prefix: str, suffix: str) -> None:
        parts = ("gate", "up", "down")
        self.modules(prefix, {f"{part}_proj": f"ffn_{part}{suffix}" for part in parts})

    def experts(self) -> None:
        self.matrix("mlp.gate.weight", "ffn_gate_inp")
        self.matrix("mlp.experts.gate_up_proj", "ffn_gate_exps", "ffn_up_exps")
        self.matrix("mlp.experts.down_proj", "ffn_down_exps")

    def check_all_set(self) -> None:
        if self.unset:
            raise ValueError(f"the file has nothing for {list(self.unset)}")
