"""Makes clients/examples/data/definitions.tsv.gz from Debian's wordnet-base.

Usage: python tools/wordnet_definitions.py /usr/share/wordnet/data.noun OUTPUT
"""

import gzip
import hashlib
import sys
from pathlib import Path

# The numbers of WordNet's lexicographer files.
KINDS = {"05": "animal", "06": "artifact", "13": "food", "15": "location", "18": "person"}
ROWS_OF_EACH = 1000


def main(source: str, output: str) -> None:
    rows: dict[str, set[str]] = {kind: set() for kind in KINDS.values()}
    for line in Path(source).read_text().splitlines():
        fields, _, gloss = line.partition(" | ")
        if gloss and (kind := KINDS.get(fields.split()[1])):
            definition = gloss.partition('; "')[0].strip()  # Quoted examples follow it.
            rows[kind].add(f"{kind}\t{definition}\n")

    def scrambled(row: str) -> bytes:
        return hashlib.sha256(row.encode()).digest()

    kept = [row for each in rows.values() for row in sorted(each, key=scrambled)[:ROWS_OF_EACH]]
    kept.sort(key=lambda row: scrambled(row)[::-1])
    Path(output).write_bytes(gzip.compress("".join(kept).encode(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
