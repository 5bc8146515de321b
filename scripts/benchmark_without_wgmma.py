"""Runs `infiniops bench` on a Hopper GPU with the CUDA kernels that other GPUs get. It takes that command's flags:

python scripts/benchmark_without_wgmma.py --workloads w4 --contenders cupy,marlin
"""

import os
import sys
from tempfile import TemporaryDirectory
from unittest.mock import patch

from infiniops.cli import main
from infiniops.device import Device

if __name__ == "__main__":
    sys.argv.insert(1, "bench")
    with TemporaryDirectory() as empty, patch.object(Device, "has_wgmma", False):
        os.environ["INFINIOPS_TUNING_DIR"] = empty  # Hopper's table names tilings of the wgmma kernel.
        main()
