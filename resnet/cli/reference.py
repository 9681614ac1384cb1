"""Write docs/flags.md from the declared settings: python -m resnet.cli.reference > docs/flags.md"""

from resnet.cli.flags import describe, sections
from resnet.config.train import TrainConfig

_INTRODUCTION = """# Training flags

Each flag of `resnet train` is also a [recipe](recipes.md) key and a field of `resnet.TrainConfig`. The last value
wins, `--flagfile=FILE` reads flags from a file, and `--noNAME` turns a switch off. A length is a number of steps, or
of epochs: `--warmup=2.5epochs`. Other commands list their flags with `--help`.

`python -m resnet.cli.reference` writes this page.
"""


def flags_page() -> str:
    lines = [_INTRODUCTION]
    for title, group in sections(TrainConfig).items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for declared in group:
            default = "" if declared.default in (None, "") else f"`{declared.default}`"
            lines.append(f"| `--{declared.name}` | {default} | {describe(declared)} |")
        lines.append("")
    lines += ["## Other names", "", "| Flag | Meaning |", "|---|---|"]
    lines += [f"| `--{name}` | {alias.help} |" for name, alias in TrainConfig.ALIASES.items()]
    lines += ["", "## Accepted without effect", "", "| Flag | Why |", "|---|---|"]
    lines += [f"| `--{name}` | {reason} |" for name, reason in TrainConfig.IGNORED.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(flags_page(), end="")
