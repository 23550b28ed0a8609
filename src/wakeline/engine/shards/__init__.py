"""A live analytic whose tracks are split over *shards* in other processes.

The *coordinator* runs the live loop as ever, with the feeds' logs, the journal and the one commit.
Only its keyed runners are elsewhere. So a shard has nothing that the last commit lacks, but for
the batch in hand, and one that is lost costs no row.

runner.py     stands in for a keyed runner on the coordinator; start here
shard.py      what runs on a worker
numbering.py  puts the shards' results in the order of one runner's
hosts.py      the processes that have the shards, and when to change them

`engine/cluster/actors.py` makes such processes of Dask's workers.
"""
