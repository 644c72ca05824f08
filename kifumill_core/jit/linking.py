"""Compiles a routine only as far as its callers need it.

A caller links in a routine's optimised LLVM code, and makes its own machine code of the whole.
Numba would also make machine code of each routine and all that it calls, which nothing runs.
"""

from typing import Any, NoReturn

import llvmlite.binding as llvm
from numba.core import codegen, compiler


class _Bitcode(codegen.JITCodeLibrary):
    """A library that is never handed to the code generator."""

    def _optimize_functions(self, module: Any) -> None:
        """As Numba's own, but that also builds a pipeline for each mere declaration."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class RoutineCompiler(compiler.Compiler):
    """Numba's pipeline, ending in a library that can only be linked."""

    def define_pipelines(self) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _Bitcode(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()


def stored_routine(compiled: Any) -> tuple[Any, Any, bytes]:
    """What a caller in another process needs of a compiled routine."""
    description = compiled.fndesc
    description.typemap = description.calltypes = None  # large, and only lowering reads them
    return compiled.signature, description, compiled.library._get_module_for_linking().as_bitcode()


def restored_routine(context: Any, signature: Any, description: Any, bitcode: bytes) -> Any:
    """The reverse of `stored_routine`."""
    library = _Bitcode(context.codegen(), description.qualname)
    library._shared_module, library._finalized = llvm.parse_bitcode(bitcode), True
    fields = dict.fromkeys(compiler.CR_FIELDS)
    fields.update(signature=signature, fndesc=description, library=library, objectmode=False)
    return compiler.CompileResult(**fields)


def callable_by_kernels(compiled: Any) -> Any:
    """Numba finds a callee by its entry point, so each routine needs one of its own."""

    def entry_point(*arguments: Any) -> NoReturn:
        raise TypeError(f"only compiled code may call {compiled.fndesc.qualname}")

    return compiled._replace(entry_point=entry_point)
