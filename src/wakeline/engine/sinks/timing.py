"""How long delivery waits, in seconds, besides `retry.OUTPUTS`. docs/delivery.md states these."""

# An output that has taken nothing for this long is stuck.
PATIENCE = 60.0
# How often an idle output hears the time, and looks for rows that another process queued: at
# first, and once it has had none for a while.
IDLE, AT_REST = 1.0, 3.0
# How long the next step leaves to outputs that were idle, unless they are done sooner.
HEAD_START = 0.003

# What a failing output gets at the end of a run, counted from when it last took a row.
AT_STOP = 3.0
AT_END = 15.0
AT_END_OF_BATCH = 60.0
# The longest back-off then.
RETRY_AT_END = 1.0
