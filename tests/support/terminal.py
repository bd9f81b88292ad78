"""Runs `stoker` in a pseudo-terminal, and reads its screen through pyte, a terminal emulator."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios

import pyte

COLUMNS, ROWS = 80, 16
_TIMEOUT_SECONDS = 60  # reached only by a test that fails
# The terminal must be the controlling one for Ctrl-C to interrupt, and a background job's children ignore that signal.
_MAIN = """
import os, signal
os.login_tty(os.dup(0))
signal.signal(signal.SIGINT, signal.default_int_handler)
from stoker.cli import main
main()
"""


class Emulator:
    def __init__(self):
        self.screen, self.received = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000), b""
        self._stream = pyte.ByteStream(self.screen)

    def feed(self, data):
        self.received += data
        self._stream.feed(data)

    @property
    def text(self):
        """All that the user can see, scrolled away or not, without spaces at the ends of lines."""
        rows = [*self.screen.history.top, *(self.screen.buffer[row] for row in range(ROWS))]
        return "\n".join("".join(row[column].data for column in range(COLUMNS)).rstrip() for row in rows).rstrip()


class Terminal(Emulator):
    def __init__(self, *arguments):
        super().__init__()
        self._keyboard, device = pty.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self.screen.write_process_input = self.type  # it answers when asked where the cursor is
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _MAIN, *map(str, arguments)],
            env=inherited | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
            stdin=device,
            stdout=device,
            stderr=device,
        )
        os.close(device)

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def read(self):
        assert select.select([self._keyboard], [], [], _TIMEOUT_SECONDS)[0], f"Nothing more comes after:\n{self.text}"
        try:
            self.feed(os.read(self._keyboard, 1 << 16))
        except OSError:
            raise AssertionError(f"It has ended after:\n{self.text}") from None

    def wait_for(self, ending):
        """Reads until the screen's text ends in this."""
        while not self.text.endswith(ending):
            self.read()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
