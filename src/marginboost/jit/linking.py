"""Compilation of a kernel and its subroutines as one LLVM module.

By default Numba optimizes every function and generates its machine code, then repeats both steps
in each caller. Here a subroutine is optimized and converted to machine code only as a part of a
kernel. docs/architecture.md gives the measured gain of each change.

This module depends on Numba's private libraries and passes, so the package caps Numba's version.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numba
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typed_passes import NativeLowering
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from marginboost.jit.bounds_check import IS_BOUNDS_CHECKED, emit_abort_if
from marginboost.jit.lowering import KernelLowering

if sys.version_info >= (3, 15):
    from types import LazyImportType

# Numba imports these only for their side effects, so `-X lazy_imports=all` never loads them.
for _name in (
    "rewrites.static_getitem",
    "rewrites.static_raise",
    "rewrites.static_binop",
    "typing.collections",
):
    import_module(f"numba.core.{_name}")

KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# These passes handle closures, array expressions and literal lists, which no kernel has.
_SKIPPED_PASSES = {
    "inline_closure_likes", "make_function_op_code_to_jit_function", "nopython_rewrites",
    "with_lifting", "inline_inlinables", "find_literally", "literal_unroll", "LiteralPropagation",
}  # fmt: skip

# On Intel processors with AVX-512, LLVM otherwise vectorizes loops to only half that width.
_WIDE_VECTORS = '"prefer-vector-width"="512"'

_compilers: dict[Callable[..., Any], Callable[[tuple[Any, ...]], Any]] = {}


class _SubroutineLibrary(JITCodeLibrary):  # type: ignore[misc]
    attributes: Sequence[str] = ()

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.blocks and not function.linkage:  # The subroutine itself.
                for attribute in self.attributes:
                    function.attributes.add(attribute)
                set.add(function.attributes, _WIDE_VECTORS)  # llvmlite's `add` rejects strings.
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        """Do nothing: the kernel that links this library optimizes it."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CachingTypingContext:
    """A proxy for Numba's typing context that caches overload resolution."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords:
            return cpu_target.typing_context.resolve_function_type(function, arguments, keywords)
        return _resolve_signature(function, tuple(arguments))


@cache
def _resolve_signature(function: Any, arguments: tuple[Any, ...]) -> Any:
    return cpu_target.typing_context.resolve_function_type(function, arguments, {})


def _resolve_lazy_imports(function: Callable[..., Any]) -> None:
    """Import the globals that a function uses. Numba's look-up triggers no lazy import."""
    if sys.version_info >= (3, 15):
        namespace = function.__globals__
        for name in function.__code__.co_names:
            if isinstance(namespace.get(name), LazyImportType):
                namespace[name] = namespace[name].resolve()
                # The import may have registered types and intrinsics.
                cpu_target.typing_context.refresh()
                cpu_target.target_context.refresh()


class KernelPipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's nopython pipeline, without the passes that have no effect on kernels."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _resolve_lazy_imports(function)
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        """Return Numba's nopython pipeline with `KernelLowering` and no `_SKIPPED_PASSES`."""
        state = self.state
        state.typingctx = _CachingTypingContext()
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        passes.passes = [
            (KernelLowering if compiler_pass is NativeLowering else compiler_pass, description)
            for compiler_pass, description in passes.passes
            if compiler_pass.name() not in _SKIPPED_PASSES
        ]
        passes.finalize()
        return [passes]


def register_subroutine(
    function: Callable[..., Any], attributes: Sequence[str], fastmath: set[str] | bool = False
) -> None:
    """Make `function` callable from compiled code, with positional arguments.

    `attributes` are LLVM function attributes, and `fastmath` holds LLVM's fast-math flags.
    """

    @cache
    def compile_signature(arguments: tuple[Any, ...]) -> Any:
        """Compile `function` for `arguments` into a library that kernels link."""
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(
            flags, KERNEL_OPTIONS | {"nopython": True, "fastmath": fastmath}
        )
        flags.no_compile = flags.no_cpython_wrapper = True
        context = cpu_target.target_context
        library = _SubroutineLibrary(context.codegen(), function.__qualname__)
        library.attributes = attributes
        return compiler.compile_extra(
            cpu_target.typing_context, context, function, arguments, None, flags, {},
            library=library, pipeline_class=KernelPipeline,
        )  # fmt: skip

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            return compile_subroutine(function, arguments).signature

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_call(context, builder, compile_subroutine(function, signature.args), values)

    _compilers[function] = compile_signature
    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit_code)


def compile_subroutine(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Compile `function` for the types `arguments`. Literals are widened, to share one result."""
    return _compilers[function](tuple(map(numba.types.unliteral, arguments)))


def emit_call(context: Any, builder: Any, result: Any, values: Any) -> Any:
    """Emit a call to the `result` of `compile_subroutine`. Exceptions are not propagated."""
    context.add_linking_libs([result.library])
    function = result.fndesc
    status, value = context.call_internal_no_propagate(builder, function, result.signature, values)
    if IS_BOUNDS_CHECKED:  # Numba's own indexing raises IndexError.
        emit_abort_if(builder, status.is_error, f"Exception in subroutine {function.qualname}")
    return value
