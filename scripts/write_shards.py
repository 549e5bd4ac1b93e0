"""Write a dataset. Copy this file and replace `records` with your own data.

python scripts/write_shards.py OUTPUT    (a folder, or a URL such as s3://bucket/train)
"""

import sys
import sysconfig
from pathlib import Path

import numpy as np

import streambatch as sb


def records():
    """Yield dicts with the same fields. Here: the paragraphs of Python's standard library, with bytes for tokens."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for paragraph in file.read_bytes().split(b"\n\n"):
            if paragraph.strip():
                yield {"file": file.name, "tokens": np.frombuffer(paragraph, np.uint8).astype(np.int32)}


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with sb.ShardWriter(sys.argv[1]) as writer:
        writer.write_all(records())
    print(f"wrote {len(sb.Records(sys.argv[1])):,} records to {sys.argv[1]}")
