"""Sizes, durations and counts, formatted for messages."""


def size(count: float) -> str:
    """Bytes, in the binary units of nvidia-smi, df and Slurm."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if power > 20 else 0}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h" + (f" ({seconds / 86_400:,.1f} days)" if seconds > 2 * 86_400 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
