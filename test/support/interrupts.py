"""Ctrl-C in the middle of a call, on any system."""

import contextlib
import signal
import threading
import time


@contextlib.contextmanager
def ctrl_c_after(seconds, of_processor=False):
    """Raises KeyboardInterrupt in the block, after that much real or processor time."""
    if not hasattr(signal, "setitimer"):
        with _from_a_thread(seconds, time.process_time if of_processor else time.monotonic):
            yield
        return
    number = signal.SIGVTALRM if of_processor else signal.SIGALRM
    timer = signal.ITIMER_VIRTUAL if of_processor else signal.ITIMER_REAL
    previous = signal.signal(number, signal.default_int_handler)
    try:
        signal.setitimer(timer, seconds)
        yield
    finally:
        signal.setitimer(timer, 0)
        signal.signal(number, previous)


@contextlib.contextmanager
def _from_a_thread(seconds, clock):
    """As Windows does, which starts a thread for the console's event."""
    deadline, is_over = clock() + seconds, threading.Event()

    def press():
        while not is_over.wait(0.02):
            if clock() > deadline:
                return signal.raise_signal(signal.SIGINT)

    (thread := threading.Thread(target=press)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
