"""Compile a Triton kernel once per variant, and launch it with little overhead.

Triton's own dispatch compiles again whenever an integer becomes 1, a multiple of 16 or wider
than 32 bits, which would stall a request. Here a variant is only its constants and types.
"""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

INTERPRETED: bool = triton.knobs.runtime.interpret

_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
}
_COMPILER_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_POINTER_ALIGNMENT = 16
_HOPPER = 90

# Neither Triton's loading of a kernel nor its interpreter is safe for two threads.
COMPILER_LOCK = threading.Lock()

Constants = Mapping[str, Any]  # numbers, frozen dataclasses of them, and device functions
Launcher = Callable[[int, Sequence[object]], None]  # takes the stream, and pointers as integers


def device_function(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


@device_function
def await_earlier_kernel(STARTS_EARLY: tl.constexpr) -> None:
    """The first statement of a kernel that takes STARTS_EARLY."""
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()


class Kernel:
    """Decorates an entry point. Scalars are typed by annotation, and constants come last.

    One that takes STARTS_EARLY is set up while the kernel before it still runs, where the GPU can.
    That constant is filled in here.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = triton.jit(function)
        self._parameters = inspect.signature(function).parameters
        self._variants: dict[tuple[object, ...], tuple[Any, Callable[..., None]]] = {}

    def launcher(self, programs: int, arguments: Sequence[Any], constants: Constants) -> Launcher:
        """For the current device. Of `arguments` only the types count."""
        key = (torch.cuda.current_device(), *variant(arguments, constants))
        if key not in self._variants:
            with COMPILER_LOCK:
                if key not in self._variants:
                    # Kept for good, since Triton unloads a kernel that nothing refers to.
                    compiled = self.compile(arguments, constants)
                    self._variants[key] = compiled, compiled.run  # which loads it
        compiled, run = self._variants[key]
        in_order = [constants.get(name) for name in list(self._parameters)[len(arguments) :]]
        without_hooks = (compiled.function, compiled.packed_metadata, None, None, None)
        return lambda stream, values: run(
            programs, 1, 1, stream, *without_hooks, *values, *in_order
        )

    def interpret(self, programs: int, arguments: Sequence[Any], constants: Constants) -> None:
        with COMPILER_LOCK:
            self.function[(programs,)](*arguments, **constants, **self._early(False))

    def compile(self, arguments: Sequence[Any], constants: Constants, target: Any = None) -> Any:
        """Compile one variant for `target`, by default the current device."""
        signature = dict.fromkeys(self._parameters, "constexpr")
        alignments = {}
        for index, (name, argument) in enumerate(zip(self._parameters, arguments, strict=False)):
            if isinstance(argument, int | float):
                signature[name] = self._parameters[name].annotation.name.replace("int", "i")
            else:
                signature[name] = _POINTER_TYPES[argument.dtype]
                alignments[(index,)] = [["tt.divisibility", _POINTER_ALIGNMENT]]
        target = target or triton.runtime.driver.active.get_current_target()
        early = self._early(target.arch == _HOPPER)
        values = {name: value for name, value in constants.items() if name in self._parameters}
        options = {name: constants[name] for name in _COMPILER_OPTIONS if name in constants}
        options["launch_pdl"] = any(early.values())
        source = ASTSource(self.function, signature, values | early, alignments)
        return triton.compile(source, target=target, options=options)

    def _early(self, possible: bool) -> dict[str, bool]:
        return {"STARTS_EARLY": possible} if "STARTS_EARLY" in self._parameters else {}


def variant(arguments: Sequence[Any], constants: Constants) -> tuple[object, ...]:
    """What tells one compilation of a kernel from another."""
    return (*(getattr(argument, "dtype", None) for argument in arguments), *constants.items())


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two_from(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())
