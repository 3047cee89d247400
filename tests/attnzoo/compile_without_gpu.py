"""Compiles, but doesn't run, each kernel that two restorers launch on an H100. It needs no GPU.

Prints how many distinct kernels there are after each image size, and fails if one has a race.
"""

import re
import subprocess
from tempfile import NamedTemporaryFile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import attnzoo
import restorers
from attnzoo.backends.triton.backend import TRITON


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def instructions(binary):
    """In the order in which they run, if each loop goes round twice."""
    with NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name])
    lines = [re.sub(r"^\s*(/\*\w+\*/\s*)?(@\S+ )?", "", x) for x in text.decode().splitlines()]
    for end, line in enumerate(lines):
        yield line
        if jump := re.match(r"BRA.*\((\S+)\)", line):
            yield from lines[lines.index(f"{jump[1]}:") : end]


def early_writes(binary):
    """Instructions that write a register which an unfinished matrix product may still read."""
    in_flight = [set()]  # the registers of each group of products, the last being still open
    for line in instructions(binary):
        if line.startswith("HGMMA"):
            if operand := re.match(r"\S+ R\d+, R(\d+),", line):
                in_flight[-1].update(range(int(operand[1]), int(operand[1]) + 4))
            in_flight += [set()] * ("gsb0" in line)
        elif wait := re.match(r"WARPGROUP.DEPBAR.*0x(\w+)", line):
            in_flight = in_flight[-1 - int(wait[1], 16) :]
        elif write := re.match(r"(?!ST|LDGSTS)\S+ R(\d+),", line):
            yield from [line] * any(int(write[1]) in group for group in in_flight)


compiled, run = set(), JITFunction.run


def compile_only(kernel, *args, warmup, **options):
    binary = run(kernel, *args, warmup=True, **options)
    if binary.hash not in compiled and "wgmma" in binary.asm["ptx"]:
        assert not (races := list(early_writes(binary))), (binary.name, races)
    compiled.add(binary.hash)


triton.runtime.driver.set_active(Hopper())
JITFunction.run = compile_only
TRITON.why_unavailable, TRITON.checks = lambda device: None, None

blocks = ["tea", "window", "downsampled"]
nets = [
    restorers.build("swinir-light", depths=(3,), attention=blocks, scale=2),
    restorers.build("restormer", dim=16, depths=(0, 0), num_heads=(1, 2), refinement_depth=1),
]
block = attnzoo.build("window", dim=180)  # by itself, it gets float32 under autocast
for height, width in [(16, 16), (1, 1), (37, 54)]:
    for net, shape in [*((net, (3, height, width)) for net in nets), (block, (height, 9, 180))]:
        with attnzoo.use_backend("triton"):
            with torch.autocast("cpu", torch.bfloat16):
                restored = net(torch.rand(1, *shape))
            restored.sum().backward()
    print(len(compiled))
