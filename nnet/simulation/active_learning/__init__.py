"""A potential from a few structures and a teacher: rounds of training, exploring, choosing and labelling."""
