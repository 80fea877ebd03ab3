"""Process-wide configuration, which the command line applies and an imported library must not."""

import functools
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

_is_fork_safe = False


def configure(video: bool = False) -> None:
    """Configure signals, threads, rendering and logging. Call it before torch and MuJoCo load."""
    global _is_fork_safe
    _is_fork_safe = sys.platform == "linux" and "torch" not in sys.modules
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C: save, and report
    # By default torch's idle threads spin, which slows a busy host.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        import mujoco
    except (ImportError, AttributeError, RuntimeError) as error:  # from its graphics libraries
        raise OSError(
            f"MuJoCo cannot load with MUJOCO_GL={os.environ.get('MUJOCO_GL')} ({error}); video "
            "with no screen needs EGL, such as Debian's libegl1"
        ) from error

    @functools.cache  # each message once, and no MUJOCO_LOG.TXT in the working directory
    def log_warning(message: str) -> None:
        if "settotalmass" not in message:  # about Gymnasium's HalfCheetah, not about the run
            logging.getLogger("mujoco").warning(message)

    mujoco.set_mju_user_warning(log_warning)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")


def is_fork_safe() -> bool:
    """Return whether torch was loaded after `configure`, so no caller has started its threads."""
    return _is_fork_safe


def call_in_parallel(functions: Sequence[Callable[[], None]]) -> None:
    """Call idempotent functions that only write files, in one forked process per core if safe."""

    def call_all(start: int, stride: int) -> None:
        for function in functions[start::stride]:
            function()

    def call_in_child(start: int) -> None:
        try:
            call_all(start, count)
        except BaseException:  # the parent repeats the calls, and so raises the error itself
            sys.exit(1)

    count = max(1, min(len(functions), len(os.sched_getaffinity(0)))) if _is_fork_safe else 1
    children = {
        start: multiprocessing.get_context("fork").Process(target=call_in_child, args=[start])
        for start in range(1, count)
    }
    for child in children.values():
        child.start()
    try:
        call_all(0, count)
    finally:
        for child in children.values():
            child.join()
    for start, child in children.items():
        if child.exitcode:
            call_all(start, count)
