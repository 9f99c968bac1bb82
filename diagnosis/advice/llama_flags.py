"""How llama-server's flags are written."""

Flags = dict[str, str]

SHORT_NAMES = {
    "--batch-size": "-b",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--ctx-size": "-c",
    "--flash-attn": "-fa",
    "--main-gpu": "-mg",
    "--n-gpu-layers": "-ngl",
    "--override-tensor": "-ot",
    "--parallel": "-np",
    "--split-mode": "-sm",
    "--tensor-split": "-ts",
    "--threads": "-t",
    "--threads-batch": "-tb",
    "--ubatch-size": "-ub",
}


def arguments(flags: Flags) -> tuple[str, ...]:
    """As they go on llama-server's command line."""
    return tuple(
        word
        for name, value in flags.items()
        for word in (SHORT_NAMES.get(name, name), value)
        if word
    )
