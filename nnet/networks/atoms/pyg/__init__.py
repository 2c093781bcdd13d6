"""Networks that take `(z, pos, batch)`, as those of torch-geometric do."""
