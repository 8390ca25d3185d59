#!/usr/bin/env bash
# Quantizes a mixture of experts with one type for the experts of its 17 most important layers, a smaller one
# for the other experts, and the stock Q4_K_M mix for the rest.
# Needs lim-imatrix and llama.cpp's llama-quantize on PATH, and a run made with --report.
# Settings: TOP layers, ranked BY a score of `lim-imatrix rank`, get type HIGH, and the others LOW.
set -euo pipefail

if (($# != 4)); then
  echo "usage: [TOP=17] [BY=ffn] [HIGH=q4_K] [LOW=q2_K] $0 MODEL.gguf IMATRIX REPORT.json OUTPUT.gguf" >&2
  exit 2
fi
model=$1 imatrix=$2 report=$3 output=$4

layers=$(lim-imatrix rank "$report" --by "${BY:-ffn}" --experts --top "${TOP:-17}" --regex)
echo "raising the experts of layers $layers" >&2

# The first rule that matches wins.
experts='ffn_(gate|up|gate_up|down)_exps\.weight$'
llama-quantize --imatrix "$imatrix" \
  --tensor-type "^blk\\.$layers\\.$experts=${HIGH:-q4_K}" \
  --tensor-type "^blk\\.[0-9]+\\.$experts=${LOW:-q2_K}" \
  "$model" "$output" Q4_K_M
