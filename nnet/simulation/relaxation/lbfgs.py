"""L-BFGS without a line search, as in ASE and in OC20's protocol (Nocedal and Wright, algorithm 7.4)."""

import numpy as np

MEMORY = 50
INVERSE_HESSIAN = 1 / 70  # Å²/eV, to start from


class LBFGS:
    """The history of one structure."""

    def __init__(self, atoms: int, max_move: float) -> None:
        self.max_move = max_move
        self._moves = np.empty((0, 3 * atoms))
        self._changes = np.empty((0, 3 * atoms))
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def move(self, forces: np.ndarray) -> np.ndarray:
        """Take the forces [atoms, 3] after the last move, and return the next."""
        gradient = -forces.ravel().astype(np.float64)
        if self._last is not None:
            move = self._last[0]
            change = gradient - self._last[1]
            if move @ change:
                self._moves = np.vstack([self._moves[1 - MEMORY :], move])
                self._changes = np.vstack([self._changes[1 - MEMORY :], change])
        # Each of the recursion's two loops is a triangular system.
        products = np.triu(self._moves @ self._changes.T)
        first = np.linalg.solve(products, self._moves @ gradient)
        direction = INVERSE_HESSIAN * (gradient - first @ self._changes)
        second = np.linalg.solve(products.T, products.diagonal() * first - self._changes @ direction)
        move = -(direction + second @ self._moves).reshape(-1, 3)
        move *= self.max_move / max(np.linalg.norm(move, axis=1).max(), self.max_move)
        self._last = move.ravel(), gradient
        return move
