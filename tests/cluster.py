"""A real two-node SLURM cluster, in namespaces of its own with no network but loopback."""

import os
import re
import shutil
import socket
import subprocess
import time

import psutil

AVAILABLE = os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "munged", "ip", "unshare", "nsenter"]))

# On its way to one of these a job passes through many brief states, such as SIGNALING.
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmctldLogFile={folder}/slurmctld.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
MpiDefault=none
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.2 Port=17002 CPUs=1
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""
# As process 1 of its namespace, this shell takes every daemon and job with it when it ends.
DAEMONS = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
touch started
wait
"""


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


class Cluster:
    def __init__(self, folder):
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=socket.gethostname().split(".")[0]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        self.folder = folder
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def __enter__(self):
        isolated = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", "bash", "-c", DAEMONS]
        with (self.folder / "daemons.log").open("w") as log:
            self.daemons = subprocess.Popen(isolated, cwd=self.folder, env=self.environment, stdout=log, stderr=log)
        try:
            wait_for((self.folder / "started").exists, 60)
            wait_for(lambda: self.run("sinfo", "-h", "-p", "main", "-o", "%D %T").stdout == "2 idle\n", 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.daemons.kill()
        self.daemons.wait()

    def run(self, *command, **options):
        inside = ["nsenter", f"--net=/proc/{self.daemons.pid}/ns/net", *map(str, command)]
        return subprocess.run(inside, env=self.environment, capture_output=True, text=True, timeout=300, **options)

    def show(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job).stdout))

    def wait(self, job, restarts=None):
        """Until the job ends, or runs again after `restarts`. A requeued job need not sit out its delay."""

        def there():
            fields = self.show(job)
            if fields["JobState"] == "PENDING" and fields["Reason"] == "BeginTime":
                time.sleep(2)  # a node refuses a job in the second in which it revoked the job's credential
                self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
            over = fields["JobState"] in ENDED
            return (over or (fields["JobState"], fields["Restarts"]) == ("RUNNING", str(restarts))) and fields

        return wait_for(there, 600)

    def ranks(self):
        processes = psutil.Process(self.daemons.pid).children(recursive=True)
        return [each for each in processes if (each.as_dict(["cmdline"])["cmdline"] or [])[2:4] == ["seqloom", "train"]]
