"""Runs every backward pass on one lasting thread that `threading` did not start, as autograd does for a GPU.

Like autograd's, the thread gets the caller's thread-local state of ATen, and none of Python's.
"""

import _thread
import ctypes
import queue
from concurrent.futures import Future
from pathlib import Path

import torch

ATEN = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
capture, restore = ATEN._ZN2at16ThreadLocalStateC1Ev, ATEN._ZN2at16ThreadLocalState19setThreadLocalStateERKS0_
jobs = queue.SimpleQueue()


def aten_state():
    capture(state := (ctypes.c_longdouble * 256)())
    return state


def work():
    own = aten_state()
    while True:
        state, run, done = jobs.get()
        restore(state)
        try:
            done.set_result(run())
        except BaseException as error:
            done.set_exception(error)
        restore(own)
        del state, run, done


class Engine(torch._C._ImperativeEngine):
    @torch._disable_dynamo(recursive=False)
    def run_backward(self, *arguments, **keywords):
        run = super().run_backward
        if _thread.get_ident() == THREAD or not torch._C._is_multithreading_enabled():
            return run(*arguments, **keywords)
        jobs.put((aten_state(), lambda: run(*arguments, **keywords), done := Future()))
        return done.result()


THREAD = _thread.start_new_thread(work, ())
torch.autograd.Variable._execution_engine = Engine()
