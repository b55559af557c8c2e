"""Compiling a kernel for other kernels to call.

Numba would wrap it for Python, optimise it and make machine code of it, once for each constant that it is passed, only
to do all that again inside each caller. That doubles a first run's wait. Here it stops at LLVM's code.
"""

from typing import Any

from numba.core import codegen, compiler, registry
from numba.core.types.misc import unliteral


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.flags.no_compile = self.state.flags.no_cpython_wrapper = True
        return super().compile_extra(function)


class Callee(registry.CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_Compiler)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(unliteral, arguments)), keywords)

    def add_overload(self, compiled: Any) -> None:
        """It has no entry point, which is what Numba knows a callee by, so its description stands for one."""
        self.targetctx.insert_user_function(compiled.fndesc, compiled.fndesc, [compiled.library])
        self.overloads[tuple(compiled.signature.args)] = compiled._replace(entry_point=compiled.fndesc)
