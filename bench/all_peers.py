"""`fuelcpu-bench`, with ONNX Runtime and ggml among its peers.

python bench/all_peers.py --against all
"""

import sys

from fuelcpu.bench._command import PEERS, run_with

if __name__ == "__main__":
    sys.exit(run_with(PEERS | {"onnxruntime": "onnxruntime_peer", "ggml": "ggml_peer"}, None))
