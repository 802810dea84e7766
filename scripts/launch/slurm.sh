#!/usr/bin/env bash
# Queue a run on SLURM. Given --save, it saves before its time limit and is queued again.
#
#   slurm.sh [SBATCH_OPTIONS --] RECIPE [FLAGS]
#   slurm.sh --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 -- llama3-8b --save run
#
# CONTAINER_IMAGE runs it in a container, CONTAINER_RUNTIME is pyxis (the default) or apptainer,
# and CONTAINER_MOUNTS lists more folders, as in /data:/data,/models:/models.
set -euo pipefail
# shellcheck source=scripts/launch/common.sh
source "$(dirname "$0")/common.sh"
read_words "$@"
refuse_lone_colon srun
require_program sbatch "Run this on a login node of the cluster."

save='' previous=''
for word in "${train[@]}"; do
    [[ $previous != --save ]] || word=--save=$word
    [[ $word != --save=* ]] || save=${word#*=}
    previous=$word
done
if [[ $save ]]; then
    train+=(--auto-resume)
else
    echo "note: with no --save among the flags, this job will not be queued again." >&2
fi

step=("$python" "${train[@]}" --exit-signal-handler)
if [[ ${CONTAINER_IMAGE-} ]]; then
    folders=("$root" "$PWD")
    if [[ $save && $save != *://* ]]; then
        mkdir -p -- "$save" || refuse "--save: cannot make $save."
        folders+=("$(cd -- "$save" && pwd)")
    fi
    mounts=
    for folder in "${folders[@]}"; do
        [[ $folder != *[,:]* ]] || refuse "$folder cannot be mounted: it has a comma or a colon."
        [[ $mounts, == *",$folder:$folder,"* ]] || mounts+=,$folder:$folder
    done
    mounts=${mounts#,}${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    case ${CONTAINER_RUNTIME:-pyxis} in
    pyxis)
        step=("--container-image=$CONTAINER_IMAGE" "--container-mounts=$mounts"
            "--container-workdir=$PWD" "${step[@]}")
        ;;
    apptainer)
        gpus=--nv
        [[ -z ${APPTAINER_ROCM-} ]] || gpus=--rocm
        step=(apptainer exec "$gpus" --bind "$mounts" --pwd "$PWD" "$CONTAINER_IMAGE" "${step[@]}")
        ;;
    *) refuse "CONTAINER_RUNTIME is '$CONTAINER_RUNTIME', not pyxis or apptainer." ;;
    esac
else
    require_python
fi

exec sbatch ${options[@]+"${options[@]}"} "$root/scripts/launch/slurm_job.sh" "$save" "${step[@]}"
