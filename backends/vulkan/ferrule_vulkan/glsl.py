"""Writes a kernel out as a GLSL shader, in the order of bindings and constants that the host uses.

Binding 0 holds the extents, and the kernel's buffers follow. The specialization constants are the
work group's size, the words in a window, the kernel's own, and then each buffer's window count.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule.kernelkit import Kernel, foundation, portable_kernels, read_defines, read_kernels

SHADERS = Path(__file__).with_name("shaders")
BUFFERS = ("In", "Out", "Fault")

_SUBGROUP_EXTENSIONS = ("basic", "arithmetic", "shuffle")
_CORE_EXTENSIONS = (
    "GL_KHR_cooperative_matrix",
    "GL_KHR_memory_scope_semantics",
    "GL_EXT_shader_explicit_arithmetic_types_float16",
)


@dataclass(frozen=True)
class Shader:
    kernel: Kernel
    subgroups: bool
    wide: bool
    """Whether each buffer is an array of windows, for tensors past one descriptor's range."""

    @property
    def file_name(self) -> str:
        return f"{self.kernel.name}{'.subgroups' * self.subgroups}{'.wide' * self.wide}.spv"

    @property
    def source(self) -> str:
        kernel = self.kernel
        dialect = (SHADERS / "dialect.glsl").read_text(encoding="utf-8")
        parts = dialect, foundation(), kernel.prologue, kernel.preamble
        return "\n".join(
            (*self._head(), *self._access(), *parts, "void main() {", kernel.body, "}")
        )

    def _head(self) -> Iterator[str]:
        extensions = ["GL_EXT_control_flow_attributes"]
        if self.subgroups:
            extensions += (f"GL_KHR_shader_subgroup_{name}" for name in _SUBGROUP_EXTENSIONS)
        if needs_cores(self.kernel):
            extensions += _CORE_EXTENSIONS
        yield "#version 450"
        yield from (f"#extension {name} : require" for name in extensions)
        yield f"#define SUBGROUPS {int(self.subgroups)}"
        yield f"#define CORES {int(needs_cores(self.kernel))}"
        yield f"#define SHARED_DEPTH {self.kernel.shared_depth}u"
        yield "layout(local_size_x = 128, local_size_x_id = 0) in;"
        yield "const uint THREADS = gl_WorkGroupSize.x;"
        constants = ["WINDOW", *self._named("Constant")]
        if self.wide:
            constants += (f"{name}_windows" for name in self._named(*BUFFERS))
        for number, name in enumerate(constants, 1):
            # Until it is specialized, a constant must still give arrays a legal length.
            default = 128 if name.startswith("TILE") else 8
            yield f"layout(constant_id = {number}) const uint {name} = {default}u;"
        scalars = [field for field in self.kernel.fields if field.kind in ("uint", "float")]
        members = " ".join(f"{field.kind} {field.name};" for field in scalars)
        yield f"layout(push_constant) uniform Scalars {{ {members} }};"
        yield "layout(binding = 0) readonly buffer Extents { uint extents[]; };"
        yield from (f"const uint {name} = 0u;" for name in self._named("Shared"))
        for binding, name in enumerate(self._named(*BUFFERS), 1):
            yield f"const uint {name} = {binding}u;"
            access = "readonly " * (name in self._named("In"))
            count = f"[{name}_windows]" * self.wide
            for type in ("uint", "uvec4") if access else ("uint",):
                block = f"Block_{name}_{type} {{ {type} at[]; }} {name}_{type}{count}"
                yield f"layout(binding = {binding}) {access}buffer {block};"

    def _access(self) -> Iterator[str]:
        reads, writes = self._named("In"), self._named("Out", "Fault")
        for function, type in (("load", "uint"), ("load4", "uvec4")):
            yield f"{type} {function}(uint _binding, uint _at) {{ {type} _value = {type}(0u);"
            yield from (self._touch(name, type, "_value = {0};") for name in reads)
            yield "return _value; }"
        yield "uint reload(uint _binding, uint _at) { uint _value = 0u;"
        yield from (self._touch(name, "uint", "_value = {0};") for name in self._named("Out"))
        yield "return _value; }"
        yield "void store(uint _binding, uint _at, uint _value) {"
        yield from (self._touch(name, "uint", "{0} = _value;") for name in writes)
        yield "}\nvoid replace_bits(uint _binding, uint _at, uint _mask, uint _value) {"
        replacing = "atomicAnd({0}, ~_mask); atomicOr({0}, _value);"
        yield from (self._touch(name, "uint", replacing) for name in writes)
        yield "}"

    def _touch(self, name: str, type: str, statement: str) -> str:
        if not self.wide:
            return f"if (_binding == {name}) {{ {statement.format(f'{name}_{type}.at[_at]')} }}"
        # Threads may want different windows, but a descriptor's index must be the same in all.
        window = "WINDOW" if type == "uint" else "(WINDOW / 4u)"
        statement = statement.format(f"{name}_{type}[_w].at[_at % {window}]")
        return (
            f"if (_binding == {name}) [[unroll]] for (uint _w = 0u; _w < {name}_windows; ++_w) "
            f"if ({name}_windows == 1u || _w == _at / {window}) {{ {statement} }}"
        )

    def _named(self, *kinds: str) -> list[str]:
        return [field.name for field in self.kernel.fields if field.kind in kinds]


@functools.cache
def tuned(name: str) -> Kernel:
    return read_kernels(SHADERS / f"{name}.comp")[name]


def number(name: str, define: str) -> int:
    """One of a shader's own `#define`s."""
    return read_defines(SHADERS / f"{name}.comp")[define]


def needs_cores(kernel: Kernel) -> bool:
    return "coopmat<" in kernel.preamble


def uses_subgroups(kernel: Kernel) -> bool:
    return needs_cores(kernel) or "#if SUBGROUPS" in kernel.preamble


def every_shader() -> Iterator[Shader]:
    own = [tuned(path.stem) for path in sorted(SHADERS.glob("*.comp"))]
    for kernel in (*portable_kernels().values(), *own):
        for subgroups in {needs_cores(kernel), uses_subgroups(kernel)}:
            yield from (Shader(kernel, subgroups, wide) for wide in (False, True))
