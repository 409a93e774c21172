"""Writes docs/reference.md from the declarations in sql/. Run it after changing one."""

from pathlib import Path

from duckclust.execution.declarations import load_declarations

# By the prefix of a family's name. The last section takes the other families.
SECTIONS = {
    "Any table": ("mixture", "kmeans", "hdbscan"),
    "Time series": ("series",),
    "Categorical data": ("categorical",),
    "Streams": ("streams",),
    "Fuzzy clusters": ("fuzzy",),
    "Subspaces and search": ("subspace", "search"),
    "Any model, any labels": ("",),
}
INTRODUCTION = """# Function reference

Generated from `sql/` by `docs/make_reference.py`. The examples run on the tables that `duckclust demo --db demo.duckdb`
creates. [Rules for every function](rules.md) says what they all share."""


def render_reference() -> str:
    """Returns the Markdown text of docs/reference.md."""
    parts, macros = [INTRODUCTION], list(load_declarations().public_macros)
    for title, prefixes in SECTIONS.items():
        parts.append(f"## {title}")
        for macro in [macro for prefix in prefixes for macro in macros if macro.family.startswith(prefix)]:
            macros.remove(macro)
            signature = f"`{macro.name}({macro.arguments})`"
            parts += [f"### {macro.name}", signature, macro.description, f"```sql\n{macro.example};\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_reference(), "utf-8")
