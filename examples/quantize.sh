#!/usr/bin/env bash
# From a BF16 model to a table for its card: calibrates, builds a stock mix and a recipe of the same size, refines
# both, and compares them on data that calibration has not seen. BPW=3,5 adds recipes of those bits per weight.
# CALIBRATION and EVALUATION are texts that end in .txt, or else data sets.
# Needs lim-imatrix and llama.cpp's llama-quantize on PATH. Further arguments go to the imatrix run and to `refine`.
set -euo pipefail

if (($# < 5)); then
  echo "usage: [BPW=3,5] $0 MODEL.gguf CALIBRATION EVALUATION MIX FOLDER [FLAG...]   (MIX: such as Q3_K_M)" >&2
  exit 2
fi
model=$1 calibration=$2 evaluation=$3 mix=$4 folder=$5
shift 5

# Calibration can take hours, so find what is missing first.
hash lim-imatrix llama-quantize
[[ -r $evaluation ]] || { echo "cannot read $evaluation" >&2; exit 1; }
mkdir -p -- "$folder"
imatrix=$folder/imatrix.gguf report=$folder/report.json stock=$folder/stock.gguf

flag_for() {
  if [[ $1 == *.txt ]]; then echo --file; else echo --dataset; fi
}
data=("$(flag_for "$calibration")" "$calibration" "$@")

lim-imatrix -m "$model" "${data[@]}" -o "$imatrix" --resume --sensitivity --report "$report" --html "$folder/report.html"

llama-quantize --imatrix "$imatrix" "$model" "$stock" "$mix"
files=("$stock")
ladder=$(lim-imatrix recipe "$report" --size "$stock" ${BPW:+--bpw "$BPW"} -o "$folder")
# Each row of the table ends with the label that suits the recipe, and the file of its rules.
while read -r label rules; do
  files+=("${rules%.txt}.gguf")
  llama-quantize --imatrix "$imatrix" --tensor-type-file "$rules" "$model" "${rules%.txt}.gguf" "$label"
done < <(sed -nE 's/^[-0-9. KMGTiB]+ (I?Q[0-9][A-Z0-9_]*) +/\1 /p' <<<"$ladder")

lim-imatrix refine -m "$model" "${data[@]}" --resume "${files[@]}" -o "$folder/refined"

lim-imatrix evaluate -m "$model" "$(flag_for "$evaluation")" "$evaluation" "$folder"/refined/*.gguf --against "$stock" \
  --markdown --svg "$folder/card.svg" --html "$folder/card.html" | tee "$folder/card.md"
