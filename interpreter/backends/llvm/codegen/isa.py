"""What the processor offers."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Literal

import llvmlite.binding as llvm
import numpy as np

ARM = ("aarch64", "arm64")
ARCHITECTURES = ("x86_64", *ARM)
"""The architectures on which the kernels have run."""


@dataclass(frozen=True, slots=True)
class Isa:
    cpu: str
    features: str
    """LLVM's list, such as "+avx2,-avx512f"."""
    lanes: int
    """The 32-bit lanes that kernels treat as one register."""
    registers: int
    dot_bytes: Literal["uint8", "int8", None]
    """The type of which one instruction sums four products with int8 into a lane, if any."""

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def picks_bytes(self) -> bool:
        """Whether one instruction looks up 16 bytes among 16."""
        return self.has("avx2") or self.has("neon")


def describe(cpu: str, features: str) -> Isa:
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512bw", "avx512vl"} <= present:
        return Isa(cpu, features, 16, 32, "uint8" if "avx512vnni" in present else None)
    if "avx2" in present:
        return Isa(cpu, features, 8, 16, "uint8" if "avxvnni" in present else None)
    # Two 128-bit registers make one here, and Arm has 32 of them.
    return Isa(cpu, features, 8, 16, "int8" if "dotprod" in present else None)


@cache
def host() -> Isa:
    cpu, features = os.environ.get("MICROTWIN_CPU_NAME"), os.environ.get("MICROTWIN_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else _detected_features()
    return describe(cpu or llvm.get_host_cpu_name(), features)


def architecture() -> str:
    """Return that of this process, which an emulator may set apart from the machine's."""
    return str(llvm.get_process_triple()).partition("-")[0]


def _detected_features() -> str:
    features = [llvm.get_host_cpu_features().flatten()]
    if architecture() in ARM:  # LLVM reports neither of these.
        simd = np.show_config(mode="dicts")["SIMD Extensions"]
        has_dot_product = "ASIMDDP" in simd["baseline"] + simd.get("found", [])
        features += ["+neon", "+dotprod"] if has_dot_product else ["+neon"]
    return ",".join(filter(None, features))
