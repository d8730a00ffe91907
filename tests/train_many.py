"""Run under a launcher: trains each list of arguments in turn, to pay for starting the ranks once."""

import json
import sys
from contextlib import nullcontext

from stand_ins import gpu_stand_ins

import seqloom

with gpu_stand_ins() if "--stand-ins" in sys.argv else nullcontext():
    for arguments in json.loads(sys.argv[1]):
        seqloom.train(*arguments)
