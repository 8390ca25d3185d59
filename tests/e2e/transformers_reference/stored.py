"""The keys and tensors of a GGUF file."""

from pathlib import Path
from typing import Any

import gguf
import torch


class Stored:
    def __init__(self, path: Path) -> None:
        self.reader = gguf.GGUFReader(path)
        self.architecture: str = self.reader.fields["general.architecture"].contents()
        self.left = {
            tensor.name: torch.tensor(tensor.data) for tensor in self.reader.tensors
        }

    def key(self, name: str) -> Any:
        return self.reader.fields[f"{self.architecture}.{name}"].contents()

    def shape(self, name: str) -> torch.Size:
        return self.left[name].shape

    def take(self, name: str) -> torch.Tensor:
        return self.left.pop(name)

    def check_all_taken(self) -> None:
        if self.left:
            raise ValueError(f"the model has no place for {list(self.left)}")
