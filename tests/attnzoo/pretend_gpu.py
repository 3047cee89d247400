"""A GPU for which Triton compiles each kernel that is launched, and on which nothing runs."""

import re
import subprocess
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.runtime.jit import JITFunction

from attnzoo.backends.triton import backend

# By compute capability: the multiprocessors of an A100, an RTX 3090, an H100 and an RTX 5090, and
# the shared memory of a block, which is 1 KB less than a multiprocessor's.
GPUS = {
    80: backend.Hardware(108, 163 * 1024),
    86: backend.Hardware(82, 99 * 1024),
    90: backend.Hardware(132, 227 * 1024),
    120: backend.Hardware(170, 99 * 1024),
}


class PretendGPU:
    """Takes over Triton's driver, compiler and launches, for the rest of the process."""

    def __init__(self, machine_code):
        self.launched, self._layouts = {}, {}
        self._compile, run = triton.compiler.compile, JITFunction.run
        triton.compiler.compile = self._assemble if machine_code else self._lay_out
        JITFunction.run = lambda *args, **options: self._load(
            run(*args, **options | {"warmup": True})
        )
        triton.runtime.driver.set_active(self)
        backend.TRITON.why_unavailable, backend.TRITON.checks = lambda device: None, None

    def become(self, capability):
        self.capability, backend.WITHOUT_GPU = capability, GPUS[capability]

    def get_current_device(self):
        return self.capability  # so that Triton keeps each GPU's kernels apart

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def _load(self, kernel):
        """Refuses what the driver would, so that `launch` tries a shorter pipeline."""
        needed, room = kernel.metadata.shared, GPUS[self.capability].shared_memory
        if needed > room:
            raise triton.OutOfResources(needed, room, f"shared memory, in {kernel.name}")
        self.launched[kernel.hash] = kernel

    def _assemble(self, source, target, options):
        binary = self._compile(source, target, options)
        if "wgmma" in binary.asm["ptx"]:
            assert not (races := list(early_writes(binary))), (binary.name, races)
        return binary

    def _lay_out(self, source, target, options):
        # Until LLVM, Triton treats sm_80 and sm_86 alike.
        key = f"{target.arch // 10} {source.hash()} {options['num_warps']} {options['num_stages']}"
        if key not in self._layouts:
            metadata = SimpleNamespace(shared=shared_memory(source, target, options))
            self._layouts[key] = SimpleNamespace(name=source.name, hash=key, metadata=metadata)
        return self._layouts[key]


def shared_memory(source, target, options):
    """Runs Triton's compiler only as far as its allocation, which is a small part of its time."""
    compiler, context, stages = triton.compiler.make_backend(target), ir.context(), {}
    options = compiler.parse_options(options)
    ir.load_dialects(context)
    compiler.load_dialects(context)
    compiler.add_stages(stages, options, source.language)
    functions = compiler.get_codegen_implementation(options)
    module = source.make_ir(target, options, functions, compiler.get_module_map(), context)
    module = stages["ttgir"](stages["ttir"](module, {}), {})
    manager, ptx = ir.pass_manager(context), get_ptx_version_from_options(options, target.arch)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx)
    manager.run(module, "allocate")
    return module.get_int_attr("ttg.shared")


def instructions(binary):
    """In the order in which they run, if each loop goes round twice."""
    with NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        text = subprocess.check_output(command, stderr=subprocess.PIPE)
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
