#!/bin/sh
# Adds ScaleGuard to an unchanged Lightning script: sbatch train.sbatch train.py [ARGUMENTS]
#
# The script needs Trainer(num_nodes=2, devices=2, strategy="ddp"), to match the next two lines.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --job-name=train

export SCALEGUARD=1
export SCALEGUARD_OUTPUT_DIR="$SLURM_SUBMIT_DIR/scaleguard_logs"
# Some versions of srun do not take the cores from sbatch, and leave each rank with one.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python "$@"
