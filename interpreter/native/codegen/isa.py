"""What the processor offers."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True, slots=True)
class Isa:
    cpu: str
    features: str
    """LLVM's list, such as "+avx2,-avx512f"."""
    lanes: int
    """The 32-bit lanes that kernels treat as one register."""
    registers: int
    byte_products: bool
    """Whether four byte products sum into a lane in one instruction, as with VNNI."""

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"


def describe(cpu: str, features: str) -> Isa:
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512bw", "avx512vl"} <= present:
        return Isa(cpu, features, 16, 32, "avx512vnni" in present)
    if "avx2" in present:
        return Isa(cpu, features, 8, 16, "avxvnni" in present)
    # Two 128-bit registers make one here, and Arm has 32 of them.
    return Isa(cpu, features, 8, 16, False)


@cache
def host() -> Isa:
    """Numba's variables override what is detected, and mean the same as there."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return describe(cpu, features)
