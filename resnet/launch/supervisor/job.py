"""A job is planned once. It then stages, checks and trains until the policy says to end."""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path

from resnet.comm.outcome import Kind
from resnet.config.train import TrainConfig
from resnet.errors import EXIT_CRASH, EXIT_MISTAKE, EXIT_RESUMABLE, UserError
from resnet.launch.plan import JobPlan
from resnet.launch.supervisor import policy
from resnet.launch.supervisor.batch_shell import say
from resnet.launch.supervisor.policy import End, History, Requeue, Retry, Situation
from resnet.launch.supervisor.scheduler import Scheduler
from resnet.launch.supervisor.steps import POLL_SECONDS, Steps
from resnet.launch.supervisor.tries import Tries
from resnet.launch.supervisor.verdict import Verdict


class Supervisor:
    def __init__(self, scheduler: Scheduler, steps: Steps) -> None:
        self._scheduler, self._steps, self._shell, self._settings = scheduler, steps, steps.shell, steps.settings
        self._history_file = steps.job_dir / "history.json"
        self._history = History.load(self._history_file)
        self._stop_by = time.monotonic() + self._seconds_to_train()

    def run(self, flags: Sequence[str]) -> End:
        plan_file = self._steps.job_dir / "plan.json"
        if not plan_file.exists() and (status := self._make_plan(plan_file, flags)):
            return End(status if status == EXIT_MISTAKE else EXIT_CRASH, "the job cannot start")
        plan = JobPlan.load(plan_file)
        self._shell.request("read_secrets", plan_file.with_name("secrets"))
        if self._shell.run("mkdir", "-p", "--", *plan.outputs()).status:
            raise UserError(f"cannot create {' '.join(plan.outputs())}; name a folder of yours")
        self._steps.show_in_container(plan.paths(self._settings.local_scratch))
        config = TrainConfig(**plan.settings)
        tries = Tries(self._scheduler, self._steps, plan, config)
        verdict = tries.run(self._stop_by)
        while isinstance(decision := self._act_on(verdict, tries), Retry):
            say(decision.message)
            self._pause(tries)
            if self._must_stop():
                verdict = Verdict(Kind.STOPPED, EXIT_RESUMABLE)
            elif tries.lost:
                return End(verdict.status, f"{', '.join(tries.lost)} did not come back; start again without, or later")
            else:
                verdict = tries.run(self._stop_by)
        if verdict.kind == Kind.FINISHED:
            return End(0, f"{decision.message}; the checkpoints are in {Path(config.model_dir).absolute()}")
        return decision

    def _seconds_to_train(self) -> float:
        length = self._settings.job_seconds
        left = length - int(self._settings["SECONDS"]) if length else self._scheduler.seconds_left()
        return math.inf if left is None else left - min(self._settings.save_seconds, left / 4)

    def _make_plan(self, file: Path, flags: Sequence[str]) -> int:
        """This takes a process of its own, since our container may not show the recipe or the plugins."""
        files = re.findall(r"(?:^|\0)--?(?:config|flagfile)[=\0]([^\0]+)", "\0".join(flags))
        plugins = ",".join(re.findall(r"(?:^|\0)--?plugins[=\0]([^\0]+)", "\0".join(flags))).split(",")
        self._steps.show_in_container([*files, *(name for name in plugins if name.endswith(".py"))])
        model_dir = str(self._steps.run_dir / "checkpoints")
        arguments = (str(file), self._settings["DATA_DIR"], model_dir, self._settings["RESNET_INPUTS"])
        command = self._steps.module("resnet.cli.job", "plan", *arguments, "--config=ml-images", *flags)
        return self._steps.run(self._steps.new_folder("plan"), command, self._scheduler.is_ending).status

    def _act_on(self, verdict: Verdict, tries: Tries) -> End | Retry:
        self._shell.poll()
        now = Situation(tries.newest_checkpoint(), self._scheduler.is_cancelled(), bool(self._shell.signals))
        if self._scheduler.is_ending() and verdict.kind == Kind.CRASHED and not now.is_cancelled:
            # It was killed at the time limit, which is no node's fault.
            verdict = Verdict(Kind.STOPPED, EXIT_RESUMABLE)
        decision = policy.decide(verdict, now, self._history, self._settings.limits)
        self._history.save(self._history_file)
        if not isinstance(decision, Requeue):
            return decision
        if end := self._scheduler.requeue(tries.hosts, decision.without):
            return end
        if decision.without:
            say(f"cannot do without {', '.join(decision.without)} here")
        return decision.otherwise

    def _pause(self, tries: Tries) -> None:
        """Wait RETRY_SECONDS, and longer for lost hosts."""
        began = time.monotonic()
        if tries.lost:
            say(f"waiting up to {self._settings.startup_seconds} s for {', '.join(tries.lost)} to answer again")
        while not self._must_stop():
            seconds = max(self._settings.retry_seconds, self._settings.startup_seconds if tries.lost else 0)
            if time.monotonic() - began >= seconds:
                return
            time.sleep(POLL_SECONDS)
            if tries.lost:
                tries.clean_hosts(tries.lost)

    def _must_stop(self) -> bool:
        self._shell.poll()
        return bool(self._shell.signals) or time.monotonic() >= self._stop_by
