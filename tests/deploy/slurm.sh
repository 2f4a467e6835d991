#!/usr/bin/env bash
# Start Slurm on two nodes in the working folder, then run a command on the first.
# Call it in new network, mount, host name and process namespaces, with which everything ends.
set -euo pipefail

cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=one
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
MailProg=/bin/true
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
NodeName=one,two CPUs=2 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
END
# Slurm hands out this file as a GPU. Ray finds none, so the ranks are CPU workers.
echo "Name=gpu File=/dev/null" >gres.conf
export SLURM_CONF=$PWD/slurm.conf GLOO_SOCKET_IFNAME=eth0 HOME=$PWD

printf '127.0.0.1 localhost\n10.77.0.1 one\n10.77.0.2 two\n' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs none /run
hostname one
ip netns add two
ip link add eth0 type veth peer name eth0 netns two
printf 'link set lo up\nlink set eth0 up\naddr add 10.77.0.1/24 dev eth0\n' | ip -batch -
printf 'link set lo up\nlink set eth0 up\naddr add 10.77.0.2/24 dev eth0\n' | ip -n two -batch -

mkdir state spool-one spool-two
slurmctld -D &>slurmctld.log &
slurmd -D &>one.log &
nsenter --net=/run/netns/two unshare --uts sh -c 'hostname two && exec slurmd -D' &>two.log &
until [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]]; do
    ((SECONDS < 60))
    sleep 0.5
done
"$@"
