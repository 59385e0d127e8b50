#!/bin/sh
# Runs a command beside a real SLURM cluster of two nodes, gpu07 and gpu08, on this machine: slurm.sh COMMAND...
# It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. The cluster has a network, mounts and
# process ids of its own, so it reaches nothing else and ends with the command.
set -eu

if [ "${1:-}" != --inside ]; then
    for program in slurmctld slurmd sbatch munged ip unshare; do
        command -v $program >/dev/null || {
            echo "$program is missing: apt-get install slurmctld slurmd slurm-client munge iproute2" >&2
            exit 1
        }
    done
    [ "$(id -u)" = 0 ] || { echo "slurmd starts tasks as their user, so this needs root" >&2; exit 1; }
    home=$(mktemp -d)
    trap 'rm -rf "$home"' EXIT
    unshare --net --mount --uts --pid --fork --kill-child --mount-proc "$0" --inside "$home" "$@"
    exit
fi
home=$2
shift 2

hostname login
ip link set lo up
# The resolver ignores 127.0.0.1 when it asks whether the machine has an IPv4 address.
ip address add 127.0.0.2/8 dev lo
printf '127.0.0.1 localhost login gpu07\n127.0.0.2 gpu08\n' >"$home/hosts"
mount --bind "$home/hosts" /etc/hosts

chmod 755 "$home"
mungekey --create --keyfile "$home/munge.key"
munged --force --key-file "$home/munge.key" --socket "$home/munge.socket" --pid-file "$home/munge.pid" \
    --log-file "$home/munge.log" --seed-file "$home/munge.seed"

# The nodes claim the cores and GPUs that the examples ask for. Plain devices stand for the GPUs.
mkdir "$home/state" "$home/gpu07" "$home/gpu08"
export SLURM_CONF="$home/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=scaleguard
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/%n.pid
SlurmctldLogFile=$home/slurmctld.log
SlurmdLogFile=$home/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=gpu07 NodeHostname=login NodeAddr=127.0.0.1 Port=17001 CPUs=16 Gres=gpu:2
NodeName=gpu08 NodeHostname=login NodeAddr=127.0.0.2 Port=17002 CPUs=16 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
END
printf 'Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n' >"$home/gres.conf"

slurmctld
slurmd -N gpu07
slurmd -N gpu08
waited=0
until [ "$(sinfo --noheader --states=idle --format=%D)" = 2 ]; do
    waited=$((waited + 1))
    [ $waited -lt 60 ] || { echo "The nodes did not come up:" >&2; tail "$home"/*.log >&2; exit 1; }
    sleep 0.5
done
"$@"
