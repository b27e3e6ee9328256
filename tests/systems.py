"""Marks for the tests that some operating system cannot run."""

import sys

import pytest

WINDOWS = sys.platform == "win32"

needs_fork = pytest.mark.skipif(WINDOWS, reason="Windows cannot fork.")
needs_signals = pytest.mark.skipif(WINDOWS, reason="On Windows, one process cannot send another these signals.")
needs_links = pytest.mark.skipif(WINDOWS, reason="On Windows, making a symbolic link takes a privilege.")
needs_unix_files = pytest.mark.skipif(WINDOWS, reason="Windows has no such files or names, and keeps those in use.")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's /proc or /sys.")
needs_limits = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces these resource limits.")
needs_windows = pytest.mark.skipif(not WINDOWS, reason="Only Windows does this.")


def is_private(*paths):
    """Windows has no mode bits. There a folder's access list keeps its files private, which this does not read."""
    modes = [(path.stat().st_mode & 0o777, 0o700 if path.is_dir() else 0o600) for path in paths]
    return bool(modes) and (WINDOWS or all(found == wanted for found, wanted in modes))
