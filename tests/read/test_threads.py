import threading

import pytest

import streambatch as sb
from streambatch.read.load_planner import LoadPlanner
from streambatch.read.threads import ReadingThreads
from streambatch.sources.subset import Subsets
from streambatch.storage import system


def test_the_collector_may_close_a_forgotten_pass_on_a_busy_thread(data):
    threads = ReadingThreads(LoadPlanner(Subsets([sb.Records(data).subset]), 10**6, False, False), 1, skip=False)

    def collect_while_requesting():
        with threads._lock:
            threads.close()

    thread = threading.Thread(target=collect_while_requesting, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_cold_disk_is_asked_for_all_blocks_of_a_job_at_once(tmp_path, monkeypatch, in_memory):
    with sb.ShardWriter(tmp_path, compression=None) as writer:
        writer.write_all({"x": bytes(40_000)} for _ in range(20))
    stream, asked = sb.BatchStream(tmp_path, 4), []
    monkeypatch.setattr(system, "is_in_memory", lambda descriptor, start: in_memory)
    monkeypatch.setattr(system, "read_soon", lambda descriptor, start, stop: asked.append(stop - start))
    assert len(list(stream)) == 5
    assert sum(asked) == 0 if in_memory else sum(asked) > 20 * 40_000
