"""Run a job under Slurm."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from resnet.errors import EXIT_RESUMABLE, UserError
from resnet.files import retrying
from resnet.launch.supervisor import layout
from resnet.launch.supervisor.batch_shell import say
from resnet.launch.supervisor.launchers import Launcher, Mpirun
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.scheduler import Scheduler, clock_seconds
from resnet.launch.supervisor.steps import Steps

_PRINT_LIBRARY = "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(MPI.Get_library_version())"
_PLUGINS = {"open mpi": "pmix", "cray mpich": "default", "mpi": "pmi2", "mvapich": "pmi2"}  # The first match wins.
# srun would take these requests as its own. They are sbatch's, or those of an interactive job in which sbatch ran,
# and would clash with our layout or hide a rank's neighbours from NCCL.
_NOT_FOR_STEPS = re.compile(r"SLURM_(NTASKS.*|NPROCS|CPUS_PER_GPU|GPUS(_PER_.*)?|(GPU|TRES)_BIND|TRES_PER_TASK)")


@dataclass(frozen=True, kw_only=True)
class Srun(Launcher):
    cpus: int  # Each rank has so many. It is 0 if there are more ranks than CPUs.
    plugin: str
    arguments: Sequence[str] = ()  # These come from LAUNCHER_ARGS.

    patience = 30  # A step whose srun is killed stays on the nodes, in the way of the next.

    @property
    def name(self) -> str:
        return f"srun --mpi={self.plugin}"

    @property
    def may_be_open_mpi(self) -> bool:
        return self.plugin != "pmi2"

    def command(self, per_node: bool, exports: Sequence[str]) -> list[str]:
        # Since Slurm 22.05, srun does not inherit --cpus-per-task.
        srun = ["srun", "--label", "--kill-on-bad-exit=1", f"--cpus-per-task={self.cpus or 1}"]
        nodes, counts = len(self.layout), set(self.layout.values())
        if per_node:
            return [*srun, f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--mpi=none"]
        srun += [f"--ntasks={sum(self.layout.values())}", *([] if self.cpus else ["--overcommit"])]
        if len(counts) == 1:
            srun += [f"--nodes={nodes}", f"--ntasks-per-node={counts.pop()}"]
        else:
            each_rank = ",".join(host for host, count in self.layout.items() for _ in range(count))
            srun += ["--distribution=arbitrary", f"--nodelist={each_rank}"]
        return [*srun, *([] if self.plugin == "default" else [f"--mpi={self.plugin}"]), *self.arguments]


@dataclass(frozen=True)
class Grant:
    """Slurm's controller says that a job holds this. The SLURM_* variables may be guesses, or another job's."""

    tasks: int
    cpus_per_task: int
    gpus: Mapping[str, int]  # Each node of a list such as "n[1-2]" has so many.
    asked_per_node: int = 0  # These GPUs were asked for by --gres or --gpus-per-node.
    asked_in_all: int = 0  # These were asked for by --gpus.
    other_gres: str = ""  # This was asked for on each node. It looks like "nic:1".

    @classmethod
    def of(cls, details: str) -> "Grant":
        """Read `scontrol --details show job`, which has lines such as "Nodes=n[1-2] ... GRES=gpu:a100:2(IDX:0-1)"."""
        size = re.search(r"^ *NumNodes=.* NumTasks=([0-9]*)\S* CPUs/Task=([0-9]*)", details, re.MULTILINE)
        if not size:
            reason = details.strip().partition("\n")[0]
            raise UserError(f"scontrol does not describe this job ({reason}); submit it again once Slurm answers")
        lines = re.findall(r"^ *Nodes=(\S+) .*\bGRES=(\S+)", details, re.MULTILINE)
        count = re.compile(r"(?:^|,)gpu:(?:[^:(,]+:)?([0-9]+)\(")
        gpus = {nodes: sum(map(int, count.findall(gres))) for nodes, gres in lines}
        (per_node, others), (in_all, _) = _request(details, "TresPerNode"), _request(details, "TresPerJob")
        return cls(int(size[1] or 1), int(size[2] or 1), gpus, per_node, in_all, others)

    def step_variables(self, gpus: Sequence[int]) -> list[str]:
        """Return variables that give a step all the GPUs of its nodes. Unlike flags, they reach the srun in mpirun.

        A step that names no GPUs inherits the job's request, but --exclusive grants more than was asked for.
        Slurm 22.05 lets a step exceed that request only if it is put the other way: for each node, or in all.
        """
        if set(gpus) <= {self.asked_per_node} or sum(gpus) == self.asked_in_all:
            return []
        is_per_node = len(set(gpus)) == 1 and not self.asked_per_node
        request = f"SLURM_GPUS_PER_NODE={gpus[0]}" if is_per_node else f"SLURM_GPUS={sum(gpus)}"
        # Naming GPUs would drop the rest.
        return [request, *([f"SLURM_GRES={self.other_gres}"] if self.other_gres else [])]


class _Refused(Exception):
    pass


class Slurm(Scheduler):
    def __init__(self, steps: Steps, job_id: str) -> None:
        # One task of an array has the id of the array itself, which would address all its tasks.
        array, task = steps.settings["SLURM_ARRAY_JOB_ID"], steps.settings["SLURM_ARRAY_TASK_ID"]
        super().__init__(steps, f"{array}_{task}" if array and task else job_id)

    def launcher(self, uses_gpus: bool) -> Launcher:
        hosts = self._hostnames(self.settings["SLURM_JOB_NODELIST"])
        if not hosts:
            raise UserError("scontrol does not list this job's nodes; put Slurm's commands on the PATH in config.sh")
        grant = Grant.of(self.shell.run("scontrol", "--details", "show", "job", self.job_id).output)
        gpus = {host: count for nodes, count in grant.gpus.items() if count for host in self._hostnames(nodes)}
        ranks = self._place(hosts, layout.gpus_on(hosts, gpus) if uses_gpus else {}, grant.tasks)
        cpus = dict(zip(hosts, each_node(self.settings["SLURM_JOB_CPUS_PER_NODE"]), strict=True))
        share = layout.smallest_share(cpus, ranks)
        if grant.cpus_per_task > 1 and grant.tasks <= sum(ranks.values()):  # Fewer ranks share the CPUs.
            share = min(share, grant.cpus_per_task)
        if share <= 1:
            say("each rank has one CPU; for more, give sbatch --exclusive, --cpus-per-gpu or --cpus-per-task")
        self._prepare_for_steps(share or 1, bool(gpus))
        self.hosts_know_their_gpus = len(gpus) == len(hosts)
        launcher = self._choose_launcher(ranks, share)
        if self.hosts_know_their_gpus:
            if isinstance(launcher, Mpirun) and launcher.kind == "openmpi":  # mpirun starts no step on its own node.
                gpus.pop(self.settings["SLURMD_NODENAME"], None)
            if variables := grant.step_variables(list(gpus.values())):
                self.shell.request("export", *variables)
        return launcher

    def seconds_left(self) -> int | None:
        return clock_seconds(self._field("%L"))

    def is_cancelled(self) -> bool:
        """scancel, preemption and the time limit all arrive as TERM. Slurm requeues a preempted job by itself."""
        if self._field("%r") == "TimeLimit":
            return False
        return self.is_ending() or self._field("%T") in ("COMPLETING", "CANCELLED")

    def requeue(self, hosts: Sequence[str], without: Sequence[str]) -> End | None:
        excluded = ",".join(filter(None, [self._field("%x"), *without]))
        if without and not self._can_run_without(excluded, len(hosts)):
            return None
        try:
            retrying((2, 4), lambda error: isinstance(error, _Refused))(self._ask_to_requeue)
        except _Refused as refusal:
            say(f"Slurm refused to requeue this job: {refusal}")
            return None
        if without:  # Only a pending job takes new exclusions.
            self.shell.run("scontrol", "update", f"JobId={self.job_id}", f"ExcNodeList={excluded}")
        return End(EXIT_RESUMABLE, "requeueing" + (f" without {', '.join(without)}" if without else ""), True)

    def _ask_to_requeue(self) -> None:
        if (reply := self.shell.run("scontrol", "requeue", self.job_id)).status:
            raise _Refused(reply.output.strip())

    def _field(self, code: str) -> str:
        text = self.shell.ask("squeue", "--noheader", "--states=all", f"--jobs={self.job_id}", f"--format={code}")
        return text.partition("\n")[0].replace("(null)", "")

    def _hostnames(self, node_list: str) -> list[str]:
        return self.shell.ask("scontrol", "show", "hostnames", node_list).split()

    def _place(self, hosts: Sequence[str], gpus: dict[str, int], tasks: int) -> dict[str, int]:
        if self.settings.ranks_per_node:
            return dict.fromkeys(hosts, self.settings.ranks_per_node)
        if gpus:
            return gpus
        each = each_node(self.settings["SLURM_TASKS_PER_NODE"])
        if sum(each) == tasks:  # Otherwise no number was asked for, and the variable counts CPUs.
            return dict(zip(hosts, each, strict=True))
        return layout.spread(dict.fromkeys(hosts, 1), max(tasks, len(hosts)))

    def _choose_launcher(self, ranks: Mapping[str, int], cpus: int) -> Launcher:
        threads = self.settings.threads or cpus or 1
        if self.settings["LAUNCHER"] not in ("", "srun"):
            return self.mpirun(ranks, threads)
        if not (plugin := self.settings["MPI_PLUGIN"] or self._mpi_plugin(sum(ranks.values()))):
            return self.mpirun(ranks, threads, ["mpirun"])
        return Srun(ranks, threads, cpus=cpus, plugin=plugin, arguments=self.settings.launcher_args)

    def _prepare_for_steps(self, cpus: int, has_gpus: bool) -> None:
        unwanted = list(filter(_NOT_FOR_STEPS.fullmatch, self.settings.variables))
        if not has_gpus:  # The ranks would take an interactive job's GPUs for a promise.
            unwanted += ["SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"]
        if self.settings["SLURM_CPU_BIND_LIST"]:  # Only a step sets this, so the binding is an interactive job's.
            unwanted.append("SLURM_CPU_BIND")
        self.shell.request("unset", *unwanted)
        # After `sbatch --export=NAME`, srun would drop the modules' variables.
        self.shell.request("export", "SLURM_EXPORT_ENV=ALL", f"SLURM_CPUS_PER_TASK={cpus}")

    def _mpi_plugin(self, ranks: int) -> str | None:
        """Return None if srun lacks the right plugin. With a wrong one, every rank would believe that it is alone."""
        library = self.shell.ask(*self.steps.python("-c", _PRINT_LIBRARY)).lower()
        wanted = next((plugin for words, plugin in _PLUGINS.items() if words in library), "none")
        if wanted == "none" and ranks > 1:
            raise UserError("mpi4py finds no MPI library; add its module to MODULES_LOAD")
        if wanted == "default" or wanted in self.shell.run("srun", "--mpi=list").output:
            return wanted
        say(f"this srun has no {wanted} plugin, which the MPI library needs; using mpirun")
        return None

    def _can_run_without(self, excluded: str, nodes: int) -> bool:
        """Slurm accepts an exclusion that leaves too few nodes, and the job then waits for ever."""
        codes = {"partition": "%P", "account": "%a", "qos": "%q", "constraint": "%f", "reservation": "%v"}
        options = {name: self._field(code) for name, code in (codes | {"time": "%l", "nodelist": "%n"}).items()}
        options |= {"nodes": str(nodes), "exclude": excluded}
        if self.settings["SLURM_GPUS"]:
            options["gpus"] = self.settings["SLURM_GPUS"]
        elif gpus := int(self.settings["SLURM_GPUS_ON_NODE"] or 0):
            options["gres"] = f"gpu:{gpus}"
        words = [f"--{name}={value}" for name, value in options.items() if value]
        return self.shell.run("sbatch", "--test-only", *words, "--wrap=true").status == 0


def each_node(text: str) -> list[int]:
    """Read Slurm's "4(x2),8"."""
    parts = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", text)
    return [int(value) for value, times in parts for _ in range(int(times or 1))]


def _request(details: str, field: str) -> tuple[int, str]:
    """Return the number of GPUs in a field such as "TresPerNode=gres/gpu:a100:2,gres/nic:1", and the rest of it."""
    found = re.search(rf"^ *{field}=(\S+)", details, re.MULTILINE)
    gpus, others = 0, []
    for entry in re.findall(r"(?:^|,)gres[:/]([^,]+)", found[1] if found else ""):
        name, *rest = re.split("[:=]", entry)
        if name == "gpu":
            gpus += int(rest[-1]) if rest and rest[-1].isdecimal() else 1
        else:
            others.append(entry)
    return gpus, ",".join(others)
