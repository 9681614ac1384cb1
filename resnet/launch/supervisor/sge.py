"""Run a job under Grid Engine."""

import re
from collections.abc import Mapping, Sequence

from resnet.comm.allocation import GRID_ENGINE_RESOURCE, grid_engine_gpus
from resnet.launch.schedulers import sge_consumable
from resnet.launch.supervisor import layout
from resnet.launch.supervisor.launchers import Launcher
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.scheduler import Scheduler, clock_seconds
from resnet.launch.supervisor.steps import Steps

_RESCHEDULE = 99  # This exit status puts a job back in the queue.


class GridEngine(Scheduler):
    # With -notify, USR2 announces the kill, whether it comes from qdel or from the time limit.
    ENDING_SIGNALS = (*Scheduler.ENDING_SIGNALS, "USR2")

    def __init__(self, steps: Steps, job_id: str) -> None:
        super().__init__(steps, steps.settings["JOB_ID"])  # The tasks of an array share their resource requests.
        if folder := self.settings["SGE_BINARY_PATH"]:
            self.shell.request("export", f"PATH={self.settings['PATH']}:{folder}")

    def launcher(self, uses_gpus: bool) -> Launcher:
        """Without GPUs, ranks follow the slots: the next allocation may spread the same slots over other hosts."""
        file, threads = self.settings["PE_HOSTFILE"], self.settings.threads
        slots = self.read_hosts(file) if file else {self.settings["HOSTNAME"]: int(self.settings["NSLOTS"] or 1)}
        gpus = self._gpus(slots) if uses_gpus else {}
        ranks = self.place_ranks(slots, gpus, sum(slots.values()) // (threads or 1) or 1)
        return self.mpirun(ranks, threads or layout.smallest_share(slots, ranks) or 1)

    def seconds_left(self) -> int | None:
        limit = clock_seconds(self._hard_resources().get("h_rt", ""))
        if limit is None:
            queue = re.search(r"^h_rt +(.*)", self.shell.ask("qconf", "-sq", self.settings["QUEUE"]), re.MULTILINE)
            limit = clock_seconds(queue[1]) if queue else None
        return limit and limit - int(self.settings["SECONDS"])

    def requeue(self, hosts: Sequence[str], without: Sequence[str]) -> End | None:
        if without and not self._exclude(without, len(hosts)):
            return None
        return End(_RESCHEDULE, "rescheduling" + (f" without {', '.join(without)}" if without else ""), True)

    def _gpus(self, slots: Mapping[str, int]) -> dict[str, int]:
        # SGE_HGR_gpu tells of one host only, and in a job on several that need not be this one.
        if granted := resource_map(self.shell.ask("qstat", "-j", self.job_id), self.settings["SGE_TASK_ID"]):
            return self.pass_on_grant(slots, granted)
        if names := grid_engine_gpus(self.settings.variables):  # This node may not run qstat.
            return dict.fromkeys(slots, len(names))
        for name, amount in self._hard_resources().items():
            if re.fullmatch(GRID_ENGINE_RESOURCE, name) and re.fullmatch(r"[0-9]*\.?[0-9]+", amount):
                counted = sge_consumable(self.shell.ask("qconf", "-sc"), name)
                if counted == "YES":  # The amount is for each slot.
                    return layout.spread(slots, round(float(amount) * sum(slots.values())))
                if counted in ("JOB", "HOST"):
                    return layout.gpus_on(slots, dict.fromkeys(slots, round(float(amount))))
        return {}

    def _hard_resources(self) -> dict[str, str]:
        found = re.search(r"^hard[ _]resource_list: *(.*)", self.shell.ask("qstat", "-j", self.job_id), re.MULTILINE)
        return dict(re.findall(r"([^,=]+)=([^,]*)", found[1])) if found else {}

    def _exclude(self, unwanted: Sequence[str], needed: int) -> bool:
        resources = self._hard_resources()
        earlier = resources.pop("hostname", "") or resources.pop("h", "")
        known = re.findall(r"^\w\S*", self.shell.ask("qhost"), re.MULTILINE)
        # The last two are the headings of qhost's table.
        excluded = {*unwanted, *re.findall(r"!([\w.-]+)", earlier), "HOSTNAME", "global"}
        if len(known) - len(excluded) < needed:
            return False
        resources["hostname"] = "&".join([*([f"({earlier})"] if earlier else []), *(f"!{host}" for host in unwanted)])
        options = [word for name, value in resources.items() for word in ("-l", f"{name}={value}")]
        return self.shell.run("qalter", *options, self.job_id).status == 0


def resource_map(description: str, task: str) -> dict[str, list[str]]:
    """Read the line of `qstat -j` such as "resource map 1: gpu=node1=(0 1),gpu=node2=(3)". An array has one a task."""
    line = re.search(rf"^resource[ _]map +{task if task.isdecimal() else 1}:(.*)", description, re.MULTILINE)
    grants = re.findall(rf"[ ,]{GRID_ENGINE_RESOURCE}=([^=,]+)=\(([^)]+)\)", line[1]) if line else []
    return {host: list(dict.fromkeys(names.split())) for host, names in grants}  # A shared card is named repeatedly.
