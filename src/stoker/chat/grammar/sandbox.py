"""Runs a function in a child process, under limits on its time, memory and stack.

Native code that reads a client's schema or grammar can overflow its stack or take gigabytes, and a thread cannot be
stopped. So one small process, which imports neither torch nor transformers, holds what all calls need and forks for
each call. The time that counts is CPU time, so neither a busy machine nor a pause of the server makes a call fail.

Each process ends when its socket to the server closes. That cancels a call, and lets none outlive the server.
"""

import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

from stoker.errors import EngineError, StokerError

MEMORY_BYTES = 256 << 20  # on top of what the process holds before the call
STACK_BYTES = 4 << 20
STEP_SECONDS = 0.5  # of CPU time, for a block under `step_limit`


class LimitError(StokerError):
    """The call went over a limit. The message is a sentence without its subject, such as "needs more than..."."""


def pack(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Serializes a call for the sandbox. Equal arguments give equal bytes, so the result can be a cache key."""
    pickler = pickle.Pickler(packed := BytesIO())
    pickler.fast = True  # or the bytes would depend on which equal strings are the same object
    pickler.dump((function, arguments))
    return packed.getvalue()


@contextmanager
def step_limit() -> Iterator[None]:
    """Inside a call, ends the call if this block alone takes too long, however much time the whole call was given."""
    signal.setitimer(signal.ITIMER_VIRTUAL, STEP_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class Sandbox:
    """The server's handle on the child process, which starts at the first call and again if it has died."""

    def __init__(self, setup: Callable[[], bytes]) -> None:
        """`setup` packs a call that is made once, without limits. Its result is each later call's first argument."""
        self._setup = setup
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def run(self, call: bytes, seconds: float, cancellable: Future[Any] | None = None) -> Any:
        """Returns what the packed call returns, or raises its `StokerError`. Cancelling `cancellable` ends the call."""
        try:
            ours, theirs = socket.socketpair()
            with ours, ours.makefile("rb") as replies:
                with theirs:
                    self._fork_for(theirs)
                if cancellable:
                    cancellable.add_done_callback(lambda _: _hang_up(ours))
                ours.sendall(pickle.dumps((call, seconds)))
                result = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise EngineError(f"The process that checks grammars gave no answer ({error}). Try again.") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        if running := self._running:
            self._running = None
            process, control = running
            control.close()
            process.kill()
            process.wait()

    def _fork_for(self, connection: socket.socket) -> None:
        """Has the child process fork a supervisor for the call that will arrive on this connection."""
        with self._lock:
            if not self._running or self._running[0].poll() is not None:
                self.close()
                self._running = _start(self._setup())
            socket.send_fds(self._running[1], [b"."], [connection.fileno()])


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # the call has ended already
        connection.shutdown(socket.SHUT_RDWR)


def _start(setup: bytes) -> tuple[subprocess.Popen[bytes], socket.socket]:
    # With one arena, malloc reserves no address space beyond what it uses, so the limit on that is one on memory.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    ours, theirs = socket.socketpair()
    with theirs:  # a session of its own keeps the terminal's Ctrl-C from it
        process = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
        )
    ours.sendall(len(setup).to_bytes(8) + setup)
    return process, ours


def serve() -> None:
    """The main loop of the process that forks. Its standard input is a socket, on which each call's socket arrives."""
    control = socket.socket(fileno=0)
    size = int.from_bytes(control.recv(8, socket.MSG_WAITALL))
    function, arguments = pickle.loads(control.recv(size, socket.MSG_WAITALL))
    shared = function(*arguments)
    del arguments
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the forked processes
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _supervise(connection, shared)
                finally:
                    os._exit(0)


def _supervise(connection: socket.socket, shared: Any) -> None:
    """Forks the worker, kills it if the server hangs up, and answers in its place if it dies."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    call, seconds = pickle.load(connection.makefile("rb"))
    ended, held_by_worker = os.pipe()
    if (worker := os.fork()) == 0:
        _work(connection, shared, call, seconds)
    os.close(held_by_worker)
    watched = select.poll()
    for source in (connection, ended):
        watched.register(source, select.POLLIN)
    if ended not in dict(watched.poll()):
        os.kill(worker, signal.SIGKILL)
    if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
        connection.sendall(pickle.dumps(_cause_of_death(status, seconds)))


def _cause_of_death(status: int, seconds: float) -> Exception:
    match -status:
        case signal.SIGPROF:
            return LimitError(f"needs more than the limit of {seconds:g} s of CPU time")
        case signal.SIGVTALRM:
            return LimitError(f"needs more than the limit of {STEP_SECONDS:g} s of CPU time for one of its parts")
        case signal.SIGABRT:  # as Rust does when an allocation fails
            return LimitError(f"needs more than the limit of {MEMORY_BYTES >> 20} MiB of memory")
        case signal.SIGSEGV:
            return LimitError(f"is nested or chained too deeply for the limit of {STACK_BYTES >> 20} MiB of stack")
    return EngineError(f"The process that checks grammars ended with status {status}. Try again.")


def _work(connection: socket.socket, shared: Any, call: bytes, seconds: float) -> NoReturn:
    """Sets the limits and runs the call, on a thread because a thread's stack size can be chosen."""

    def answer() -> None:
        result = _outcome(shared, call, seconds)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(pickle.dumps(result))
        os._exit(0)

    os.dup2(1, 2)  # a message from Rust may quote the client's text, which must not reach the log
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # the server itself runs under a lower limit
        resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()
    os._exit(1)


def _outcome(shared: Any, call: bytes, seconds: float) -> Any:
    try:
        function, arguments = pickle.loads(call)
        return function(shared, *arguments)
    except MemoryError:
        return _cause_of_death(-signal.SIGABRT, seconds)
    except RecursionError:
        return _cause_of_death(-signal.SIGSEGV, seconds)
    except StokerError as error:
        return error
    except BaseException:  # a panic in Rust is no `Exception`
        return RuntimeError(f"In the process that checks grammars:\n{traceback.format_exc()}")
