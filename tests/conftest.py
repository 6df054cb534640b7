import os

# Before PyTorch is imported, and for the processes that tests start: tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
