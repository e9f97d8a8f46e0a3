"""The fence that follows non-temporal stores, in the machine code of each architecture."""

import platform
import re

import numba
import pytest
from llvmlite import binding, ir

from optstep_server.rules.jit import memory_intrinsics

FENCES = {"x86_64": "sfence", "aarch64": r"dmb\s+ish"}


@pytest.mark.slow
def test_stream_bytes_assembly_has_fence_for_non_temporal_stores():
    # A kernel that was loaded from the cache has no assembly to inspect.
    [signature] = memory_intrinsics.stream_bytes.signatures
    assembly = numba.njit(signature)(memory_intrinsics.stream_bytes.py_func).inspect_asm(signature)
    store = {"x86_64": "movnt", "aarch64": "stnp"}[platform.machine()]
    assert re.search(f"{store}.*{FENCES[platform.machine()]}", assembly, re.DOTALL)


@pytest.mark.parametrize("architecture", FENCES)
def test_store_fence_compiles_to_instruction_of_target(architecture):
    module = ir.Module()
    module.triple = f"{architecture}-unknown-linux-gnu"
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "fence").append_basic_block())
    memory_intrinsics.emit_store_fence(builder)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(module.triple).create_target_machine()
    assert re.search(FENCES[architecture], machine.emit_assembly(binding.parse_assembly(str(module))))
