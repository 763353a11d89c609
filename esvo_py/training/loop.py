"""The training loop that every model shares: seeded, with progress, and able to go on from its checkpoint."""

import pickle
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from esvo_py.errors import ModelError
from esvo_py.training.optimiser import Optimiser

Batch = dict[str, Tensor]

WARM_UP_SHARE = 0.02  # of the steps; the rate then falls evenly to nothing
SAVE_EVERY_S = 30.0
EAGER_STEPS = 3  # before a GPU's step is recorded as a graph, which saves launching a thousand small kernels


@dataclass(frozen=True)
class Recipe:
    """How a model is trained. Samples come in blocks, and each batch is drawn from the latest blocks."""

    name: str  # says all that a checkpoint must agree on
    network: Callable[[], nn.Module]
    block: Callable[[torch.device], Batch]  # draws from PyTorch's generator
    loss: Callable[[nn.Module, Batch], Tensor]
    batch: int
    steps_per_block: int
    blocks: int
    rate: float = 1.0  # as a share of the optimiser's usual one


class Training:
    """The result depends on the recipe, the seed and the steps, and not on where it was interrupted."""

    def __init__(self, recipe: Recipe, steps: int, seed: int, checkpoint: Path) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._recipe, self._steps, self._seed, self._checkpoint = recipe, steps, seed, checkpoint
        self._identity = f"{recipe.name}, {steps} steps, seed {seed}"
        torch.manual_seed(seed)
        self.network = recipe.network().to(self.device)
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimiser, self.done = Optimiser(self.network), 0
        self._pool: Batch = {}
        self._batch: Batch = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._loss, self._eager = torch.zeros(()), 0
        if checkpoint.exists():
            self._load()

    def run(self) -> Generator[float, None, None]:
        """Yields the mean loss of each block's steps. Closing it saves the checkpoint."""
        recipe, saved_s = self._recipe, time.monotonic()
        first = self.done // recipe.steps_per_block
        for number in range(max(first - recipe.blocks + 1, 0), first if self.done < self._steps else 0):
            self._add_block(number)
        while self.done < self._steps:
            samples = self._add_block(self.done // recipe.steps_per_block)
            losses = [self._step(samples) for _ in range(min(recipe.steps_per_block, self._steps - self.done))]
            if not (loss := torch.stack(losses).mean()).isfinite():
                raise ModelError(f"the loss is not finite at step {self.done}; train again with another --seed")
            if time.monotonic() > saved_s + SAVE_EVERY_S or self.done == self._steps:
                self._save()
                saved_s = time.monotonic()
            try:
                yield float(loss)
            except GeneratorExit:
                self._save()
                raise

    def _add_block(self, number: int) -> int:
        """Replaces the oldest block, and returns how many samples there are."""
        torch.manual_seed(self._seed * 1_000_003 + number)
        blocks = self._recipe.blocks
        for name, block in self._recipe.block(self.device).items():
            if name not in self._pool:
                self._pool[name] = block.new_empty(blocks * len(block), *block.shape[1:])
                self._batch[name] = block.new_empty(self._recipe.batch, *block.shape[1:])
            self._pool[name][number % blocks * len(block) :][: len(block)] = block
        return min(number + 1, blocks) * len(block)

    def _step(self, samples: int) -> Tensor:
        chosen = torch.randint(samples, (self._recipe.batch,)).to(self.device, non_blocking=True)
        for name, pool in self._pool.items():
            torch.index_select(pool, 0, chosen, out=self._batch[name])
        rise, fall = (self.done + 1) / (WARM_UP_SHARE * self._steps), 1 - self.done / self._steps
        self._optimiser.set_rate(self._recipe.rate * min(rise, fall))
        if self.device.type == "cuda" and self._eager == EAGER_STEPS and not self._graph:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._learn()
        if self._graph:
            self._graph.replay()
        else:
            self._learn()
            self._eager += 1
        self.done += 1
        return self._loss.clone()

    def _learn(self) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, self.device.type == "cuda", cache_enabled=False):
            loss = self._recipe.loss(self.network, self._batch)
        self._optimiser.step(loss)
        self._loss = loss.detach()

    def _parts(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {"network": self.network, "momenta": self._optimiser, "adam": self._optimiser.adam}

    def _save(self) -> None:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        partial = self._checkpoint.with_name(f"{self._checkpoint.name}.partial")
        torch.save({**state, "identity": self._identity, "done": self.done}, partial)
        partial.replace(self._checkpoint)

    def _load(self) -> None:
        try:
            state = torch.load(self._checkpoint, self.device, weights_only=True)
            if state["identity"] != self._identity:
                found = f"{self._checkpoint} is of another training ({state['identity']})"
                raise ModelError(f"{found}; repeat that one's command, or choose another --output")
            state["adam"]["param_groups"] = self._optimiser.adam.state_dict()["param_groups"]  # of this device
            for name, part in self._parts().items():
                part.load_state_dict(state[name])
            self.done = state["done"]
        except (RuntimeError, KeyError, TypeError, EOFError, OSError, pickle.UnpicklingError):
            raise ModelError(f"{self._checkpoint} is damaged or no checkpoint; delete it to start afresh") from None
