import pytest

from stoker.hardware.device import Device


def test_torch_ops_run_except_in_a_rehearsal():
    """In a rehearsal, ranks would otherwise index the n-gram table by rows that no kernel has written."""
    gpu = pytest.importorskip("stoker.kernels.gpu")
    kernels, ran = gpu.GpuKernels(Device("cpu")), []
    gpu.launch.rehearse(lambda: kernels.in_torch(lambda: ran.append("during")))
    kernels.in_torch(lambda: ran.append("after"))
    assert ran == ["after"]


def test_do_not_specialize_names_only_real_parameters():
    """Triton ignores an unknown name, and would then compile a variant for each kind of value."""
    gpu = pytest.importorskip("stoker.kernels.gpu")
    for function in gpu.launch._functions:
        options = getattr(function, "kwargs", None) or vars(function)  # an interpreted kernel keeps them in `kwargs`
        assert set(options["do_not_specialize"] or ()) <= set(function.arg_names), function.__name__
