"""`predict` and `features` on real ranks, and under real signals."""

import contextlib
import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cluster.rig import cluster, wait_for
from tests.support import ROOT, environment, launch_prefix, run

pytestmark = pytest.mark.slow
SETTINGS = {"OMP_NUM_THREADS": 1, "PYTHONPATH": ROOT}  # the number of threads may change the last digit
PRINT_SIZE = [
    sys.executable,
    "-c",
    "import sys; from resnet.predict.sharing import world_for\n"
    "sys.stdout.write(f'{world_for(eval(sys.argv[1])).size}\\n')",
]


@pytest.fixture
def lines(photos, tmp_path):
    """A list of several rounds, with bad images here and there, and a stretch of whole batches of them."""
    (tmp_path / "cut.jpg").write_bytes(photos[3].read_bytes()[:900])
    paths = [photos[number * number % 7 % 5] for number in range(801)]
    paths[5] = paths[50] = paths[700] = tmp_path / "cut.jpg"
    paths[100:200] = [tmp_path / "gone.jpg"] * 100
    return ["path label\n", *(f"{path} {number}\n" for number, path in enumerate(paths)), "# the end\n"]


def test_ranks_write_what_one_process_does_or_say_which_cannot_see(lines, model_dir, photos, tmp_path):
    first, others = tmp_path / "first", tmp_path / "others"
    shutil.copytree(model_dir, first / "model")
    (first / "list.txt").write_text("".join(lines))
    (first / "short.txt").write_text("".join(lines[:80]))
    others.mkdir()
    for path in (first / "here.jpg", others / "there.jpg", first / "copy.jpg"):
        shutil.copy(photos[3], path)
    shutil.copy(tmp_path / "cut.jpg", others / "copy.jpg")
    shutil.copy(photos[0], first / "namesake.jpg")
    shutil.copy(photos[1], others / "namesake.jpg")
    commands = [
        ["predict", "--batch_size=1", *["here.jpg"] * 2],
        ["predict", "--batch_size=1", *["copy.jpg"] * 2],
        ["predict", "there.jpg"],
        ["predict", "--list=list.txt", "--format=csv"],
        ["features", "--list=short.txt", "--output={}/f.npy", "--batch_size=9"],
        ["features", "short.txt", "--output={}/f.npz", "--batch_size=7"],
        ["features", "--images=short.txt"],
        ["predict", str(photos[0].parent), "--output={}/p.jsonl"],
        ["predict", "gone.jpg", "--output={}/none.txt"],
    ]
    commands.append(["predict", "--batch_size=1", *["namesake.jpg"] * 2, "--output={}/namesake.txt"])
    commands = [[*words, "--model_dir=model", "--share_work", "--max_rejects=0.2"] for words in commands]
    commands.append(["predict", f"--model_dir={model_dir}", str(photos[0]), f"--output={tmp_path}/own-{{rank}}.txt"])
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    program = [sys.executable, ROOT / "tests/inference/on_ranks.py", tmp_path / "commands.json"]
    run(["mpiexec", "-np", 1, "-wdir", first, *program, ":", "-np", 2, "-wdir", others, *program], env=SETTINGS)

    shared, alone = (
        {path.name: path.read_bytes() for path in (first / name).glob("[!.]*")} for name in ("shared", "alone")
    )
    for number, sight in enumerate([b"cannot read it, but rank 0", b"reads 900 bytes with", b"read it, but rank 1"]):
        error = shared.pop(f"{number}.out")
        assert b"the ranks differ on" in error
        assert sight in error
        del shared[f"{number}.err"], alone[f"{number}.out"], alone[f"{number}.err"]
    assert b"the ranks differ on namesake.jpg" in shared.pop("9.out")
    del alone["9.out"], alone["namesake.txt"]
    assert shared == alone
    assert len(shared["3.out"].splitlines()) == 1 + 5 * (801 - 103)
    assert len(shared["f.paths.txt"].splitlines()) == 77
    assert shared["3.err"].count(b"cannot read") == 103
    assert len(shared["6.out"].splitlines()) == 77
    assert b"none of the 1 images" in shared["8.out"]
    assert [path.read_text().count(str(photos[0])) for path in tmp_path.glob("own-*")] == [1, 1, 1]
    assert sorted(path.name for path in others.iterdir()) == ["copy.jpg", "namesake.jpg", "there.jpg"]


@pytest.mark.parametrize(
    ("script", "size"),
    [
        ('if [ "$PMIX_RANK" = 1 ]; then "$@" None; "$@" None; fi', "1\n1\n"),  # as scripts did before ranks shared
        ('timeout 100 "$@" None; true', "1\n1\n"),
        ('exec timeout 100 "$@" None', "2\n2\n"),
        ('"$@" True; true', "2\n2\n"),
        ('exec "$@" False', "1\n1\n"),
    ],
)
def test_a_ranks_script_waits_for_no_other_rank_unless_asked(script, size):
    assert run([*launch_prefix(2), "bash", "-c", script, "-", *PRINT_SIZE], env=SETTINGS).stdout == size


@pytest.mark.parametrize(
    "script",
    [
        'cd $PMIX_RANK && "$@" --list=list.txt --output=out.txt',
        'exec "$@" --list=- <$PMIX_RANK/list.txt >$PMIX_RANK/out.txt',
    ],
)
def test_one_command_line_with_a_list_for_each_rank_is_not_shared(script, model_dir, photos, tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / f"{rank}/list.txt").write_text(f"{photos[rank]}\n")
    command = [sys.executable, "-m", "resnet", "predict", f"--model_dir={model_dir}"]
    run([*launch_prefix(2), "bash", "-c", script, "-", *command], env=SETTINGS, cwd=tmp_path)
    for rank in range(2):
        assert (tmp_path / f"{rank}/out.txt").read_text().startswith(f"{photos[rank]}\t")


def test_a_list_through_open_mpis_standard_input_is_refused(model_dir):
    command = [sys.executable, "-m", "resnet", "predict", f"--model_dir={model_dir}", "--list=-"]
    assert "as a file or a named pipe" in run([*launch_prefix(2), *command], env=SETTINGS, status=2).stderr


def test_tasks_that_were_given_no_mpi_work_alone():
    tasks = SETTINGS | {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    alone = run([*PRINT_SIZE, "None"], env=tasks)
    assert alone.stdout == "1\n"
    assert "works alone" in alone.stderr and "--mpi=pmix" in alone.stderr
    assert run([*PRINT_SIZE, "True"], env=tasks, status=1).stdout == ""


@contextlib.contextmanager
def started(command, log, text, **settings):
    """A job whose standard input stays open after `text`, so that it cannot finish."""
    with log.open("w") as errors:
        job = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stderr=errors, env=environment(**SETTINGS | settings)
        )
    with job:
        try:
            job.stdin.write(text.encode())
            job.stdin.flush()
            yield job
        finally:
            job.terminate()


def wait_for_batches(count, job, log):
    def has_them():
        assert job.poll() is None, log.read_text()
        return sum(part.read_bytes().count(b"]\n") for part in log.parent.glob(".*.partial/*.part")) >= count

    wait_for(has_them, log.read_text, seconds=120)


def signal_rank(rank, flag, number):
    """The rank of the job that has `flag`, which names this test's own folder."""
    [process] = [
        process
        for process in psutil.process_iter(["cmdline"])
        if flag in (words := process.info["cmdline"] or []) and words[0] == sys.executable
        if process.environ()["PMIX_RANK"] == str(rank)
    ]
    process.send_signal(number)


def test_signals_end_all_ranks_and_another_number_of_them_resumes(lines, model, model_dir, photos, tmp_path):
    output, log = tmp_path / "out.csv", tmp_path / "log"
    command = [sys.executable, "-m", "resnet", "predict", f"--model_dir={model_dir}", "--top_k=1", f"--output={output}"]
    (tmp_path / "list.txt").write_text("".join(lines))

    with started([*command, "--list=-"], log, "".join(lines[:97])) as job:
        wait_for_batches(2, job, log)
        job.kill()
    os.mkfifo(pipe := tmp_path / "pipe")
    with started([*launch_prefix(2), *command, f"--list={pipe}"], log, "") as job, pipe.open("w") as writer:
        writer.writelines(lines)
        writer.flush()
        wait_for_batches(4, job, log)
        signal_rank(1, command[-1], signal.SIGTERM)
        assert job.wait(120) == 128 + signal.SIGTERM
    assert "Resuming after 62 images, and 2 unreadable" in log.read_text()
    assert "got SIGTERM, which ends the job" in log.read_text()
    assert not output.exists()

    command.append(f"--list={tmp_path / 'list.txt'}")
    assert "from before, 103 unreadable" in run(command, status=2, env=SETTINGS).stderr
    best = dict(zip(map(str, photos), model.predict(photos, top_k=1), strict=True))
    paths = [path for line in lines if (path := line.split()[0]) in best]
    rows = list(csv.DictReader(io.StringIO(output.read_text())))
    assert [row["path"] for row in rows] == paths
    assert [float(row["score"]) for row in rows] == pytest.approx([best[path][0].score for path in paths], abs=1e-5)
    assert sorted(os.listdir(tmp_path)) == ["cut.jpg", "list.txt", "log", "out.csv", "pipe"]  # noqa: PTH208


@pytest.mark.cluster
def test_under_srun_a_long_list_comes_through_a_pipe_and_a_signal_ends_both_nodes(model_dir, photos, tmp_path):
    log, flag = tmp_path / "log", f"--output={tmp_path / 'out.txt'}"
    command = [sys.executable, "-m", "resnet", "predict", f"--model_dir={model_dir}", "--list=-", flag]
    text = f"{photos[0]}\t{'a long label ' * 400}\n" * 1500  # more than Slurm holds for a rank that does not read
    with cluster("slurm", 2) as slurm:
        srun = [slurm.folder / "bin/srun", "-N2", "--mpi=pmix"]
        with started([*srun, *command], log, text, **slurm.env(environment()["PATH"])) as job:
            wait_for_batches(24, job, log)
            signal_rank(1, flag, signal.SIGUSR1)
            assert job.wait(120) != 0
    assert "rank 1 on node2 got SIGUSR1" in log.read_text()
