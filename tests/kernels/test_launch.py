from unittest.mock import Mock

import pytest
from triton.compiler.errors import CompilationError

from stoker.hardware.device import Device
from stoker.kernels.gpu import launch

RACE = SystemError("AST constructor recursion depth mismatch (before=156, after=89)")


def compile_in_background(monkeypatch, *outcomes):
    variant = Mock(load=Mock(side_effect=outcomes))
    monkeypatch.setattr(launch, "rehearse", lambda _: [variant])
    with launch.compiling(Device("cpu"), lambda: None):
        pass
    return variant.load.call_count


@pytest.mark.parametrize(
    "error",
    [RACE, CompilationError(None, None, repr(RACE)), CompilationError(None, None, None)],
    ids=["in_the_kernel", "in_a_function_that_it_calls", "two_calls_deep"],
)
def test_a_kernel_is_compiled_again_if_pythons_parser_has_raced(monkeypatch, error):
    assert compile_in_background(monkeypatch, error, None) == 2


def test_a_kernel_that_compiles_is_compiled_once(monkeypatch):
    assert compile_in_background(monkeypatch, None) == 1


def test_a_kernel_that_fails_to_compile_again_fails_the_start(monkeypatch):
    with pytest.raises(ValueError, match="no such tile"):
        compile_in_background(monkeypatch, ValueError("no such tile"), ValueError("no such tile"))
