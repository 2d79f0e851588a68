"""`flopledger env`."""

import shlex
from importlib.resources import files

import click

from flopledger.app.cli.settings import config_flag, setting

_LINES = """\
# For the collector to find this job's output, and for a requeue to keep it, put these two lines
# with the other #SBATCH lines, without their first "# ":
# #SBATCH --output={output}
# #SBATCH --open-mode=append

flopledger_job="${{SLURM_JOB_ID:-$(date +%s)}}"
# The collector tells logs apart by how they begin.
echo "flopledger: job $flopledger_job, $(uname -n), $(date -u +%Y-%m-%dT%H:%M:%SZ)"

# NCCL Inspector (NCCL 2.28 or later): each rank's collectives, for slow ranks and links.
export NCCL_PROFILER_PLUGIN={plugin}
export NCCL_INSPECTOR_ENABLE=1
export NCCL_INSPECTOR_DUMP_VERBOSE=1
export NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS={interval_us}
export NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES=0
export NCCL_INSPECTOR_DUMP_DIR={trace_dir}/nccl-inspector-"$flopledger_job"

# PyTorch's Flight Recorder: the last collectives before a hang. Older releases read the second
# name of each pair.
flopledger_dumps={dump_dir}/flight-recorder-"$flopledger_job/restart-${{SLURM_RESTART_COUNT:-0}}"
export TORCH_NCCL_DUMP_ON_TIMEOUT=1
export TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_TRACE_BUFFER_SIZE=2000
export TORCH_FR_DUMP_TEMP_FILE="$flopledger_dumps/nccl_trace_rank_"
export TORCH_NCCL_DEBUG_INFO_TEMP_FILE="$TORCH_FR_DUMP_TEMP_FILE"

# Ranks race to make the Inspector's folder, and those that lose write nothing.
mkdir -p "$NCCL_INSPECTOR_DUMP_DIR" "$flopledger_dumps" || true
if [ "${{SLURM_JOB_NUM_NODES:-1}}" -gt 1 ]; then
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
        mkdir -p "$NCCL_INSPECTOR_DUMP_DIR" || true
fi"""


def _one_line(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not (text and text.isprintable()):
        raise click.BadParameter(f"{text!r} is empty, or holds a control character")
    return text


def _folder(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if _one_line(context, parameter, text) and not str(text).startswith("/"):
        raise click.BadParameter(f"{text!r} must be an absolute path, as the nodes see it")
    return text and (text.rstrip("/") or "/")


@click.command(short_help="Print the lines that turn on tracing in a job.")
@setting(
    "--trace-dir",
    default="/var/log/flopledger",
    callback=_folder,
    metavar="DIR",
    help="Where the collector looks for Inspector files.",
)
@setting(
    "--log-dir",
    default="/var/log/flopledger",
    callback=_folder,
    metavar="DIR",
    help="Where the collector looks for trainer logs.",
)
@setting(
    "--dump-dir",
    callback=_folder,
    metavar="DIR",
    help="Shared storage for Flight Recorder dumps. [default: the job's working folder]",
)
@setting(
    "--inspector-plugin",
    default="libnccl-profiler-inspector.so",
    callback=_one_line,
    metavar="FILE",
    help="The Inspector's library, by path or on the library path.",
)
@setting(
    "--dump-interval-us",
    default=500,
    type=click.IntRange(1, 60_000_000),
    metavar="N",
    help="How often the Inspector writes. NCCL 2.28 and 2.29 keep only the last collective of "
    "each interval.",
)
@click.option(
    "--collector-dir",
    is_flag=True,
    help="Print the folder of the collector's configurations instead.",
)
@config_flag
def env(
    trace_dir: str,
    log_dir: str,
    dump_dir: str | None,
    inspector_plugin: str,
    dump_interval_us: int,
    collector_dir: bool,
) -> None:
    """Print the lines for an sbatch script that turn on the Inspector and the Flight Recorder.

    Paste them before srun, or write there: eval "$(flopledger env)"
    """
    if collector_dir:
        click.echo(files("flopledger.ingest.collector"))
        return
    lines = _LINES.format(
        output=shlex.quote(log_dir.replace("%", "%%") + "/slurm-%j.%N.out"),
        plugin=shlex.quote(inspector_plugin),
        interval_us=dump_interval_us,
        trace_dir=shlex.quote(trace_dir),
        dump_dir=shlex.quote(dump_dir) if dump_dir else '"$PWD"',
    )
    click.echo(lines)
