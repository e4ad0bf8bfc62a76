"""How attention lays out a thread's scratch, in floats."""

from partywall.engine.kernels.host import LANES, PANEL

MAX_HEAD_DIM = 256
MAX_QUERIES = 144  # the most query heads, over all rows, that a thread holds at once

SPAN = 128  # the keys that are taken at once
NARROW = max(LANES, PANEL // 2)  # the tile for heads smaller than a panel

ZEROS = 0  # a panel of them, from which sums start
KEYS = ZEROS + PANEL
VALUES = KEYS + SPAN * MAX_HEAD_DIM
SCORES = VALUES + SPAN * MAX_HEAD_DIM
QUERIES = SCORES + MAX_QUERIES * SPAN
STATES = QUERIES + MAX_QUERIES * MAX_HEAD_DIM

# A query's state is its running maximum, a vector of sums of weights, and its output.
PEAK, WEIGHT, OUTPUT = 0, LANES, 2 * LANES
# Three integers follow the maximum: the keys that the query sees, and where its bias for key 0 is, or -1.
FIRST_KEY, END_KEY, BIAS = 1, 2, 3
