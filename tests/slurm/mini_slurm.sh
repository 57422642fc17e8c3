#!/bin/bash
# Throw-away one-node SLURM (root, Debian 12 / SLURM 22.05) in a loopback-only network namespace.
# usage: mini_slurm.sh start DIR | exec DIR cmd... | stop DIR      (DIR: absolute and short)
set -euo pipefail
cmd=$1 D=$2; shift 2
export SLURM_CONF=$D/slurm.conf
inside() { nsenter --net=/proc/$(cat "$D/munged.pid")/ns/net "$@"; }
case $cmd in
start)
  mkdir -p "$D"/{state,spool}; chmod 755 "$D"
  [ -f "$D/munge.key" ] || mungekey -c -k "$D/munge.key"
  for i in 0 1; do [ -e "$D/gpu$i" ] || mknod "$D/gpu$i" c 1 3; done   # clones of /dev/null
  printf 'NodeName=n1 Name=gpu Type=%s File=%s\n' v100 "$D/gpu0" h100 "$D/gpu1" > "$D/gres.conf"
  cat > "$SLURM_CONF" <<CONF
ClusterName=mini
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$D/munge.sock,cred_expire=5
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MaxArraySize=4
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
MinJobAge=3600
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=64000 Gres=gpu:v100:1,gpu:h100:1
PartitionName=debug Nodes=n1 Default=YES MaxTime=INFINITE State=UP
PartitionName=scavenger Nodes=n1 PriorityTier=1 PreemptMode=CANCEL MaxTime=INFINITE State=UP
PartitionName=brief Nodes=n1 MaxTime=30 State=UP
PartitionName=urgent Nodes=n1 PriorityTier=10 MaxTime=INFINITE State=UP
CONF
  unshare --net sh -c "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec munged --socket=$D/munge.sock --key-file=$D/munge.key \
    --pid-file=$D/munged.pid --log-file=$D/munged.log --seed-file=$D/munged.seed"
  inside slurmctld; inside slurmd -N n1
  for _ in $(seq 300); do [ "$(inside sinfo -h -o %t)" = idle ] && exit 0; sleep .1; done; exit 1 ;;
exec) exec nsenter --net=/proc/$(cat "$D/munged.pid")/ns/net "$@" ;;
stop)
  inside scancel --user=root || true
  for _ in $(seq 200); do [ -z "$(inside squeue -h)" ] && break; sleep .2; done
  for daemons in "slurmd slurmctld" munged; do
    pids=$(for d in $daemons; do p=$(cat "$D/$d.pid"); [ "$(cat /proc/$p/comm)" != $d ] || echo "$p"; done)
    [ -z "$pids" ] || kill $pids
    for p in $pids; do  # a zombie has ended, however long its parent takes to notice
      for _ in $(seq 200); do grep -qs '^State:.[^Z]' /proc/$p/status || break; sleep .05; done
    done
  done ;;
esac
