"""Gives freed memory back to the system."""

import ctypes
import platform


def release_memory() -> None:
    """glibc keeps the holes that torch's aligned tensors leave, several times what is in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
