"""Each try chooses interfaces, stages the inputs, checks the settings, and trains."""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path

from resnet.comm.outcome import Kind
from resnet.config.train import TrainConfig
from resnet.errors import EXIT_MISTAKE, EXIT_RESUMABLE
from resnet.launch.plan import JobPlan, inputs_as_json, stage_root
from resnet.launch.shell import as_flags
from resnet.launch.supervisor import interfaces
from resnet.launch.supervisor.batch_shell import say
from resnet.launch.supervisor.scheduler import Scheduler
from resnet.launch.supervisor.steps import Steps
from resnet.launch.supervisor.verdict import StepResult, Verdict, judge

_OUR_STOP = "written by the job script"
_SITE_CHOICE = re.compile(r"btl_tcp_if_(?:in|ex)clude:source:(?!default)")


class Tries:
    def __init__(self, scheduler: Scheduler, steps: Steps, plan: JobPlan, config: TrainConfig) -> None:
        self._scheduler, self._steps, self._plan, self._config = scheduler, steps, plan, config
        self._shell, self._settings = steps.shell, steps.settings
        settings = plan.on_nodes(self._settings.local_scratch)
        self._train = steps.module("resnet", "train", *as_flags(settings))
        self._stop_file = Path(config.model_dir) / "STOP"
        self._launcher = scheduler.launcher(uses_gpus=config.device != "cpu")
        self.hosts = list(self._launcher.layout)
        others = [host for host in self.hosts if host not in ("localhost", self._settings["HOSTNAME"])]
        # A host that never answered may be reached some other way, so its silence would prove nothing.
        self._ssh_hosts = steps.kill_strays(others) if scheduler.USES_SSH and others else []
        self.lost: list[str] = []
        self._needs_interfaces = len(self.hosts) > 1 and self._launcher.may_be_open_mpi
        self._needs_check = True

    def run(self, stop_by: float) -> Verdict:
        """`stop_by` is the moment of time.monotonic() at which the trainer must have saved and ended."""
        for prepare in (self._choose_interfaces, self._stage, self._check):
            if (verdict := prepare()) and verdict.kind != Kind.FINISHED:
                return verdict
        if self._shell.signals:
            return Verdict(Kind.STOPPED, EXIT_RESUMABLE)
        launcher = self._launcher
        threads = f" of {launcher.threads} thread(s)" if launcher.threads else ""
        how = f" with {launcher.name}" if launcher.name else ""
        say(f"starting {sum(launcher.layout.values())} rank(s){threads} on {len(self.hosts)} node(s){how}")
        limit = min(self._config.time_limit or math.inf, max(1, stop_by - time.monotonic()))
        command = [*self._train, f"--time_limit={math.ceil(limit) if math.isfinite(limit) else ''}"]
        self._remove_our_stop_file()
        folder = self._steps.new_folder("train")
        step = self._steps.run(
            folder, command, self._pass_on_signals, launcher, stall_timeout=self._config.stall_timeout
        )
        self._remove_our_stop_file()
        return self._judge(step)

    def newest_checkpoint(self) -> str | None:
        listing = self._shell.run("ls", "-1U", "--", f"{self._config.model_dir}/")
        names = re.findall(r"^step-[0-9]+\.safetensors$", listing.output, re.MULTILINE)
        return None if listing.status else max(names, key=lambda name: (len(name), name), default="")

    def clean_hosts(self, hosts: Sequence[str]) -> None:
        answered = self._steps.kill_strays(hosts)
        self.lost = [host for host in hosts if host not in answered]

    def _judge(self, step: StepResult, proofs: int = 1) -> Verdict:
        if step.status or judge(step, self.hosts, proofs=proofs).kind != Kind.FINISHED:
            self.clean_hosts(self._ssh_hosts)
        return judge(step, self.hosts, self.lost, proofs)

    def _on_each_node(self, folder: Path, command: Sequence[str]) -> StepResult:
        return self._steps.run(folder, command, self._scheduler.is_ending, self._launcher, per_node=True)

    def _choose_interfaces(self) -> None:
        given = " ".join([*self._settings.variables, *self._settings.launcher_args])
        if not self._needs_interfaces or "btl_tcp_if_" in given:
            return
        folder = self._steps.new_folder("interfaces")
        self._on_each_node(folder, self._steps.module(interfaces.__name__, str(folder), str(len(self.hosts))))
        if len(results := interfaces.read_results(folder)) < len(self.hosts):
            say("could not test the network interfaces, so MPI chooses for itself")
            return
        self._needs_interfaces = False
        dead = interfaces.dead_ends(results)
        ompi_info = self._steps.in_environment("ompi_info", "--parsable", "--level", "9", "--param", "btl", "tcp")
        if dead and not _SITE_CHOICE.search(self._shell.ask(*ompi_info)):  # A site may choose in mca-params.conf.
            say(f"MPI will not use {', '.join(dead)}, where the nodes cannot reach each other")
            self._steps.variables[interfaces.EXCLUDE_VARIABLE] = ",".join(["lo", *dead])

    def _stage(self) -> Verdict | None:
        """This runs before every try, since a node may have lost its copy in the crash."""
        if not (inputs := self._plan.inputs):
            return None
        scratch = self._settings.local_scratch
        if self._settings["CONTAINER_IMAGE"]:  # A container can bind only folders that exist.
            folders = map(str, [scratch, *self._plan.stage_folders(scratch)])
            step = self._on_each_node(self._steps.new_folder("mkdir"), ["mkdir", "-p", "-m", "700", "--", *folders])
            if step.status:
                return self._judge(step)
        flags = as_flags({"inputs": inputs_as_json(inputs), "root": stage_root(scratch, inputs)})
        step = self._on_each_node(
            self._steps.new_folder("stage"), self._steps.module("resnet.cli.job", "stage", *flags)
        )
        return self._judge(step, proofs=len(self.hosts))

    def _check(self) -> Verdict | None:
        """The check runs in one process, where a mistake is cheap and is reported once."""
        if not self._needs_check:
            return None
        command = [*self._train, "--check_only"]
        step = self._steps.run(self._steps.new_folder("check"), command, self._scheduler.is_ending)
        # With no launcher in between, the exit status is the command's own.
        self._needs_check = step.status != 0
        if step.status == EXIT_MISTAKE:
            return Verdict(Kind.MISTAKE, EXIT_MISTAKE)
        return self._judge(step) if step.status else None

    def _pass_on_signals(self) -> bool:
        """Ask the trainer to stop. Returns True after a second Ctrl-C, which quits at once."""
        if signals := self._shell.signals:
            # A file reaches the trainer under every launcher and container, and cannot kill a rank that is starting.
            self._shell.script('[[ -e $1 ]] || echo "$2" >"$1"', self._stop_file, _OUR_STOP)
        return "INT" in signals[1:] and any(name in self._scheduler.ENDING_SIGNALS for name in signals[:-1])

    def _remove_our_stop_file(self) -> None:
        self._shell.script('! grep -qsxF -- "$2" "$1" || rm -f -- "$1"', self._stop_file, _OUR_STOP)
