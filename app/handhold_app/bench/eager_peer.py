"""The paper's network in eager PyTorch. Its argument, if any, is an imported bundle.

For each path on its standard input it prints the seconds that the network took.
"""

import sys
from pathlib import Path

from handhold.bundle.manifest import Bundle
from handhold_app.bench.paper import eager, network_of, untrained_network

if __name__ == "__main__":
    run = eager(network_of(Bundle.open(Path(sys.argv[1]))) if sys.argv[1:] else untrained_network(), "cpu")
    for line in sys.stdin:
        print(run(Path(line.rstrip("\n"))), flush=True)
