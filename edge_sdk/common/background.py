"""Run a loop on a thread, and bring its failure back to whoever owns it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack


class Background:
    """`resources` are released when the loop ends, however it ends."""

    def __init__(self, loop: Callable[[threading.Event], None], resources: ExitStack) -> None:
        self._stop, self._ended = threading.Event(), threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(loop, resources), daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> None:
        """Return when the loop has ended or the time is up; raise what the loop raised."""
        if threading.current_thread() is not self._thread:
            # Not `join`: once Ctrl-C has interrupted it, it takes a running thread for ended.
            self._ended.wait(timeout)
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def stop(self) -> None:
        self._stop.set()
        self.wait()

    def _run(self, loop: Callable[[threading.Event], None], resources: ExitStack) -> None:
        try:
            with resources:
                loop(self._stop)
        except Exception as error:
            self._failure = error
        finally:
            self._ended.set()
