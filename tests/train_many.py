"""Run under a launcher: trains each list of arguments in turn, to pay for starting the ranks once."""

import json
import sys

import seqloom

for arguments in json.loads(sys.argv[1]):
    seqloom.train(*arguments)
