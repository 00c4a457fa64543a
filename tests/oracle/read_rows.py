"""Print the rows that datatrove and OLMo-core read: read_rows.py DS_FOLDER FLAT_FILE ROW_TOKENS"""

import json
import sys
from unittest.mock import MagicMock

# These bring a process pool and the clients of every cloud, which a local file does not need.
sys.modules["bettermap"] = MagicMock()
for name in "", ".schemes", ".schemes.s3", ".schemes.scheme_client", ".common":
    sys.modules[f"cached_path{name}"] = MagicMock()

import numpy as np  # noqa: E402
from datatrove.utils.dataset import DatatroveFolderDataset  # noqa: E402
from olmo_core.data import NumpyFSLDataset  # noqa: E402

folder, flat, width = *sys.argv[1:3], int(sys.argv[3])
nanotron = DatatroveFolderDataset(folder, width - 1, token_size=2, return_positions=True)
olmo = NumpyFSLDataset(
    flat, sequence_length=width, pad_token_id=0, eos_token_id=0, vocab_size=48001, dtype=np.uint16
)
found = {"datatrove": nanotron, "olmo": olmo}
rows = {
    name: [data[n]["input_ids"].tolist() for n in range(len(data))] for name, data in found.items()
}
positions = [nanotron[n]["positions"].tolist() for n in range(len(nanotron))]
print(json.dumps(rows | {"positions": positions}))
