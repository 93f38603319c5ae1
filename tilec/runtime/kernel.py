"""Kernels as things to call, from Python functions and from files."""

from __future__ import annotations

import inspect
import itertools
import os
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, ParamSpec, cast

import torch
from torch.autograd import forward_ad

from tilec.errors import BackendError, CompileError, Location
from tilec.export.loader import MANIFEST, load_kernels
from tilec.interpreter import check_host
from tilec.ir import Program
from tilec.language import Definition, from_function, load_file
from tilec.runtime.arguments import Call, bind, refusal
from tilec.runtime.derived import Derived, bind_program
from tilec.runtime.devices import automatic_backend
from tilec.runtime.dispatch import Known, dispatcher
from tilec.runtime.gradients import Backward, Gradient, Gradients, refuse_tangents, tracked
from tilec.runtime.guards import Run, explaining_requirements, guarded
from tilec.runtime.launchers import launcher
from tilec.runtime.operators import Operator, allocate_results
from tilec.runtime.pickling import SCRIPT_KERNELS, Script, reduce
from tilec.runtime.registry import KERNELS
from tilec.runtime.selection import chosen_schedule, known_schedule, named_backend
from tilec.runtime.tensors import is_wrapper, lacks_memory
from tilec.schedule import Schedule

Parameters = ParamSpec("Parameters")  # a kernel keeps those of the function that it was written as

_tokens = itertools.count()
_registering = threading.Lock()
_substitutes: list[Callable[[Call], Run | None]] = []

# Every call asks these, so they are looked up once.
_under_dynamo = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._len_torch_function_stack
_under_transform = torch._C._are_functorch_transforms_active
_under_jit_trace = torch._C._is_tracing
_has_dispatch_key = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # of make_fx(pre_dispatch=True), which is also a function mode


class Kernel(Generic[Parameters]):
    """A kernel. Calling it on torch tensors compiles it if need be, and runs it on their device."""

    def __init__(
        self, definition: Definition, schedule: Schedule | str | None = None, backward: Backward | None = None
    ) -> None:
        self.definition = definition
        self.__name__, self.__doc__ = definition.name, definition.doc
        self.__signature__ = definition.signature
        self._schedule = known_schedule(schedule)
        self._backward = backward
        self._gradient: Gradient = backward or Derived(definition, partial(_derived_kernel, self._schedule))
        self._known: Known = {}  # the fast path's table
        self._call = dispatcher(definition, self._prepare, self._known)
        self._operators: dict[Program, Operator] = {}
        self._token = f"{definition.name} {next(_tokens)}"  # names this kernel in Dynamo's graphs
        KERNELS[self._token] = self

    def __call__(self, /, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
        if _under_dynamo():
            from tilec.runtime.dynamo import call_in_graph

            return call_in_graph(self._token, arguments, keywords)
        if (
            _dispatch_modes()
            or _under_transform()
            or _under_jit_trace()
            or (_function_modes() and _has_dispatch_key(_PRE_DISPATCH))
        ):
            return self._call_operator(arguments, keywords)
        if forward_ad._current_level >= 0:
            refuse_tangents(self.definition, bound(self, arguments, keywords).tensors)
        return self._call(*arguments, **keywords)

    def with_schedule(self, schedule: Schedule | str | None) -> Kernel[Parameters]:
        """The same kernel, with this schedule pinned."""
        return Kernel(self.definition, schedule, self._backward)

    def with_backward(self, function: Callable[..., Gradients]) -> Kernel[Parameters]:
        """The same kernel, with `function(grad, ...)` for its backward pass. That returns gradients by argument name.

        After the result's gradient it takes, by name, whichever of the kernel's arguments it needs; only those
        are saved. It may also take the keyword-only `result`, and `needs`, the names that want a gradient.
        """
        return Kernel(self.definition, self._schedule, Backward.of(self.definition, function))

    def as_operator(self, /, *arguments: Any, **keywords: Any) -> tuple[torch._ops.OpOverload, tuple[Any, ...]]:
        """The `torch.library` operator that stands for this call in a traced graph, and the arguments it takes."""
        call = bound(self, arguments, keywords)
        return self._operator(call).overload, tuple(call.arguments)

    def __copy__(self) -> Kernel:
        return self  # a kernel never changes, so copies share it as they share a function

    def __deepcopy__(self, _: object) -> Kernel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce(self, load)

    def __repr__(self) -> str:
        return f"<kernel {self.definition.name} at {self.definition.location}>"

    def _bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        given = inspect.signature(self._call).bind(*arguments, **keywords)
        given.apply_defaults()
        return self._checked(given.arguments)

    def _checked(self, named: Mapping[str, Any]) -> Call:
        return bind(self.definition, named)

    def _call_operator(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        with _untraced():
            call = bound(self, arguments, keywords)
            run = self._operator(call).run
        return run(*call.arguments)

    def _prepare(self, named: Mapping[str, Any]) -> tuple[Call, Run]:
        """The slow path. Wrappers go to the operator, so that torch or their own class can unwrap them."""
        call = self._checked(named)
        if any(map(is_wrapper, call.tensors.values())):
            return call, self._operator(call).run
        return call, self._launch(call)

    @cached_property
    def _call_unwrapped(self) -> Run:
        """What the operators run. It never goes back to them, whatever the class of a tensor."""

        def prepare(named: Mapping[str, Any]) -> tuple[Call, Run]:
            call = self._checked(named)
            return call, self._launch(call)

        return dispatcher(self.definition, prepare, self._known)

    def _launch(self, call: Call) -> Run:
        for name, tensor in call.tensors.items():
            if lacks_memory(tensor):
                raise refusal(self.definition, name, "has no memory", hint="its storage may have been freed")
        run = _substitutes[-1](call) if _substitutes else None
        if run is None:
            run = self._without_data(call) if call.device.type == "meta" else self._compiled(call)
        run = guarded(call, run)
        requires_grad = any(tensor.requires_grad for tensor in call.tensors.values())
        return tracked(call, run, self._gradient) if requires_grad else run

    def _compiled(self, call: Call) -> Run:
        backend = named_backend() or automatic_backend(call.device)
        found = launcher(call, backend, self._schedule or chosen_schedule.get())
        return explaining_requirements(call.program, found.schedule.tiles, found.run)

    def _without_data(self, call: Call) -> Run:
        program = call.program

        def run(*arguments: Any) -> Any:
            check_host(program, arguments, {})
            return allocate_results(program, arguments)

        return run

    def _operator(self, call: Call) -> Operator:
        with _registering:
            if call.program not in self._operators:
                self._operators[call.program] = Operator(call, self._call_unwrapped, self._gradient)
            return self._operators[call.program]


class DerivedKernel(Kernel):
    """One program that was derived from a kernel. Its arguments are not checked again."""

    def __init__(self, definition: Definition, program: Program, schedule: Schedule | str | None = None) -> None:
        super().__init__(definition, schedule)
        self._program, self._gradient = program, None

    def _checked(self, named: Mapping[str, Any]) -> Call:
        return bind_program(self.definition, self._program, named)


def _derived_kernel(schedule: Schedule | str | None, definition: Definition, program: Program, forward: bool) -> Run:
    return DerivedKernel(definition, program, schedule if forward else None)


def bound(kernel: Kernel, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    """The call `kernel(*arguments, **keywords)`, checked and not run."""
    return kernel._bind(arguments, keywords)


@contextmanager
def _untraced() -> Iterator[None]:
    """Hides a block from torch.jit.trace, under which a tensor's sizes are tensors themselves."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


class KernelFile:
    """The kernels of one file, as attributes, by name, or in order."""

    def __init__(self, path: Path, kernels: Mapping[str, Kernel]) -> None:
        vars(self).update(kernels)
        self.__path, self.__kernels = path, kernels

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            raise KeyError(self.__missing(name))
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(name if name.startswith("_") else self.__missing(name))

    def __iter__(self) -> Iterator[Kernel]:
        return iter(self.__kernels.values())

    def __len__(self) -> int:
        return len(self.__kernels)

    def __repr__(self) -> str:
        return f"<kernels of {self.__path}: {', '.join(self.__kernels)}>"

    def __missing(self, name: str) -> str:
        return f"{self.__path} has no kernel {name!r}; it has {', '.join(self.__kernels) or 'none'}"


def kernel(function: Callable[Parameters, Any]) -> Kernel[Parameters]:
    """Makes a function a kernel. Its body is compiled, never run as Python."""
    return Kernel(from_function(function))


def load(path: str | os.PathLike[str]) -> KernelFile:
    """The kernels of a `.tile` file, which is parsed and never executed, or of a `.py` file, which is run.

    A folder that `tilec export` wrote gives plain functions, which run only the variants that it holds.
    """
    path = Path(path)
    if (path / MANIFEST).is_file():
        return KernelFile(path, cast(dict[str, Kernel], load_kernels(path, BackendError)))
    if not path.is_file():
        raise CompileError(f"there is no file {path}")
    if path.suffix != ".py":
        return KernelFile(path, {name: Kernel(definition) for name, definition in load_file(path).items()})
    return KernelFile(path, _run_script(path))


def _run_script(path: Path) -> dict[str, Kernel]:
    script = Script(path.absolute())
    folder = str(script.path.parent)
    sys.path.insert(0, folder)  # as `python FILE` does, for the helpers that it imports
    try:
        scope = runpy.run_path(str(path), {SCRIPT_KERNELS: script}, run_name=f"tilec_loaded_{path.stem}")
    except SyntaxError as error:
        column = max((error.offset or 1) - 1, 0)
        location = Location(error.filename or str(path), error.lineno or 0, column, 1, error.text or "")
        raise CompileError(error.msg, location) from None
    finally:
        sys.path.remove(folder)
    script.kernels.update((each.definition.name, each) for each in scope.values() if isinstance(each, Kernel))
    return script.kernels


def forget_choices() -> None:
    """Makes every kernel choose its schedules again, after the stored ones have changed."""
    for each in list(KERNELS.values()):
        each._known.clear()


@contextmanager
def substituting(substitute: Callable[[Call], Run | None]) -> Iterator[None]:
    """For the harness: any kernel that this process calls inside runs what `substitute` gives, unless that is None."""
    _substitutes.append(substitute)
    forget_choices()
    try:
        yield
    finally:
        _substitutes.pop()
        forget_choices()
