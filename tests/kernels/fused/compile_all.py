"""Compile the fused kernels for some architectures, with a JSON line for each variant.

    python compile_all.py 80 90               # the stock models, and this file's other cases
    python compile_all.py --drawn 20 80 90    # or so many geometries of each model, from a seed

A script, because Triton cannot compile in a process where its interpreter is on.
"""

import argparse
import dataclasses
import importlib
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from fusedserve.kernels.fused import tuning
from fusedserve.kernels.fused.hopper.kernel import CudaKernel, is_available
from fusedserve.kernels.fused.launch import variant
from fusedserve.models import CATALOGUE

sys.path.append(str(Path(__file__).parents[2] / "support"))

from cases import CLAMP_GELU, GEMM, MIN_SUM, NAMES, POOL, SOFTMAX
from geometries import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    TYPES,
    conv,
    draw_arguments,
    draw_sample_shape,
    linear,
)

# The stock GEMM's weights take seconds to pack, and fewer features give the same code.
STOCK = [(name, linear(8192, 512, 32) if name == GEMM else {}, FLOAT32) for name in NAMES]
# Each epilogue in its largest tiles, and the kernels that no stock model runs.
OTHERS = [
    (MIN_SUM, conv(200, 512, 5, 3, bias_shape=(2, 1)), BFLOAT16),
    (CLAMP_GELU, conv(200, 500, 5, 2), BFLOAT16),
    (CLAMP_GELU, conv(40, 200, 7, 3), FLOAT16),
    (POOL, {"bias_shape": (128, 2, 1)}, FLOAT16),
    (GEMM, linear(500, 768, 4), FLOAT32),
    (GEMM, linear(512, 600, 2), BFLOAT16),
    (GEMM, linear(512, 750, 10), FLOAT16),
    (SOFTMAX, conv(16, 512, 1, 1, padding=0), FLOAT16),
]

PRODUCT = re.compile(r"tc_gen5_mma \S+ \S+ (%[\w#]+),.* (%[\w#]+)\[.*is_async")
WAIT = re.compile(r"wait_barrier (%[\w#]+)")
READ = re.compile(r"tmem_load (%[\w#]+)")


def early_reads(code):
    """Accumulators in tensor memory that are read while a product may still write to them."""
    barriers = {barrier for _, barrier in PRODUCT.findall(code)}
    running, found = {}, []
    for line in code.splitlines():
        if product := PRODUCT.search(line):
            running[product[1]] = product[2]
        elif wait := WAIT.search(line):
            # A loop renames the barriers that it carries, so an unknown one may be any of them.
            running = {a: b for a, b in running.items() if wait[1] in barriers and b != wait[1]}
        elif (read := READ.search(line)) and read[1] in running:
            found.append(read[1])
    return found


def resources(cubin):
    """Registers are spilled to the stack, which these kernels use for nothing else."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"registers": int(usage[1]), "spilled_bytes": int(usage[2])}


def compiled(kernel, arguments, constants, capability):
    if isinstance(kernel, CudaKernel):
        report = {"name": kernel.name, "shared": constants["SHARED_BYTES"], "tensor_cores": True}
        return report | resources(kernel.compile(constants))
    built = kernel.compile(arguments, constants, GPUTarget("cuda", capability, 32))
    return resources(built.asm["cubin"]) | {
        "name": built.name,
        "shared": built.metadata.shared,
        "tensor_cores": "mma" in built.asm["ptx"],
        "narrow_loads": len(re.findall(r"ld\.global\S*(?<!\.v\d)\.b16", built.asm["ptx"])),
        "tensor_memory": getattr(built.metadata, "tmem_size", 0),
        "async_products": len(PRODUCT.findall(built.asm["ttgir"])),
        "early_reads": early_reads(built.asm["ttgir"]),
    }


def tunings(capability):
    if capability != 90:
        return [tuning.generic(100)]
    hopper = tuning.hopper(100)
    return [dataclasses.replace(hopper, strips={}), *([hopper] if is_available() else [])]


def launches(tuned, cases):
    tuning.for_device = lambda device: tuned
    for name, arguments, dtype in cases:
        model = CATALOGUE[name].fused(**arguments).to(dtype)
        module = importlib.import_module(f"fusedserve.kernels.fused.{name}")
        forward, sample = module.prepare(model.operands()), draw_sample_shape(model, draw)
        for batch in (1, tuning.SMALL_BATCH_ROWS + 1):
            yield from forward.new_plan((batch, *sample)).launches


parser = argparse.ArgumentParser()
parser.add_argument("capabilities", type=int, nargs="+")
parser.add_argument("--drawn", type=int, default=0)
options, draw = parser.parse_args(), random.Random(0)
for capability in options.capabilities:
    draw.seed(capability)
    drawn = [(n, draw_arguments(n, draw), draw.choice(TYPES)) for n in NAMES * options.drawn]
    unique = {
        (launch.kernel, *variant(launch.arguments, launch.constants)): launch
        for tuned in tunings(capability)
        for launch in launches(tuned, drawn or STOCK + OTHERS)
    }
    for kernel, _, arguments, constants in unique.values():
        report = compiled(kernel, arguments, constants, capability)
        line = {"capability": capability, **report, "constants": constants}
        print(json.dumps(line, default=repr), flush=True)
