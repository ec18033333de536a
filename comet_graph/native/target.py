"""What the processor that Numba compiles for can do. No result depends on it."""

from numba.core.registry import cpu_target


def has_feature(name: str) -> bool:
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def is_arm() -> bool:
    return cpu_target.target_context.codegen().magic_tuple()[0].startswith(("aarch64", "arm64"))


def register_lanes() -> int:
    """For code that needs nearly all registers, and would spill with vectors wider than one."""
    return 16 if has_feature("avx512bw") else 8
