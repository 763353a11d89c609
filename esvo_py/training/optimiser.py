"""The update rule: Muon (Jordan et al. 2024) for weight matrices, which needs fewer steps, and Adam for the rest."""

import torch
from torch import Tensor, nn

MATRIX_RATE, OTHER_RATE = 0.012, 0.003  # at the top of the schedule
MOMENTUM, WEIGHT_DECAY = 0.93, 0.02
SMALLEST_MATRIX = 16  # rows and columns; narrower layers are inputs and outputs
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # Muon's polynomial, five rounds of which take singular values to about 1


class Optimiser(nn.Module):
    """Its state is in tensors alone, so that it can be saved as a module is, and replayed in a CUDA graph."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        device = weights[0].device
        self._weights = weights
        self._matrices = [w for w in weights if w.ndim > 1 and min(w.flatten(1).shape) >= SMALLEST_MATRIX]
        self.momenta = nn.ParameterList(nn.Parameter(torch.zeros_like(w), False) for w in self._matrices)
        self._rate = torch.zeros((), device=device)
        others = [w for w in weights if all(w is not matrix for matrix in self._matrices)]
        self.adam = torch.optim.Adam(
            others, self._rate.clone(), (0.9, 0.98), fused=True, capturable=device.type == "cuda"
        )

    def set_rate(self, share: float) -> None:
        """As a share of the top of the schedule."""
        self._rate.fill_(share * MATRIX_RATE)
        self.adam.param_groups[0]["lr"].fill_(share * OTHER_RATE)

    def step(self, loss: Tensor) -> None:
        for weight in self._weights:
            weight.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(self._weights, 1.0)
        self.adam.step()
        with torch.no_grad():
            for weight, momentum in zip(self._matrices, self.momenta):
                assert weight.grad is not None
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                change = _orthogonalised(weight.grad.lerp(momentum, MOMENTUM).flatten(1)).reshape(weight.shape)
                weight.addcmul_(change.add(weight, alpha=WEIGHT_DECAY), self._rate, value=-1)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-9), NEWTON_SCHULZ
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
