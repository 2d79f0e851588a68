"""Each trainer's log as its writer prints it. Unless told otherwise a step takes 10 s."""

import json
import struct

from flopledger.simulator.formats.megatron_log import LLAMA_8B, stamp

from support import T0

LLAMA_8B_FLOPS = 51_470_401_536
LLAMA_ARGS = (
    "llama3 8B with TransformerModelArgs(dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, "
    "vocab_size=128256, multiple_of=1024, ffn_dim_multiplier=1.3, norm_eps=1e-05)"
)


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def loss_at(step):
    return round(3 + 5 / (step + 1), 4)


def titan_line(at_s, message, rank=0):
    when = stamp(T0 + at_s + 0.25 + rank / 100)[:-3].replace(".", ",")
    return f"[rank{rank}]:[titan] {when} - root - INFO - {message}"


def titan_step(step, loss=None, tps=6553):
    return (
        f"step: {step:2}  loss: {loss or loss_at(step):8.5f}  grad_norm:  0.9000  "
        f"memory: 40.10GiB(50.66%)  tps: {tps:,}  tflops: 379.50  mfu: 38.37%"
    )


def titan_opening(first=1, model=LLAMA_ARGS):
    """Times and messages. The first step begins at 60 s, after a load of 20 s if it resumes."""
    mesh = "pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=1, ep=2"
    resume = [
        (40, f"Loading the checkpoint from /home/someone/out/step-{first - 1}."),
        (60, "Finished loading the checkpoint in 20.00 seconds."),
    ]
    return [
        (0, f"Building device mesh with parallelism: {mesh}"),
        (1, f"Building {model}"),
        (2, "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.19GiB memory"),
        (3, f"Model {model.partition(' with')[0]} size: 8,030,261,248 total parameters"),
        (4, "Peak FLOPS used for computing MFU: 9.890e+14"),
        (5, "Trainer is initialized with global batch size 64, sequence length 8192"),
        *(resume if first > 1 else []),
        (60, f"Training starts at step {first}"),
    ]


def titan(first=1, last=10, from_s=0, every=1, rank=0, loss=None, **opening):
    logged = [n for n in range(first, last + 1) if n == 1 or n % every == 0]
    steps = [(60 + 10 * (n - first + 1), titan_step(n, loss)) for n in logged]
    events = [*titan_opening(first, **opening), *steps]
    return [titan_line(from_s + at_s, message, rank) for at_s, message in events]


def llmc(first=1, last=10, planned=10, loss=None):
    rows = {
        "train data pattern": "/home/someone/train_*.bin",
        "sequence length T": 1024,
        "total batch size": 2**20,
        "device": "NVIDIA A100-SXM4-80GB",
        "peak TFlops": "312.0",
        "precision": "BF16",
        "vocab_size V": 50257,
        "padded_vocab_size Vp": 50304,
        "num_layers L": 12,
        "num_heads NH": 12,
        "channels C": 768,
        "num_parameters": 124475904,
        "num_processes": 1,
    }
    return [f"| {name:21} | {value:<50} |" for name, value in rows.items()] + [
        f"step {n:4}/{planned} | loss {loss or loss_at(n):7.6f} (+nanz)| norm 1.0000 (+nanz)| "
        "lr 6.00e-04 | 10000.00 ms | 26.9% bf16 MFU | 104858 tok/s"
        for n in range(first, last + 1)
    ]


def nanogpt(last=30, parameters="10.65M"):
    """It evaluates for 30 s before iterations 0 and 20, and prints every tenth."""
    lines = [
        "Overriding config with config/train_char.py:",
        *("block_size = 256 # context", "n_layer = 4", "n_head = 6", "n_embd = 384"),
        *("max_iters = 30", "Overriding: n_layer = 6"),
        "tokens per iteration will be: 16,384",
        "found vocab_size = 65 (inside data/char/meta.pkl)",
        f"number of parameters: {parameters}",
    ]
    for n in range(0, last + 1, 10):
        lines += [f"step {n}: train loss 2.0000, val loss 2.1000"] * (n % 20 == 0)
        lines += ["saving checkpoint to out"] * (n == 20)
        took_ms, mfu = 10_000 if n % 20 else 40_000, 0.04 if n else -100
        lines.append(f"iter {n}: loss {loss_at(n):.4f}, time {took_ms:.2f}ms, mfu {mfu:.2f}%")
    return lines


def maxtext(first=0, last=9, from_s=0, **changes):
    config = {
        "model_name": "llama3.1-8b",
        "decoder_block": "DecoderBlockType.LLAMA2",
        "emb_dim": 4096,
        "num_decoder_layers": 32,
        "num_query_heads": 32,
        "num_kv_heads": 8,
        "head_dim": 128,
        "mlp_dim": 14336,
        "mlp_activations": ["silu", "linear"],
        "num_experts": 1,
        "vocab_size": 128256,
        "max_target_length": 8192,
        "global_batch_size_to_train_on": 64,
        "dtype": "bfloat16",
        "quantization": "",
        "steps": 10,
    }
    figures = "seconds: 10.000, TFLOP/s/device: 337.3, Tokens/s/device: 6553.6, total_weights: 9"
    events = [
        *((0, f"Config param {name}: {value}") for name, value in (config | changes).items()),
        (1, "System Information: Jax Version: 0.10.1"),
        (2, "Num_devices: 8, shape (1, 8)"),
        *[(3, f"restoring from this run's directory step {first - 1}")] * (first > 0),
        *(
            (70 + 10 * (n - first), f"completed step: {n}, {figures}, loss: {loss_at(n):.3f}")
            for n in range(first, last + 1)
        ),
    ]
    return [
        f"I{stamp(T0 + from_s + at_s + 0.5, '%m%d %H:%M:%S.%f')} 1371 train.py:207] {message}"
        for at_s, message in events
    ]


def rolling_means(first_s=60, steps=20):
    each_s = [first_s] + [10] * (steps - 1)
    windows = [each_s[max(n - 4, 0) : n + 1] for n in range(steps)]
    return [sum(window) / len(window) for window in windows]


NEMO_CONFIG = {
    "global_batch_size": 64,
    "encoder_seq_length": 8192,
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "kv_channels": None,
    "activation": "fast-swiglu",
    "override_vocab_size": 128256,
    "precision": "bf16-mixed",
}


def dllogger():
    def line(at_s, step, data):
        record = {"timestamp": f"{T0 + at_s + 0.5}", "type": "LOG", "step": step, "data": data}
        return f"DLLL {json.dumps(record)}"

    return [line(0, "PARAMETER", {f"cfg/{k}": v for k, v in NEMO_CONFIG.items()})] + [
        line(90 + 10 * n, n, {"reduced_train_loss": loss_at(n), "train_step_timing in s": mean_s})
        for n, mean_s in enumerate(rolling_means())
    ]


def trainer_state(last=100, timed_from=0, finished=True, more=()):
    """`timed_from` is the step at which its last session began."""
    history = [{"step": n, "loss": loss_at(n)} for n in range(10, last + 1, 10)]
    summary = {
        "step": last,
        "train_runtime": 10 * (last - timed_from) + sum(one["eval_runtime"] for one in more),
        "train_loss": sum(10 * one["loss"] for one in history if one["step"] > timed_from) / last,
    }
    summary["train_samples_per_second"] = round(64 * last / summary["train_runtime"], 3)
    history = sorted([*history, *more], key=lambda one: one["step"]) + [summary] * finished
    state = {"global_step": last, "log_history": history, "max_steps": 100, "train_batch_size": 4}
    return json.dumps(state, indent=2)


def events(points, from_s=0):
    """An event file from (seconds, step, tag, number or text), by tensorboardX's own code."""
    from tensorboardX import summary
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    records = [Event(wall_time=T0 + from_s, file_version="brain.Event:2")]
    for at_s, step, tag, value in points:
        if isinstance(value, str):
            content = summary.text(tag, value)
        else:
            content = summary.Summary(value=[summary.Summary.Value(tag=tag, simple_value=value)])
        records.append(Event(wall_time=T0 + from_s + at_s, step=step, summary=content))
    parts = []
    for data in (record.SerializeToString() for record in records):
        for part in (struct.pack("<Q", len(data)), data):
            parts += [part, struct.pack("<I", masked_crc32c(part))]
    return b"".join(parts)


def megatron_events(last=10, from_s=0, each_s=10):
    arguments = LLAMA_8B | {"world_size": 8, "global_batch_size": 64, "save": "/home/someone"}
    scalars = {"lm loss": 2.5, "iteration-time": each_s, "throughput": 337.3}
    points = [(1, 0, name, str(value)) for name, value in arguments.items()]
    for n in range(1, last + 1):
        points += [(60 + each_s * n, n, tag, value) for tag, value in scalars.items()]
        points.append((60 + each_s * n, 64 * n, "lm loss vs samples", 2.5))
    return events(points, from_s)


TEXT_SAMPLES = {
    "llmc": text(llmc()),
    "maxtext": text(maxtext()),
    "nanogpt": text(nanogpt()),
    "nemo": text(dllogger()),
    "torchtitan": text(titan()),
    "trainer_state": trainer_state(),
}
