"""From any dataset to each process's micro-batches."""
