from unittest.mock import Mock, PropertyMock

import pytest
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from stoker.hardware.device import Device
from stoker.kernels.gpu import launch

RACE = SystemError("AST constructor recursion depth mismatch (before=156, after=89)")


def compile_in_background(monkeypatch, *errors, loading=None):
    """The first tries to compile raise `errors`. Returns how often the kernel was compiled, and loaded."""
    type(compiled := Mock()).run = load = PropertyMock(side_effect=loading)
    variant = Mock(compile=Mock(side_effect=[*errors, compiled]))
    monkeypatch.setattr(launch, "rehearse", lambda _: [variant])
    with launch.compiling(Device("cpu"), lambda: None):
        pass
    return variant.compile.call_count, load.call_count


@pytest.mark.parametrize(
    "error",
    [RACE, CompilationError(None, None, repr(RACE)), CompilationError(None, None, None)],
    ids=["in_the_kernel", "in_a_function_that_it_calls", "two_calls_deep"],
)
def test_a_kernel_is_compiled_again_if_pythons_parser_has_raced(monkeypatch, error):
    assert compile_in_background(monkeypatch, error) == (2, 1)


def test_a_kernel_that_compiles_is_compiled_and_loaded_once(monkeypatch):
    assert compile_in_background(monkeypatch) == (1, 1)


def test_a_kernel_that_fails_to_compile_again_fails_the_start(monkeypatch):
    with pytest.raises(ValueError, match="no such tile"):
        compile_in_background(monkeypatch, ValueError("no such tile"), ValueError("no such tile"))


def test_a_kernel_that_does_not_fit_fails_the_start_though_triton_says_so_only_once(monkeypatch):
    with pytest.raises(OutOfResources):
        compile_in_background(monkeypatch, loading=[OutOfResources(2, 1, "shared memory"), None])
