"""Writes the files of this folder with pyarrow and `datasets`. Run it here."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset

TEXTS = ["One, two.", 'A "second"\ntext.']


def call(**arguments: str) -> dict[str, Any]:
    function = {"name": "look", "arguments": arguments}
    return {
        "messages": [
            {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        ]
    }


def write(name: str, columns: dict[str, Any], **options: Any) -> None:
    pq.write_table(
        pa.table(columns), name, store_schema=False, write_statistics=False, **options
    )


write("lz4.parquet", {"text": TEXTS}, compression="lz4")
write("brotli.parquet", {"content": [TEXTS[0], None, TEXTS[1]]}, compression="brotli")
write(
    "bytes.parquet", {"text": pa.array([text.encode() for text in TEXTS], pa.binary())}
)
write("sole.parquet", {"id": ["a", "b"], "sentence": TEXTS, "label": [0, 1]})
write(
    "huge.parquet",
    {"text": ["word " * 20_000_000]},
    compression="zstd",
    use_dictionary=False,
)

calls = [call(city="Oslo"), call(ticker="X")]
Dataset.from_list(calls).to_json("filled.jsonl")
messages = pa.array([json.dumps(row["messages"][0]) for row in calls], pa.json_())
write("json.parquet", {"messages": pa.ListArray.from_arrays([0, 1, 2], messages)})
