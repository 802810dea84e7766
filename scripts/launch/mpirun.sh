#!/usr/bin/env bash
# Train through Open MPI, with one process for each slot of a hostfile.
#
#   HOSTFILE=hosts mpirun.sh [MPIRUN_OPTIONS --] RECIPE [FLAGS]
#
# NODE_SETUP names a script that each process sources first, such as DTK's /opt/dtk/env.sh.
set -euo pipefail
# shellcheck source=scripts/launch/common.sh
source "$(dirname "$0")/common.sh"
read_words "$@"
refuse_lone_colon mpirun
require_program mpirun "Install Open MPI, or load its module."
[[ -f ${HOSTFILE-} && -r $HOSTFILE ]] ||
    refuse "HOSTFILE is '${HOSTFILE-}'. Set it to a file of lines such as: node1 slots=8"
! grep -q $'\r' -- "$HOSTFILE" || refuse "$HOSTFILE has Windows line ends, which mpirun refuses."

first_host=$(awk '{ sub(/#.*/, "") } NF { sub(/.*@/, "", $1); print $1; exit }' <"$HOSTFILE")
[[ $first_host ]] || refuse "$HOSTFILE names no host."
export MASTER_ADDR=${MASTER_ADDR:-$first_host}

# Other nodes get a fresh environment. These are the settings of Python, NVIDIA, ROCm and DTK.
while read -r name; do
    case $name in
    PATH | LD_LIBRARY_PATH | PYTHON* | MASTER_* | OMP_* | TORCH* | PYTORCH_* | GLOO_* | HF_* | \
        NCCL_* | CUDA_* | NVTE_* | UCX_* | RCCL_* | HIP_* | HSA_* | ROCM_* | ROCR_* | ROCBLAS_* | \
        HIPBLASLT_* | MIOPEN_* | GPU_MAX_HW_QUEUES | USE_FLUX_OVERLAP) options+=(-x "$name") ;;
    esac
done < <(compgen -e)

command=("$python" "${train[@]}")
if [[ ${NODE_SETUP-} ]]; then
    [[ -f $NODE_SETUP ]] || refuse "NODE_SETUP: $NODE_SETUP is not a file."
    # shellcheck disable=SC2016  # For the shell on the node to expand.
    set_up='words=("$@"); set --; source "$0" && exec "${words[@]}"'
    command=(bash -c "$set_up" "$NODE_SETUP" "${command[@]}")
else
    require_python
fi

# By default a process is tied to one core or socket, along with its data loaders.
export OMPI_MCA_hwloc_base_binding_policy=${OMPI_MCA_hwloc_base_binding_policy:-none}
export PRTE_MCA_hwloc_default_binding_policy=${PRTE_MCA_hwloc_default_binding_policy:-none}
exec mpirun --hostfile "$HOSTFILE" "${options[@]}" "${command[@]}"
