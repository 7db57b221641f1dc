import os
import sys

# Gloo's I/O thread spins while another thread holds a connection's lock. With more ranks than
# cores, it often wakes by preempting that very thread. Under this policy, which the ranks inherit,
# a thread that wakes preempts no other.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
