"""Ctrl-Z stops a command only while its GPU has no step queued."""

import os
import signal
import subprocess
import sys

import pytest

# The CPU stands in for a GPU. The third forward pass gets the signal, and each wait for the device is printed.
SCRIPT = """
import itertools, os, signal, sys, threading, time
from dataclasses import replace
from stoker import LLM, Sampling
from stoker.cli.suspend import suspending_between_steps
from stoker.engine.model_runner import ModelRunner
from stoker.hardware.device import Device
from stoker.llm import while_gpu_idles

def forward(runner, step, forward=ModelRunner.forward, steps=itertools.count()):
    if next(steps) == 2:
        os.kill(os.getpid(), signal.SIGTSTP)
        while llm._loop._inbox.empty():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTSTP)  # an impatient user
        time.sleep(0.2)
    print("step", flush=True)
    return forward(runner, step)

llm = LLM(sys.argv[1], device="cpu", speculate="off")
with llm, suspending_between_steps(lambda work: while_gpu_idles(llm, work)):
    llm._plan = replace(llm._plan, gpu=llm._plan.host)
    ModelRunner.forward, Device.synchronize = forward, lambda _: print("idle", flush=True)
    [answer] = llm.generate([[1, 2, 3]], Sampling(max_tokens=6, ignore_eos=True))
    print(len(answer.token_ids))
"""


@pytest.mark.slow
def test_ctrl_z_stops_the_process_once_after_the_step_and_the_answer_goes_on(tiny_model, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as out, subprocess.Popen([sys.executable, "-c", SCRIPT, tiny_model], stdout=out) as process:
        try:
            assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
            assert log.read_text().split() == ["step", "step", "step", "idle"]
            process.send_signal(signal.SIGCONT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert "6" in log.read_text().split()
