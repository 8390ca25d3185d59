#!/usr/bin/env bash
# Quantizes a mixture of experts with one type for the experts of its 17 most important layers, a smaller one
# for the other experts, and the stock Q4_K_M mix for the rest.
# Needs lim-imatrix and llama.cpp's llama-quantize on PATH. SCORES is a report, or the imatrix again if it was made
# with --layer-similarity.
# Settings: TOP layers, ranked BY a score of `lim-imatrix rank`, get type HIGH, and the others LOW.
set -euo pipefail

if (($# != 4)); then
  echo "usage: [TOP=17] [BY=ffn] [HIGH=q4_K] [LOW=q2_K] $0 MODEL.gguf IMATRIX SCORES OUTPUT.gguf" >&2
  exit 2
fi
model=$1 imatrix=$2 scores=$3 output=$4

raised=$(lim-imatrix rank "$scores" --by "${BY:-ffn}" --experts --top "${TOP:-17}" --regex)
# A prediction layer is not ranked, and keeps the stock type. It may lack the entries that the lowest types need.
ranked=$(lim-imatrix rank "$scores" --by first-layers --experts --regex)
echo "raising the experts of layers $raised" >&2

# The first rule that matches wins.
experts='ffn_(gate|up|gate_up|down)_exps\.weight$'
llama-quantize --imatrix "$imatrix" \
  --tensor-type "^blk\\.$raised\\.$experts=${HIGH:-q4_K}" \
  --tensor-type "^blk\\.$ranked\\.$experts=${LOW:-q2_K}" \
  "$model" "$output" Q4_K_M
