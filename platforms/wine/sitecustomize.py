"""Keeps Python from what Wine 8 lacks. It is installed only for the tests."""

import _winapi
import errno
import os


def _refuse_link(*arguments: object, **options: object) -> None:
    """As Windows does for most accounts. Wine reports success, and makes none."""
    raise PermissionError(errno.EPERM, "A required privilege is not held")


os.symlink = _refuse_link
del _winapi.CopyFile2
