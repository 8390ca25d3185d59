#!/usr/bin/env bash
# Quantizes with ik_llama.cpp, and gives the most important attention and FFN blocks a larger type than the others.
# Needs lim-imatrix and ik_llama.cpp's llama-quantize on PATH. SCORES is the imatrix again if lim-imatrix made it with
# --layer-similarity, or the saved output of such a run of either program, or a report.
# Settings: the TOP blocks of each kind get type HIGH, and the others LOW.
set -euo pipefail

if (($# != 4)); then
  echo "usage: [TOP=8] [HIGH=iq5_k] [LOW=iq3_k] $0 MODEL.gguf IMATRIX.dat SCORES OUTPUT.gguf" >&2
  exit 2
fi
model=$1 imatrix=$2 scores=$3 output=$4

rules=()
for half in attention ffn; do
  raised=$(lim-imatrix rank "$scores" --by $half --top "${TOP:-8}" --regex)
  ranked=$(lim-imatrix rank "$scores" --by $half --regex)
  echo "raising the $half of layers $raised" >&2
  tensors=${half/attention/attn}_
  # The first rule that matches wins. Layers that are not ranked keep the types of the stock mix.
  rules+=("^blk\\.$raised\\.$tensors=${HIGH:-iq5_k}" "^blk\\.$ranked\\.$tensors=${LOW:-iq3_k}")
done

llama-quantize --imatrix "$imatrix" --custom-q "$(IFS=,; echo "${rules[*]}")" "$model" "$output" IQ4_K
