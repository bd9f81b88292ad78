"""Plants faults in the Triton kernels, and lets the start-up check run in Triton's interpreter."""

from types import SimpleNamespace

import torch

from stoker.kernels.check.cases import CASES
from stoker.kernels.gpu import launch


def allow_rehearsals(monkeypatch):
    """An interpreted kernel does not describe its parameters as a compiled one does, and has nothing to compile."""
    for function in launch._functions:
        loose = function.kwargs.get("do_not_specialize") or ()
        parameters = [SimpleNamespace(do_not_specialize=name in loose) for name in function.arg_names]
        monkeypatch.setattr(function, "params", parameters, raising=False)
    monkeypatch.setattr(launch, "_load_if_it_compiles", lambda _: True)


def plant(monkeypatch, fault):
    """Every launch goes through `fault`, with the kernel's name, its named arguments, and a call that runs it."""
    for function in launch._functions:

        def run(*arguments, warmup, function=function, original=function.run, **options):
            def go():
                return original(*arguments, warmup=warmup, **options)

            named = dict(zip(function.arg_names, arguments, strict=False)) | options
            return go() if warmup else fault(function.__name__, named, go)

        monkeypatch.setattr(function, "run", run)


def spoil_one_output_column(is_wrong):
    """Returns a fault for `plant`, in which matmuls for which `is_wrong(name, arguments)` negate one output column."""

    def fault(name, arguments, run):
        if name not in ("gemv", "gemm", "skinny_gemm") or not is_wrong(name, arguments):
            return run()
        column = arguments["out"][..., 5]
        before = column.clone()
        run()
        column.copy_(torch.where(column == before, column, -column))

    return fault


def spoil_first_writes(arguments, run):
    """Runs a kernel, and then changes the first few entries that it has written to each tensor."""
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    writes = [((now != old) & (now == now)).nonzero()[:8].unbind(1) for now, old in zip(tensors, before, strict=True)]
    for tensor, at in zip(tensors, writes, strict=True):
        tensor[at] = 50 * tensor[at].abs() + 10 if tensor.is_floating_point() else tensor[at] + 1


def count_cases(monkeypatch):
    """Returns a list that gets the name of each case that runs."""
    ran = []
    for name, case in CASES.items():
        monkeypatch.setitem(CASES, name, lambda *given, name=name, case=case: (ran.append(name), case(*given)))
    return ran
