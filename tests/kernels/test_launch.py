from unittest.mock import Mock

import pytest

from stoker.hardware.device import Device
from stoker.kernels.gpu import launch


def compile_in_background(monkeypatch, *outcomes):
    variant = Mock(load=Mock(side_effect=outcomes))
    monkeypatch.setattr(launch, "rehearse", lambda _: [variant])
    with launch.compiling(Device("cpu"), lambda: None):
        pass
    return variant.load.call_count


def test_a_kernel_is_compiled_again_if_pythons_parser_has_raced(monkeypatch):
    assert compile_in_background(monkeypatch, SystemError("AST constructor recursion depth mismatch"), None) == 2


def test_any_other_failure_to_compile_fails_the_start(monkeypatch):
    with pytest.raises(ValueError, match="no such tile"):
        compile_in_background(monkeypatch, ValueError("no such tile"), None)
