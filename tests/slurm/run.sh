#!/usr/bin/env bash
# Run check_cluster.py against a real one-node Slurm, on the loopback of its own network namespace.
# It needs root and Debian's slurm-wlm, munge and iproute2, and touches no Slurm that is installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ "${1:-}" != --inside ]; then
    # With a PID namespace too, every daemon and job ends when this script does.
    exec unshare --net --pid --fork --kill-child --mount-proc "$PWD/tests/slurm/run.sh" --inside "$@"
fi
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves nothing while 127.0.0.1 is the only address

directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
chmod 755 "$directory"
mkdir "$directory/state" "$directory/spool"
mungekey --create --keyfile "$directory/munge.key"
munged --force --key-file "$directory/munge.key" --socket "$directory/munge.socket" \
    --pid-file "$directory/munge.pid" --log-file "$directory/munge.log" --seed-file "$directory/munge.seed"

export SLURM_CONF=$directory/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$directory/munge.socket
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
SlurmctldLogFile=$directory/slurmctld.log
SlurmdLogFile=$directory/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=usual Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
CONF
slurmctld
slurmd -N node
timeout 60 srun true && .venv/bin/pytest -q tests/slurm/check_cluster.py "$@" ||
    { tail -n 20 "$directory"/slurm*.log; exit 1; }
