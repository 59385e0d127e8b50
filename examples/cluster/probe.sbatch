#!/bin/sh
# Measures the links between the nodes, and names a slow one: sbatch [--nodelist=...] probe.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --time=5
#SBATCH --job-name=probe

srun scaleguard probe --output "probe-$SLURM_JOB_ID.json"
