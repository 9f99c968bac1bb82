"""Cuts time into short turns for two servers. Run as a module, it is spilltop kept to the first's.

Each of the monitor's threads rests on a timer. Here every timer is put off to the start of the next
such turn, so that all that the monitor does to the machine falls on the server that it watches.
Freezing it with signals would cost that server more than the monitor itself does.
"""

import threading
import time

TURN_S = 0.02
_HANDOVER_S = 0.001


def current() -> tuple[int, float]:
    """Whose turn it is, 0 or 1, and for how much longer."""
    number, past_s = divmod(time.monotonic(), TURN_S)
    return int(number) % 2, TURN_S - past_s


def _put_off(timeout_s: float) -> float:
    return timeout_s + -(time.monotonic() + timeout_s) % (2 * TURN_S) + _HANDOVER_S


if __name__ == "__main__":
    from spilltop.cli import main

    wait, sleep = threading.Event.wait, time.sleep
    threading.Event.wait = lambda event, timeout=None: wait(event, timeout and _put_off(timeout))
    time.sleep = lambda timeout_s: sleep(_put_off(timeout_s))
    raise SystemExit(main())
