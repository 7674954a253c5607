import signal
import threading
import time
from contextlib import ExitStack

import pytest

from edge_sdk.common.background import Background


def test_stop_waits_for_the_work_in_hand_after_an_interrupted_wait():
    def loop(stop):
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        stop.wait()
        time.sleep(0.2)

    released, resources = [], ExitStack()
    resources.callback(released.append, True)
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    background = Background(loop, resources)
    with pytest.raises(KeyboardInterrupt):
        background.wait()
    signal.signal(signal.SIGUSR1, usual)
    background.stop()
    assert released


def test_the_loops_failure_reaches_its_owner_once():
    def loop(stop):
        raise OSError("the disk is full")

    background = Background(loop, ExitStack())
    with pytest.raises(OSError, match="the disk is full"):
        background.wait()
    background.stop()
