"""Textual's terminal driver, made to rest while no key comes and to outlive its terminal.

This is the one file that uses Textual's private names. The pin on Textual is set for them.
"""

import codecs
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver

_ESCAPE_WAIT_S = 0.05
_ESCAPE_WAITS = 6
"""After a key, the parser is asked this often whether a lone escape has timed out."""


def write(app: App[Any], codes: str) -> None:
    """Sends them to the terminal, past Textual's compositor."""
    if app._driver:
        app._driver.write(codes)


class Terminal(LinuxDriver):
    """SIGALRM makes it give up on a terminal that takes no more output."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # Textual draws on stderr, which may have been sent elsewhere.
        self._output = os.dup(sys.stdout.fileno())
        self._wake_reader, self._wake_writer = os.pipe()
        signal.signal(signal.SIGALRM, lambda *_: self._give_up())

    def write(self, data: str) -> None:
        unwritten = data.encode(errors="replace")
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._output, unwritten) :]
            except BlockingIOError:
                select.select([], [self._output], [])
            except OSError:
                self._hang_up()
                return

    def run_input_thread(self) -> None:
        """Textual's own wakes ten times a second, and spins once the terminal has gone."""
        parser = XTermParser()
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        waits_left = 0
        while True:
            timeout_s = _ESCAPE_WAIT_S if waits_left > 0 else None
            ready, _, _ = select.select([self.fileno, self._wake_reader], [], [], timeout_s)
            if self._wake_reader in ready:
                os.read(self._wake_reader, 64)
                return
            waits_left = _ESCAPE_WAITS if ready else waits_left - 1
            typed = self._read() if ready else b""
            if ready and not typed:
                self._hang_up()
                return
            text = decode(typed)
            for message in (*(parser.feed(text) if text else ()), *parser.tick()):
                self.process_message(message)

    def disable_input(self) -> None:
        if self._is_listening():
            os.write(self._wake_writer, b".")
        super().disable_input()

    def resume_application_mode(self) -> None:
        # SIGCONT also follows SIGSTOP, which gave no chance to suspend.
        if not self._is_listening():
            super().resume_application_mode()

    def _is_listening(self) -> bool:
        return self._key_thread is not None and self._key_thread.is_alive()

    def _read(self) -> bytes:
        with suppress(OSError):
            return os.read(self.fileno, 4096)
        return b""

    def _give_up(self) -> None:
        """Sends all further output nowhere, which also frees a write that is stuck."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, self._output, inheritable=False)
        os.close(nowhere)

    def _hang_up(self) -> None:
        self._loop.call_soon_threadsafe(self._app.exit, None, 128 + signal.SIGHUP)
