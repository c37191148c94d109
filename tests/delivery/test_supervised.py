"""A backend that queues, whose `close` takes long or never returns."""

import threading
import time

import unilog
from unilog.backends import Backend, Monitored, Resend, Supervised, Traits


class Queueing(Backend, Monitored, Supervised):
    traits = Traits(confirms_at_close=True)

    def model_post_init(self, context):
        self._queued = []
        self._stored = []
        self._count = 0
        self._abandoned = threading.Event()

    def open(self, run_info):
        self._queued.clear()

    def write(self, records):
        self._queued += [record.step for record in records if "train/x" in record.values]

    def close(self, status):
        self._stored += self._queued

    def progress(self):
        return self._count

    def abandon(self):
        self._abandoned.set()


def test_close_is_awaited_past_the_timeout_while_it_advances(warnings):
    class Slow(Queueing):
        def progress(self):
            return time.monotonic_ns()

        def close(self, status):
            time.sleep(0.6)
            super().close(status)

    with unilog.start(backend := Slow(), timeout=0.2) as run:
        run.log({"x": 1})
    assert backend._stored == [1] and not warnings()


def test_a_close_that_stands_still_is_abandoned_and_reported_once(warnings):
    class Stuck(Queueing):
        def close(self, status):
            self._abandoned.wait()
            raise ConnectionError("cut off")

    with unilog.start(backend := Stuck(), timeout=0.3) as run:
        run.log({"x": 1})
    assert backend._abandoned.is_set()
    (warning,) = warnings()
    assert "unilog sync" in warning


def test_what_was_queued_is_sent_again_after_resend():
    lost = threading.Event()

    class Forgetful(Queueing):
        def poll(self):
            if self._queued and not lost.is_set():
                self._queued.clear()
                lost.set()
                raise Resend("the queue is gone")

    with unilog.start(backend := Forgetful()) as run:
        run.log({"x": 1})
        run.flush()
        assert lost.wait(60)
        run.log({"x": 2})
    assert backend._stored == [1, 2]
