"""Configuring and starting OpenSSH, Slurm and Ray on the two nodes."""

import os
import secrets
import shutil
from pathlib import Path

from cluster.nodes import DEBIAN, INSTALLED, NAMES, wait_until

RAY_PYTHON = INSTALLED / "python/bin/python"
# Seconds between Slurm's SIGTERM and its SIGKILL.
GRACE_TIME = 60


def start_ssh(nodes):
    etc = nodes.folder / "etc"
    for key in ("host_key", "user_key"):
        nodes.run(
            NAMES[0], DEBIAN / "usr/bin/ssh-keygen", "-t", "ed25519", "-N", "", "-f", etc / key
        )
    (etc / "known_hosts").write_text(f"* {(etc / 'host_key.pub').read_text()}")
    (etc / "ssh_config").write_text(
        f'IdentityFile "{etc}/user_key"\nIdentitiesOnly yes\nIdentityAgent none\n'
        f'UserKnownHostsFile "{etc}/known_hosts"\nBatchMode yes\n'
    )
    (etc / "sshd_config").write_text(
        f'HostKey "{etc}/host_key"\nAuthorizedKeysFile "{etc}/user_key.pub"\n'
        "AuthenticationMethods publickey\nStrictModes no\nPidFile none\n"
    )
    nodes.provide("ssh", "usr/bin/ssh", "-F", etc / "ssh_config")
    nodes.provide("sshd", "usr/sbin/sshd", "-D", "-e", "-f", etc / "sshd_config")
    for node in NAMES:
        nodes.start(node, "sshd").log.wait_for("Server listening", seconds=30)


def start_slurm(nodes):
    """Jobs in the partition `urgent` preempt those in `patient` and in `abrupt`."""
    folder, local, etc = nodes.folder, nodes.local, nodes.folder / "etc"
    (plugins,) = DEBIAN.glob("usr/lib/*/slurm-wlm")
    (folder / "state").mkdir()
    (etc / "munge.key").touch(0o600)
    (etc / "munge.key").write_bytes(secrets.token_bytes(128))
    (etc / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={NAMES[0]}
SlurmUser=root
PluginDir={plugins}
# A requeued job waits for its credential to expire, which by default takes two minutes.
AuthInfo=socket={local}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={local}/spool
SlurmctldPidFile={local}/slurmctld.pid
SlurmdPidFile={local}/slurmd.pid
SlurmdLogFile={folder}/logs/slurmd-%n.log
TmpFS={local}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={",".join(NAMES)} CPUs=2
PartitionName=patient Nodes=ALL PriorityTier=1 GraceTime={GRACE_TIME} Default=YES
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
""")
    # slurmd wants to know a version, though none of the plug-ins above uses cgroups.
    (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
    nodes.variables["SLURM_CONF"] = str(etc / "slurm.conf")
    for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"):
        nodes.provide(name, f"usr/bin/{name}")
    nodes.provide("munged", "usr/sbin/munged", "--foreground", "--force")
    nodes.provide("slurmctld", "usr/sbin/slurmctld-wlm", "-D")
    nodes.provide("slurmd", "usr/sbin/slurmd-wlm", "-D", "-d", DEBIAN / "usr/sbin/slurmstepd-wlm")
    files = [f"--{kind}-file={local}/munge.{kind}" for kind in ("pid", "seed", "log")]
    files += [f"--key-file={etc}/munge.key", f"--socket={local}/munge.socket"]
    for node in NAMES:
        (folder / node / "spool").mkdir()
        nodes.start(node, "munged", *files).log.wait_for("Created .* work thread", seconds=30)
    daemons = [nodes.start(NAMES[0], "slurmctld"), *(nodes.start(x, "slurmd") for x in NAMES)]
    wait_until(
        lambda: nodes.run(NAMES[0], "sinfo", "-h", "-o", "%t", check=False) == "idle",
        60,
        lambda: "\n".join(str(daemon.log) for daemon in daemons),
    )


def start_ray(nodes):
    """Returns the cluster's address."""
    # Even with its reports off, the head asks the clouds' metadata addresses where it is, unless
    # it finds this file.
    (nodes.folder / "home/ray_bootstrap_config.yaml").write_text("{}\n")
    nodes.variables.update(RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1")
    head, other = (host.address for host in nodes.hosts.values())
    address = nodes.variables["TEST_RAY_HEAD"] = f"{head}:6379"
    site = nodes.folder / "site"
    site.mkdir()
    shutil.copy(Path(__file__).with_name("ray_sitecustomize.py"), site / "sitecustomize.py")
    nodes.variables["PYTHONPATH"] += f"{os.pathsep}{site}"
    # The nodes share their home folder, and so the token that Ray writes there.
    nodes.run(NAMES[0], RAY_PYTHON.with_name("ray"), "get-auth-token", "--generate")
    start = [RAY_PYTHON.with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--num-cpus=4", "--num-gpus=0", "--object-store-memory=100000000"]
    as_head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={nodes.local}"]
    daemon = nodes.start(NAMES[0], *start, *as_head, f"--node-ip-address={head}")
    daemon.log.wait_for("Ray runtime started")
    as_worker = [f"--address={address}", f"--node-ip-address={other}"]
    daemon = nodes.start(NAMES[1], *start, *as_worker)
    daemon.log.wait_for("Ray runtime started")
    return address
