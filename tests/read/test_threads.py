import threading

import streambatch as sb
from streambatch.read.needs import LoadPlanner
from streambatch.read.threads import ReadingThreads
from streambatch.sources.subset import Subsets


def test_the_collector_may_close_a_forgotten_pass_on_a_busy_thread(data):
    threads = ReadingThreads(LoadPlanner(Subsets([sb.Records(data).subset]), 10**6, False, False), 1, skip=False)

    def collect_while_requesting():
        with threads._lock:
            threads.close()

    thread = threading.Thread(target=collect_while_requesting, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
