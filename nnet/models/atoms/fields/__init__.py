"""Further fields of a structure: how they reach a batch, and how a force field reads and predicts them."""
