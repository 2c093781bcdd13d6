"""Optimisers, learning-rate schedules, the weights' moving average and mixed precision."""
