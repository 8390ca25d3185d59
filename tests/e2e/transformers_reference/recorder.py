"""The mean squares of the inputs of the products that a model makes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Recorder(TorchFunctionMode):
    """Knows a weight by its address, since not every weight has a module to hook."""

    def __init__(self) -> None:
        super().__init__()
        self.watched: dict[int, list[tuple[str, int]]] = defaultdict(list)
        self.inputs: dict[str, dict[int, list[torch.Tensor]]] = defaultdict(dict)
        self.column_orders: dict[str, torch.Tensor] = {}

    def watch(self, weight: torch.Tensor, name: str) -> None:
        """Record under `name` the input of a matrix, or of each one of a stack."""
        for index, matrix in enumerate(weight if weight.dim() == 3 else [weight]):
            self.watched[matrix.data_ptr()].append((name, index))
            self.inputs[name][index] = []

    def add(self, name: str, matrix: int, rows: torch.Tensor) -> None:
        rows = rows.reshape(-1, rows.shape[-1]).double()
        self.inputs[name].setdefault(matrix, []).append(rows)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.nn.functional.linear:
            for name, matrix in self.watched[args[1].data_ptr()]:
                self.add(name, matrix, args[0])
        return function(*args, **(kwargs or {}))

    def entries(self) -> dict[str, list[float]]:
        entries = {}
        for name, matrices in self.inputs.items():
            means = [torch.cat(rows).square().mean(0) for rows in matrices.values()]
            order = self.column_orders.get(name, slice(None))
            entries[name] = torch.cat(means)[order].tolist()
        return entries
