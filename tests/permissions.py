"""File permissions, which do not bind root."""

import codecs
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

NOBODY = 65534


@contextmanager
def as_an_ordinary_user():
    """Yield an empty folder. If the tests run as root, they are another user meanwhile."""
    codecs.lookup("utf-8-sig")  # Python imports it on first use, and that user may be unable to read Python's files
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)
