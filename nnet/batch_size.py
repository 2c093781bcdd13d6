"""The batch size of a dataset that was given none."""


class DefaultBatchSize(int):
    """A size that the user did not choose, so that a config's `batch_size` or that of `fit` replaces it."""


DEFAULT_BATCH_SIZE = DefaultBatchSize(8)
