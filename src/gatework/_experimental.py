"""The switch for code paths that have not yet passed their tests on a GPU."""

import os

# Selects the Triton kernels wherever they can run, and training steps that do not wait for the GPU.
IS_GPU_ENABLED = os.environ.get("GATEWORK_EXPERIMENTAL_GPU") == "1"
