import pytest

from stoker.hardware.device import Device


def test_torch_ops_run_except_in_a_rehearsal():
    """There, ranks would look up tokens by n-gram rows that no kernel has written."""
    gpu = pytest.importorskip("stoker.kernels.gpu")
    kernels, ran = gpu.GpuKernels(Device("cpu")), []
    gpu.launch.rehearse(lambda: kernels.in_torch(lambda: ran.append("during")))
    kernels.in_torch(lambda: ran.append("after"))
    assert ran == ["after"]
