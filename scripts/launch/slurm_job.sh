#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh SAVE_FOLDER SRUN_WORDS.
# SLURM runs a copy of it from elsewhere, so it sources nothing.
#SBATCH --job-name=megatron-ext
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
if [[ $# -lt 2 || -z ${SLURM_JOB_ID-} ]]; then
    echo "error: this is the batch script of slurm.sh. Run that instead." >&2
    exit 2
fi
save=$1
shift

saved_step() {
    local step
    step=$(cat -- "$save/latest_checkpointed_iteration.txt" 2>/dev/null) || true
    if [[ $save && $step =~ ^[0-9]+$ ]]; then echo "$((10#$step))"; else echo 0; fi
}
first_step=$(saved_step)

# Some releases of srun do not take this from the job.
[[ -z ${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# scancel reaches the tasks alone. Sent to srun, SIGTERM would have it kill them.
warned=
trap 'warned=yes interrupted=yes; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
srun --kill-on-bad-exit=1 "$@" &
srun=$!
interrupted=yes
while [[ $interrupted ]]; do
    interrupted='' status=0
    wait "$srun" || status=$?
done

# Each round must end cleanly and further on than it began, so the rounds come to an end.
if [[ $warned ]]; then
    last_step=$(saved_step)
    if ((status == 0 && last_step > first_step)); then
        echo "Saved step $last_step. Queueing job $SLURM_JOB_ID again."
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "Not queued again: exit code $status, saved step $first_step to $last_step." >&2
    fi
fi
exit "$status"
