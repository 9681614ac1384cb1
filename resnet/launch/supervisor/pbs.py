"""Run a job under PBS Professional, OpenPBS or Torque."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from resnet.errors import EXIT_RESUMABLE
from resnet.launch import shell
from resnet.launch.supervisor import layout
from resnet.launch.supervisor.batch_shell import say
from resnet.launch.supervisor.launchers import Launcher
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.scheduler import Scheduler, clock_seconds
from resnet.launch.supervisor.steps import Steps

_COPIED = {
    "-N": "Job_Name",
    "-A": "Account_Name",
    "-P": "project",
    "-M": "Mail_Users",
    "-m": "Mail_Points",
    "-p": "Priority",
}
# Our variables go over ssh's input, where no command line shows them, for `qsub -V` to pass on.
_OVER_SSH = """{ export -p && printf '%s\\n' "$1"; } | timeout 120 ssh -T -o BatchMode=yes -- "$2" bash -s"""


class Pbs(Scheduler):
    def __init__(self, steps: Steps, job_id: str) -> None:
        super().__init__(steps, job_id)
        self._find_commands()
        self._attributes = self._ask_qstat()
        if not self._attributes:
            say(
                "WARNING: qstat does not describe this job, so its CPUs and time limit are unknown and it can have no "
                "successor; put qstat on the PATH in config.sh, or set THREADS and JOB_SECONDS"
            )

    def launcher(self, uses_gpus: bool) -> Launcher:
        """The node file has a line for each rank (mpiprocs) or, under Torque, for each core (ppn)."""
        slots = self.read_hosts(self.settings["PBS_NODEFILE"])
        ranks = self.place_ranks(slots, self._gpus(slots) if uses_gpus else {}, sum(slots.values()))
        cpus = re.search(r"ncpus=([0-9]+)", self._attributes.get("Resource_List.select", ""))
        share = int(cpus[1]) // next(iter(ranks.values())) if cpus else layout.smallest_share(slots, ranks)
        return self.mpirun(ranks, self.settings.threads or share or 1, ("aprun", "mpiexec", "mpirun"))

    def seconds_left(self) -> int | None:
        limit = clock_seconds(self.settings["PBS_WALLTIME"] or self._attributes.get("Resource_List.walltime", ""))
        return limit and limit - int(self.settings["SECONDS"])

    def requeue(self, hosts: Sequence[str], without: Sequence[str]) -> End | None:
        """Only operators may qrerun, so submit a successor. PBS has no way to exclude a node."""
        if without or not (command := self._successor()):
            return None
        reply = self.shell.script(command)
        if reply.status and (login := self.settings["PBS_O_HOST"]):  # A site may take jobs from login nodes only.
            say(f"qsub failed on this node ({reply.output.strip()}); trying on {login}")
            reply = self.shell.script(_OVER_SSH, command, login)
        if reply.status:
            say(f"no successor could be submitted ({reply.output.strip()}); on a login node, run: {command}")
            return None
        successor = reply.output.strip().rpartition("\n")[2]
        return End(EXIT_RESUMABLE, f"job {successor} will go on from here", True)

    def _gpus(self, slots: Mapping[str, int]) -> dict[str, int]:
        if file := self.settings["PBS_GPUFILE"]:
            return self.pass_on_grant(slots, torque_gpus(self.shell.ask("cat", "--", file)))
        return layout.gpus_on(slots, gpus_by_host(self._attributes))

    def _find_commands(self) -> None:
        """`qsub -- SCRIPT` starts no login shell, so nothing has put the PBS commands on the PATH."""
        conf = self.shell.ask("cat", "--", self.settings["PBS_CONF_FILE"] or "/etc/pbs.conf")
        homes = [self.settings["PBS_EXEC"], *re.findall(r"^PBS_EXEC=(\S+)", conf, re.MULTILINE)]
        folders = [self.settings["PATH"], *(f"{home}/bin" for home in homes if home), self.settings["PBS_O_PATH"]]
        path = dict.fromkeys(filter(None, ":".join(folders).split(":")))
        self.shell.request("export", f"PATH={':'.join(path)}")

    def _ask_qstat(self) -> dict[str, str]:
        text = self.shell.ask("qstat", "-f", self.job_id).replace("\n\t", "")  # qstat folds long values.
        return dict(re.findall(r"^ *([\w.]+) = (.*)", text, re.MULTILINE))

    def _successor(self) -> str | None:
        """Return a line of bash that submits a job with this one's resources and snapshot."""
        attributes = self._attributes | self._ask_qstat()
        is_torque = "Resource_List.select" not in attributes
        names = ("nodes", "mem", "walltime") if is_torque else ("select", "place", "walltime", "filesystems")
        if f"Resource_List.{names[0]}" not in attributes:
            say("qstat does not tell this job's size, so it has no successor")
            return None
        options = [
            ("-W", "[" not in self.job_id and f"depend=afterany:{self.job_id}"),  # Nothing can depend on a subjob.
            # The queue that the user chose: the one that we run in may take jobs from a routing queue only.
            ("-q", self.settings["PBS_O_QUEUE"] or attributes.get("queue")),
            *((option, attributes.get(name)) for option, name in _COPIED.items()),
            *(("-l", f"{name}={value}") for name in names if (value := attributes.get(f"Resource_List.{name}"))),
        ]
        qsub = ["qsub", "-V", "-j", "oe", "-S", "/bin/bash", *(word for pair in options if pair[1] for word in pair)]
        code = self.steps.code
        script = f"RESNET_ROOT={shell.quote(code)} exec bash {shell.quote(code / 'scripts/runit_train_pbs.sh')}"
        # -V shows every variable to the scheduler, and the successor reads the secrets from their files.
        unset = f"unset {secrets} && " if (secrets := self.shell.variables().get("secret_names", "").strip()) else ""
        return f"{unset}cd {shell.quote(self.settings['PWD'])} && {shell.join(qsub)} <<<{shell.quote(script)}"


def torque_gpus(gpu_file: str) -> dict[str, list[str]]:
    """Read lines such as "node1-gpu0"."""
    gpus: dict[str, list[str]] = {}
    for host, index in dict.fromkeys(re.findall(r"^(\S+)-gpu([0-9]+)$", gpu_file, re.MULTILINE)):
        gpus.setdefault(host, []).append(index)
    return gpus


def gpus_by_host(attributes: Mapping[str, str]) -> dict[str, int]:
    """Read "n1/0*8+n2/0*8" and "(n1:ngpus=2)+(n2[0]:ngpus=1+n2[1]:ngpus=1)", which list the same chunks."""
    hosts = re.findall(r"(?:^|\+)([^/:+]+)", attributes.get("exec_host", ""))
    gpus: Counter[str] = Counter()
    for host, chunk in zip(hosts, attributes.get("exec_vnode", "").split(")+("), strict=False):
        gpus[host] += sum(map(int, re.findall(r":ngpus=([0-9]+)", chunk)))
    return gpus
