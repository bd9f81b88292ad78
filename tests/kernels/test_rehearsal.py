import pytest

from stoker.hardware.device import Device


def test_torch_ops_run_except_in_a_rehearsal():
    """In a rehearsal, ranks would otherwise index the n-gram table by rows that no kernel has written."""
    gpu = pytest.importorskip("stoker.kernels.gpu")
    kernels, ran = gpu.GpuKernels(Device("cpu")), []
    gpu.launch.rehearse(lambda: kernels.in_torch(lambda: ran.append("during")))
    kernels.in_torch(lambda: ran.append("after"))
    assert ran == ["after"]
