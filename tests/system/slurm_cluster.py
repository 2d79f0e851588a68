"""A real one-node Slurm cluster with accounting, and four GPUs declared on dummy devices."""

import getpass
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from daemons import daemon, free_ports, program, wait_for

NODE = "gpu01"
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random")


def _program(name):
    return program(name, "install-slurm")


@dataclass
class Cluster:
    folder: Path

    @property
    def environment(self):
        return {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, name, *arguments, check=True):
        done = subprocess.run(
            [_program(name), *map(str, arguments)],
            env=os.environ | self.environment,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def states(self, job):
        """Of its attempts, as accounting has them."""
        return self.run("sacct", "-nXDP", "-j", job, "-o", "State").splitlines()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _configure(folder, database_port, accounts_port, controller_port, node_port):
    # Slurm can bind only to every address or to that of the host's name, loopback on Debian.
    user = getpass.getuser()
    common = f"""
        AuthType=auth/munge
        AuthInfo=socket={folder}/munge.socket
        SlurmUser={user}
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
    """
    files = {
        "slurmdbd.conf": f"""{common}
            DbdHost=localhost
            DbdPort={accounts_port}
            PidFile={folder}/slurmdbd.pid
            StorageType=accounting_storage/mysql
            StorageHost=127.0.0.1
            StoragePort={database_port}
            StorageUser={user}
        """,
        "slurm.conf": f"""{common}
            ClusterName=testbed
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={controller_port}
            SlurmdPort={node_port}
            SlurmdUser={user}
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            StateSaveLocation={folder}/controller
            SlurmdSpoolDir={folder}/node
            SlurmdParameters=config_overrides
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            ReturnToService=2
            GresTypes=gpu
            AccountingStorageType=accounting_storage/slurmdbd
            AccountingStorageHost=127.0.0.1
            AccountingStoragePort={accounts_port}
            AccountingStoragePass={folder}/munge.socket
            AccountingStorageTRES=gres/gpu
            AccountingStoreFlags=job_comment
            FirstJobId=7000
            NodeName={NODE} NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:h100:4
            PartitionName=train Nodes={NODE} Default=YES
        """,
        "gres.conf": f"Name=gpu Type=h100 File={','.join(_DEVICES)}\n",
        "munge.key": secrets.token_hex(64),
    }
    for name, text in files.items():
        (folder / name).write_text("".join(line.strip() + "\n" for line in text.splitlines()))
        (folder / name).chmod(0o600)


@contextmanager
def slurm_cluster():
    for name in ("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "sacct"):
        _program(name)
    with ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        folder = Path(stack.enter_context(TemporaryDirectory()))
        cluster, ports = Cluster(folder), free_ports(4)
        _configure(folder, *ports)

        def start(name, *arguments):
            environment = os.environ | cluster.environment
            stack.enter_context(
                daemon([_program(name), *arguments], folder / f"{name}.log", environment)
            )

        files = ("key-file", "munge.key"), ("socket", "munge.socket"), ("pid-file", "munge.pid")
        files += (("seed-file", "munge.seed"),)
        start("munged", "--foreground", "--force", *(f"--{k}={folder / v}" for k, v in files))
        database = ["--no-defaults", f"--datadir={folder}/database", f"--user={getpass.getuser()}"]
        database += ["--innodb-flush-log-at-trx-commit=0", "--innodb-log-file-size=8M"]
        cluster.run("mariadb-install-db", *database, "--skip-test-db")
        listen = ["--bind-address=127.0.0.1", f"--port={ports[0]}", f"--socket={folder}/db.socket"]
        start("mariadbd", *database, *listen, "--skip-grant-tables")
        wait_for("MariaDB", lambda: _listens(ports[0]))
        start("slurmdbd", "-D")
        wait_for("slurmdbd", lambda: _listens(ports[1]))
        start("slurmctld", "-D")
        wait_for("slurmctld", lambda: _listens(ports[2]))
        start("slurmd", "-D", "-N", NODE)
        wait_for("the node", lambda: cluster.run("sinfo", "-h", "-o", "%T", check=False) == "idle")
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=train", check=False)
            wait_for("the jobs to stop", lambda: not cluster.run("squeue", "-h", check=False), 60)
