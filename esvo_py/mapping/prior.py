"""The marginalisation prior: what the measurements that have left the window still say about its states."""

from copy import copy

import numpy as np

from esvo_py.data import Array

UNKNOWN = 1e4  # a variance so large, in any of the units here, that nothing is known


class Prior:
    """The cost ½ δᵀ H δ - bᵀ δ of a step δ away from the current estimate."""

    def __init__(self, size: int) -> None:
        self.H, self.b = np.zeros((size, size)), np.zeros(size)

    def add(self, rows: Array) -> None:
        """Takes in measurements of unit variance. Each row is a Jacobian and then its residual."""
        self.add_products(rows.T @ rows)

    def add_products(self, products: Array) -> None:
        """Takes in the normal equations of the first so many states, with the right side as their last column."""
        n = len(products) - 1
        self.H[:n, :n] += products[:n, :n]
        self.b[:n] += products[:n, n]

    def copy(self) -> "Prior":
        """One to add to without changing this."""
        twin = copy(self)
        twin.H, twin.b = self.H.copy(), self.b.copy()
        return twin

    def solve(self) -> tuple[Array, Array]:
        """The best step and its covariance. The states' units differ widely, so H is scaled to a unit diagonal."""
        scale = np.outer(*[self.H.diagonal() ** -0.5] * 2)
        covariance = np.linalg.inv(self.H * scale) * scale
        return covariance @ self.b, covariance

    def follow(self, step: Array) -> None:
        """Call when the estimate has moved by `step`."""
        self.b -= self.H @ step

    def diffuse(self, states: Array, variances: Array | float) -> None:
        """Lets the states at these indices take one step of a random walk (by the Woodbury identity)."""
        across = self.H[states]
        inner = across[:, states] + np.eye(len(states)) / variances
        gain = np.linalg.solve(inner, across).T
        self.b -= gain @ self.b[states]
        self.H -= gain @ across
        self.H += self.H.T
        self.H /= 2

    def restart(self, states: Array, sigma: Array | float = np.inf) -> None:
        """Marginalises the states at these indices. All that is known of them then is `sigma` about the estimate."""
        self.diffuse(states, UNKNOWN)
        self.H[states] = self.H[:, states] = self.b[states] = 0
        self.H[states, states] = 1 / np.square(sigma)
