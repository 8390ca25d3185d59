#!/usr/bin/env bash
# Submits one calibration as a Slurm job array, and a job that merges the shards once all have succeeded.
#
#   slurm.sh MODEL TEXT FOLDER SHARDS [FLAGS of lim-imatrix...]
#
# The model, the text and the folder must be at the same paths on every node. FOLDER gets imatrix.dat and
# report.json. Choose the partition, time and memory with sbatch's variables, such as SBATCH_PARTITION, and the
# cores of a shard with CPUS. A shard stops GRACE seconds (120) before its time limit to write a checkpoint, and
# submitting again goes on from there.
set -euo pipefail

case ${1-} in
--as-shard)
    folder=$2 shards=$3 shard=$SLURM_ARRAY_TASK_ID
    shift 3
    [[ -e $folder/shard-$shard-of-$shards.done ]] && exit
    "$@" --shard "$shard/$shards" --resume --threads "${SLURM_CPUS_PER_TASK:-0}" \
        --output "$folder/shard-$shard.dat" --report "$folder/shard-$shard.json" &
    child=$!
    # Slurm kills all that is left when this script ends, so it must outlive the writing of the checkpoint.
    # Some signals go to the script alone, which passes them on.
    trap 'kill -TERM "$child" 2>/dev/null || true' HUP INT TERM USR1 USR2
    # A signal ends a wait early. The last one gives the program's exit code, and any but 0 ends the script.
    while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
    wait "$child"
    touch "$folder/shard-$shard-of-$shards.done"
    ;;
--as-merge)
    folder=$2 shards=$3 program=$4
    cd "$folder"
    imatrices=() reports=()
    for shard in $(seq "$shards"); do
        imatrices+=(--in-file "shard-$shard.dat")
        reports+=("shard-$shard.json")
    done
    "$program" "${imatrices[@]}" --output imatrix.dat
    "$program" merge-reports "${reports[@]}" --output report.json
    ;;
*)
    if (($# < 4)) || [[ ! $4 =~ ^[1-9][0-9]*$ ]]; then
        echo "usage: $0 MODEL TEXT FOLDER SHARDS [FLAGS...]" >&2
        exit 2
    fi
    program=$(realpath "$(command -v "${LIM_IMATRIX:-lim-imatrix}")")
    mkdir -p "$3"
    folder=$(realpath "$3") shards=$4
    job=("$program" --model "$1" --file "$2" "${@:5}")
    # A mistake shows now, not after hours in the queue.
    "${job[@]}" --shard "1/$shards" --output "$folder/shard-1.dat" --report "$folder/shard-1.json" \
        --resume --dry-run

    array=$(sbatch --parsable --job-name imatrix --array "1-$shards" --cpus-per-task "${CPUS:-16}" --requeue \
        --signal "B:TERM@${GRACE:-120}" --output "$folder/shard-%a.log" --open-mode append \
        "$0" --as-shard "$folder" "$shards" "${job[@]}")
    sbatch --job-name imatrix-merge --dependency "afterok:${array%%;*}" --kill-on-invalid-dep yes \
        --output "$folder/merge.log" "$0" --as-merge "$folder" "$shards" "$program"
    ;;
esac
