"""Kills a conversion at a chosen change to its storage."""

import itertools
import multiprocessing
import os
import signal

DISK = (os, ["replace", "unlink", "link", "rmdir", "utime"])


def killed_at(step, action, changes=DISK):
    """Run `action` in a child that is killed just before its nth change. False if it never got that far."""

    def child():
        steps = itertools.count()

        def deadly(function):
            def call(*args, **keywords):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **keywords)

            return call

        owner, names = changes
        for name in names:
            setattr(owner, name, deadly(getattr(owner, name)))
        action()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0
