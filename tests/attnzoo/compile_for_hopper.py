"""Compiles, but doesn't run, each kernel that two restorers launch on an H100. It needs no GPU.

Prints how many distinct kernels there are after each image size.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import attnzoo
import restorers
from attnzoo.ops.backends import triton as backend


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


compiled, run = set(), JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    compiled.add(run(kernel, *args, warmup=True, **options).hash)


triton.runtime.driver.set_active(Hopper())
JITFunction.run = compile_only
backend.why_unavailable = lambda device: None

blocks = ["tea", "window", "downsampled"]
nets = [
    restorers.build("swinir-light", depths=(3,), attention=blocks, scale=2),
    restorers.build("restormer", dim=16, depths=(0, 0), num_heads=(1, 2), refinement_depth=1),
]
for size in [(1, 3, 16, 16), (1, 3, 1, 1), (1, 3, 37, 54)]:
    for net in nets:
        with attnzoo.use_backend("triton"):
            with torch.autocast("cpu", torch.bfloat16):
                restored = net(torch.rand(size))
            restored.sum().backward()
    print(len(compiled))
