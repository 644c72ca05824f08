"""Compiles a routine only as far as its callers need it.

Numba would optimise each routine together with all that it calls, and make machine code of them,
which nothing runs. So a routine five calls deep would be compiled six times. Here a routine is
optimised with only its `inline` callees. A kernel links in all the routines that it reaches,
optimises the whole, and alone becomes machine code.
"""

import functools
from typing import Any, NoReturn

import llvmlite.binding as llvm
from numba.core import codegen, compiler


class _Routine(codegen.JITCodeLibrary):
    """A library that is never handed to the code generator."""

    def __init__(self, generator: Any, name: str, is_inline: bool) -> None:
        super().__init__(generator, name)
        self.is_inline = is_inline
        self.bitcode = b""
        self.callees: dict[bytes, None] = {}  # the bitcode of those not linked in, at any depth

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, _Routine):
            self.callees |= library.callees
            if not library.is_inline:
                self.callees[library.bitcode] = None
                return
            library = library.alone
        super().add_linking_library(library)

    @functools.cached_property
    def alone(self) -> Any:
        """A library of its own code, which only declares its `callees`."""
        library = codegen.JITCodeLibrary(self._codegen, self.name)
        library._final_module, library._finalized = llvm.parse_bitcode(self.bitcode), True
        return library

    def _get_module_for_linking(self) -> Any:
        """For a kernel: with all that it calls."""
        if self._shared_module is None:
            self._final_module = llvm.parse_bitcode(self.bitcode)
            for callee in self.callees:
                self._final_module.link_in(llvm.parse_bitcode(callee))
        return super()._get_module_for_linking()

    def _optimize_functions(self, module: Any) -> None:
        """As Numba's own, but that also builds a pipeline for each mere declaration."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self.bitcode, self._finalized = self._final_module.as_bitcode(), True


class RoutineCompiler(compiler.Compiler):
    """Numba's pipeline, ending in a library that can only be linked."""

    def define_pipelines(self) -> Any:
        state, name = self.state, self.state.func_id.func_qualname
        state.flags.no_compile = True
        state.library = _Routine(state.targetctx.codegen(), name, state.flags.forceinline)
        return super().define_pipelines()


def stored_routine(compiled: Any) -> tuple[Any, Any, list[bytes]]:
    """What a caller in another process needs of a compiled routine."""
    description, library = compiled.fndesc, compiled.library
    description.typemap = description.calltypes = None  # large, and only lowering reads them
    return compiled.signature, description, [library.bitcode, *library.callees]


def restored_routine(context: Any, signature: Any, description: Any, code: list[bytes]) -> Any:
    """The reverse of `stored_routine`."""
    library = _Routine(context.codegen(), description.qualname, description.inline)
    library.bitcode, library.callees, library._finalized = code[0], dict.fromkeys(code[1:]), True
    fields = dict.fromkeys(compiler.CR_FIELDS)
    fields.update(signature=signature, fndesc=description, library=library, objectmode=False)
    return compiler.CompileResult(**fields)


def callable_by_kernels(compiled: Any) -> Any:
    """Numba finds a callee by its entry point, so each routine needs one of its own."""

    def entry_point(*arguments: Any) -> NoReturn:
        raise TypeError(f"only compiled code may call {compiled.fndesc.qualname}")

    return compiled._replace(entry_point=entry_point)
