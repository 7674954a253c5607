"""Follow a log in a test, until the follower has read all that there is."""

import threading


class AtTheEnd(threading.Event):
    """A follower waits on its event only when it has found nothing new."""

    def __init__(self, *steps):
        super().__init__()
        self._steps = list(steps)

    def wait(self, timeout=None):
        if self._steps:
            self._steps.pop(0)()
        else:
            self.set()


def watched(device, log, *steps, learn=False):
    """The findings. Each step is called when the follower has caught up."""
    return list(device.watch(log, AtTheEnd(*steps), learn=learn))


def append(log, made):
    with log.open("a") as file:
        file.writelines(each.tsv() for each in made)
