"""Records the output of every module and its gradient, in the order in which they come."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from harness._training.parts import part

Key = tuple[str, int, int]  # a module, its call, and a tensor of its output


class Watch:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self.outputs: dict[Key, Any] = {}
        self.gradients: dict[Key, Any] = {}
        self.forward = True  # a checkpointed module runs again in the backward pass
        self._calls: Counter[str] = Counter()
        hook = torch.compiler.disable(self._output)
        self._handles = [module.register_forward_hook(partial(hook, name)) for name, module in modules.items()]

    def close(self) -> dict[str, Any]:
        for handle in self._handles:
            handle.remove()
        return {"outputs": self.outputs, "gradients": self.gradients}

    def _output(self, name: str, _module: Any, _arguments: Any, output: Any) -> None:
        if not self.forward:
            return
        self._calls[name] += 1
        for at, leaf in enumerate(tree_leaves(output)):
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                key = name, self._calls[name], at
                self.outputs[key] = part(leaf)
                if leaf.requires_grad:
                    leaf.register_hook(partial(self._gradient, key))

    def _gradient(self, key: Key, gradient: Any) -> None:
        self.gradients[key] = part(gradient)
