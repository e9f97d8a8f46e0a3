"""Workers that share a session, each on a thread of its own."""

import threading
from concurrent.futures import Future

import optstep
from tests.support.polling import wait_until

TIMEOUT = 120
# With this rule, a step subtracts exactly the round's gradient.
UNIT_SGD = optstep.SGD(lr=1)


def run_in_thread(call, *args, **options):
    """Run `call` on a daemon thread, and return a future of its result."""
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def get_results(futures):
    return [future.result(TIMEOUT) for future in list(futures)]


class WorkerGroup:
    """A new session, with a handle for each of `names` and one more, `observer`, that is not a worker."""

    def __init__(self, client, session_id, aggregation, params=0.0, rule=UNIT_SGD, names="ab", **options):
        self.observer = client.create_session(session_id, params, rule, aggregation=aggregation, **options)
        self.workers = [client.session(session_id, worker=name) for name in names]

    def __iter__(self):
        return iter(self.workers)

    def get_push_count(self):
        return self.observer.info().round_pushes

    def get_version(self):
        return self.observer.info().version

    def start_push(self, call, *args, **options):
        """Start a push, and wait until the open round holds it."""
        push_count = self.get_push_count()
        future = run_in_thread(call, *args, **options)
        wait_until(lambda: future.done() or self.get_push_count() > push_count)
        assert not future.done(), future.result()
        return future

    def run_round(self, grads, weights=None, **options):
        """Step all workers concurrently, and return their results."""
        pushes = zip(self.workers, grads, weights or [1] * len(grads), strict=True)
        return get_results(
            run_in_thread(worker.step, grad, weight=weight, **options) for worker, grad, weight in pushes
        )
