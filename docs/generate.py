"""Rewrite the generated part of profiles.md from the profiles, their schema and their limits."""

from pathlib import Path

import isp2npu
from isp2npu.graph.op_traits import ACCELERATOR_OPS
from isp2npu_targets.constraints.limits import LIMITS

PAGE = Path(__file__).with_name("profiles.md")
MARKER = "<!-- Everything below is written by docs/generate.py. -->\n"


def format_table(*rows: list[str]) -> str:
    """Return a Markdown table whose header is the first of `rows`."""
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def format_field_value(target: isp2npu.Target, field: str) -> str:
    """Return the table cell of `field`, with `*` if no source documents its value."""
    value = target.get_hardware_fields()[field]
    if value is None:
        return "-"
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    text = text.lower() if isinstance(value, bool) else text
    return text if target.get_field_source(field) else f"{text}*"


def get_field_description(field: str) -> str:
    """Return the schema's description of the dotted profile key `field`."""
    section, _, key = field.rpartition(".")
    schema = isp2npu.Target.model_fields[section].annotation if section else isp2npu.Target
    return schema.model_fields[key].description


def render_generated_sections() -> str:
    """Return the Markdown for the built-in profiles, their fields, operators and limits."""
    targets = isp2npu.targets()
    names = [f"`{target.name}`" for target in targets]
    fields = [field for field in targets[0].get_hardware_fields() if field != "operators"]
    common_operators = sorted(
        op for op in ACCELERATOR_OPS if all(op in t.operators for t in targets)
    )
    sections = {
        "Built-in profiles": format_table(
            ["Profile", "Status", "Description", "Sources"],
            *(
                [name, t.status, t.description, "; ".join(entry.source for entry in t.documented)]
                for name, t in zip(names, targets, strict=True)
            ),
        ),
        "Fields": "A `*` marks an assumed value. The others are in the profile's sources.\n\n"
        + format_table(
            ["Field", "Meaning", *names],
            *(
                [
                    f"`{field}`",
                    get_field_description(field),
                    *(format_field_value(t, field) for t in targets),
                ]
                for field in fields
            ),
        ),
        "Operators": format_table(
            ["Operator", *names],
            [", ".join(common_operators), *["yes"] * len(targets)],
            *(
                [op, *("yes" if op in t.operators else "host" for t in targets)]
                for op in sorted(ACCELERATOR_OPS - set(common_operators))
            ),
        ),
        "Limits": format_table(
            ["Profile", "Operators", "Limit"],
            *(
                [
                    name,
                    "all"
                    if limit.operators == ACCELERATOR_OPS
                    else ", ".join(sorted(limit.operators)),
                    text,
                ]
                for name, target in zip(names, targets, strict=True)
                for limit in LIMITS
                if (text := limit.describe(target))
            ),
        ),
    }
    return "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())


def render_page() -> str:
    """Return profiles.md with everything after the marker regenerated."""
    return (
        PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + render_generated_sections()
    )


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
