"""What a plain run of the whole suite leaves out where wgpu is a software adapter, which takes seconds to compile each
variant of a kernel. CI runs these too, and so does a run that names a file, uses -k or sets BARACUDA_TEST_DEVICES.
"""

import os
import re

from prerequisites import EXHAUSTIVE

import baracuda as bc

# These tests take the `device` fixture, so they still run on cpu.
ON_WGPU = [
    r"test_(attention|latent|sampling|cache_attention|flashinfer|transformers|model|families|serving|engine|checkpoint)",
    # Further head dims, types and vocabularies of kernels that other cases run.
    r"test_case\[.*attention/.*(d80|d96|d200|d256|d512|qk192|group3|page1\]|e5m2|token-scales-|f32-over)",
    r"test_case\[.*attention/(latent|fp8-queries|out|prefill)-variant",
    r"test_case\[.*sampling/(one-token|odd-vocabulary|probs)",
]
ALTOGETHER = [
    r"test_portability.py::test_(at|on|with)_",
    r"test_wgsl_attention.py::test_the_tiles_of_a_gpu",
    r"test_wgsl_step.py::test_a_few_tokens",
    r"test_examples_run\[.*-wgpu\]",
]


def leaves_out(item):
    options = item.config.option
    asked_for = options.file_or_dir or options.keyword or os.environ.get("BARACUDA_TEST_DEVICES")
    if asked_for or EXHAUSTIVE or os.environ.get("CI"):
        return False
    on_wgpu = hasattr(item, "callspec") and item.callspec.params.get("device") == "wgpu"
    if not any(re.search(pattern, item.nodeid) for pattern in ALTOGETHER + ON_WGPU * on_wgpu):
        return False
    return all(device.limits.software for device in bc.devices() if device.backend == "wgpu")
