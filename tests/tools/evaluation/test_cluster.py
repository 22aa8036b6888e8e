"""A Dask cluster that cannot do the work ends the command, with the cause."""

import pytest
from distributed import LocalCluster, Worker

from microtwin import MicrotwinError, evaluate
from microtwin.tools.common import cluster as module
from support.cli import microtwin
from support.digits import INT8, TEST_SET


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(module, "_LOOK_EVERY_SECONDS", 0.1)
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **settings) as found:
        yield found


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"microtwin": None}, "and no microtwin, but this computer"),
        ({"microtwin": "0.1.0"}, "and microtwin 0.1.0, but"),
        ({"python": "3.9.1.final.0"}, "has Python 3.9 and"),
    ],
)
def test_a_worker_with_other_software(cluster, change, message):
    (worker,) = cluster.workers.values()

    def versions(packages=None):
        found = Worker.versions(worker, packages)
        return found | {"packages": found["packages"] | change}

    worker.handlers["versions"] = versions
    result = microtwin("eval", INT8, TEST_SET, "--scheduler", cluster.scheduler_address)
    assert (result.status, message in result.err, "the worker" in result.err) == (2, True, True)


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_a_cluster_that_dies_under_way(cluster, lost):
    def progress(done, total):
        if done == 256:
            cluster.close() if lost == "scheduler" else cluster.sync(cluster.workers[0].close)

    x = [[0.5] * 64] * 5000
    message = "lost all its workers" if lost == "workers" else "has gone"
    with pytest.raises(MicrotwinError, match=message):
        evaluate(INT8, x, scheduler=cluster.scheduler_address, progress=progress)
