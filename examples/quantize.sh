#!/usr/bin/env bash
# From a BF16 model to an evaluated quant: calibrates, builds a stock mix and a recipe of the same size, refines
# both, and compares all four on a text that calibration has not seen.
# Needs lim-imatrix and llama.cpp's llama-quantize on PATH. Further arguments go to the imatrix run.
set -euo pipefail

if (($# < 5)); then
  echo "usage: $0 MODEL.gguf CALIBRATION.txt EVALUATION.txt MIX FOLDER [FLAG...]   (MIX: such as Q3_K_M)" >&2
  exit 2
fi
model=$1 calibration=$2 evaluation=$3 mix=$4 folder=$5
shift 5

# Calibration can take hours, so find what is missing first.
hash lim-imatrix llama-quantize
[[ -r $evaluation ]] || { echo "cannot read $evaluation" >&2; exit 1; }
mkdir -p -- "$folder"
imatrix=$folder/imatrix.gguf report=$folder/report.json rules=$folder/recipe.txt

lim-imatrix -m "$model" -f "$calibration" -o "$imatrix" --resume \
  --sensitivity --report "$report" --html "$folder/report.html" "$@"

llama-quantize --imatrix "$imatrix" "$model" "$folder/stock.gguf" "$mix"

size=$(wc -c <"$folder/stock.gguf")
lim-imatrix recipe "$report" --size $((size)) >"$rules"
# The rules choose every type, so here the mix only labels the file.
llama-quantize --imatrix "$imatrix" --tensor-type-file "$rules" "$model" "$folder/recipe.gguf" "$mix"

lim-imatrix refine -m "$model" -f "$calibration" --resume "$folder"/{stock,recipe}.gguf -o "$folder/refined"

lim-imatrix evaluate -m "$model" -f "$evaluation" "$folder"/{,refined/}{stock,recipe}.gguf
