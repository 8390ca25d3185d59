"""Compare lim-imatrix with llama.cpp and transformers on converted random checkpoints.

Each row of models.toml becomes a `transformers` checkpoint, which llama.cpp's converter turns
into a GGUF file. lim-imatrix must then give that file llama-imatrix's entries and perplexity,
and the perplexity that `transformers` gives the checkpoint.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import checkpoint
import converter
import runs
import table

TOLERANCE = 1e-3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lim_imatrix", type=Path, help="the binary to check")
    parser.add_argument("llama_imatrix", type=Path, help="llama.cpp's binary")
    parser.add_argument("source", type=Path, help="the source of that llama.cpp")
    parser.add_argument("names", nargs="*", help="rows of models.toml (default: all)")
    parser.add_argument("--seed", type=int, default=1, help="for the weights")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    return parser.parse_intermixed_args()


def agrees(row: table.Row, folder: Path, arguments: argparse.Namespace) -> bool:
    """Print the row's errors, and say whether all are within the tolerance."""
    model = checkpoint.build(row, arguments.seed)
    checkpoint.save(model, row, folder / "checkpoint")
    file = folder / "model.gguf"
    architecture = converter.convert(arguments.source, folder / "checkpoint", file)

    ours = runs.lim_imatrix(arguments.lim_imatrix, file)
    theirs = runs.llama_imatrix(arguments.llama_imatrix, file)
    errors = [
        runs.worst_error(ours.entries, theirs.entries),
        abs(ours.perplexity / theirs.perplexity - 1),
        abs(ours.perplexity / checkpoint.perplexity(model) - 1),
    ]
    passes = all(error < TOLERANCE for error in errors)
    figures = [f"{error:.1e}" for error in errors]
    verdict = "agrees" if passes else "DIFFERS"
    print(row.name, architecture, *figures, verdict, sep="\t", flush=True)
    return passes


def main() -> None:
    arguments = parse_arguments()
    rows = table.read(arguments.names)
    columns = ["worst entry", "perplexity: llama.cpp", "transformers"]
    print("checkpoint", "architecture", *columns, sep="\t")
    passed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows:
            folder = (arguments.keep or Path(scratch)) / row.name
            try:
                passed += agrees(row, folder, arguments)
            except Exception as error:  # noqa: BLE001 (one row must not hide the others)
                print(row.name, f"FAILED: {error!r}", sep="\t", flush=True)
    print(f"{passed} of {len(rows)} agree")
    sys.exit(passed != len(rows))


if __name__ == "__main__":
    main()
