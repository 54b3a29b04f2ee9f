"""Turns the signals that would kill the command into an exit, which unwinds and so removes its drafts."""

import signal
import sys

# These do not end a process, cannot be caught, or report a fault in native code, to which a handler in
# Python would only return.
_LEFT_ALONE = (
    *("SIGCHLD", "SIGCONT", "SIGURG", "SIGWINCH", "SIGINFO", "SIGKILL"),
    *("SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU"),
    *("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"),
)


class _Signalled(SystemExit):
    pass


def exit_on_signals() -> None:
    """Makes each fatal signal raise `SystemExit`. One that is ignored, as under `nohup`, stays ignored."""
    for number in signal.valid_signals() - {getattr(signal, name, None) for name in _LEFT_ALONE}:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _exit)


def _exit(number: int, _: object) -> None:
    handled = sys.exception()
    while handled is not None and not isinstance(handled, _Signalled):
        handled = handled.__context__
    if handled is None:  # A second signal must not cut short the cleanup after the first.
        raise _Signalled(128 + number)
