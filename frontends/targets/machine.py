"""What every target's fingerprint says about this machine."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

# Each kernel is run this often, in turns with the others; the first run is a warm-up.
KERNEL_ROUNDS = 8


def machine_fingerprint(target: str, threads: int, runtime: str) -> dict[str, str]:
    # Linux gives the processor's name only in /proc.
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = re.findall(r"^(?:model name|model|cpu family|CPU part)\s*: (.*)", described, re.M)
    processor = " ".join(dict.fromkeys([platform.machine(), *names, platform.processor()]))
    return {
        "target": target,
        "threads": str(threads),
        "runtime": runtime,
        "processor": processor.strip(),
        "cores": str(os.cpu_count()),
    }
