"""torch.compile and activation checkpointing of a model's hot blocks."""
