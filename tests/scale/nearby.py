"""Shards in the test's own process, which are lost when a test says so.

With WAKELINE_TEST_SHARDS=3, every live run that a test makes in its own process has three, and
with WAKELINE_TEST_LOSSES=0.02 one call in fifty loses its shard.
"""

import pickle
from random import Random

from wakeline.analytic.runner import Runner
from wakeline.engine.live import LiveLoop
from wakeline.engine.shards import hosts
from wakeline.engine.shards.hosts import ShardLostError, Shards
from wakeline.engine.shards.shard import Shard


class NearbyHost:
    memory = 0

    def __init__(self, cluster):
        self._cluster, self.shard, self.name = cluster, Shard(), f"host {cluster.made}"
        cluster.made += 1

    def send(self, job, limit_s):
        import cloudpickle

        def carried(value):
            return pickle.loads(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))

        def reply():
            if self not in self._cluster.hosts:
                raise ShardLostError
            result = carried(carried(job)(self.shard))
            if self._cluster.loses():
                self._cluster.replace(self)
                raise ShardLostError
            return result, []

        return reply


class Nearby:
    def __init__(self, count, losses=0.0, seed=0):
        self.made, self.lost, self.troubles = 0, 0, {}
        self._losses, self._chance = losses, Random(seed)
        self.hosts = [NearbyHost(self) for _ in range(count)]

    def loses(self):
        return self._chance.random() < self._losses

    def replace(self, host):
        """With none, one or two, so that the number of shards changes."""
        self.lost += 1
        others = [each for each in self.hosts if each is not host]
        count = self._chance.choice([0, 1, 2] if 0 < len(others) < 4 else [1])
        self.hosts = [*others, *(NearbyHost(self) for _ in range(count))]


def use_shards(monkeypatch, cluster):
    """A scripted run takes each step for done, so one that lost a shard is taken again at once."""
    go_live, step = Runner.go_live, LiveLoop.step

    def on_shards(runner, *arguments, **named):
        return go_live(runner, *arguments, **{**named, "cluster": Shards(cluster)})

    def whole_step(loop, *arguments):
        while loop.waits_for_shards or (loop._shards and loop._shards.must_move):
            step(loop)
        is_busy = step(loop, *arguments)
        while loop.waits_for_shards:
            step(loop)
        return is_busy

    monkeypatch.setattr(hosts, "SETTLING_S", 0)
    monkeypatch.setattr(Runner, "go_live", on_shards)
    monkeypatch.setattr(LiveLoop, "step", whole_step)
