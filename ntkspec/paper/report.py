"""One self-contained HTML page for the experiments in a folder."""

import base64
from html import escape
from pathlib import Path

from ntkspec.boundary import storage
from ntkspec.paper import EXPERIMENTS, checks, runner

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
       color: #1b1f24; background: #fff }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5d9de }
nav a { margin-right: .8rem }
img { max-width: 100%; max-height: 42rem; display: block }
.tables { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: start; overflow-x: auto }
table { border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums }
caption { text-align: left; font-weight: 600; padding: .4rem 0 }
th, td { padding: .15rem .7rem; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left }
th { border-bottom: 1px solid #1b1f24 }
tbody tr:nth-child(even) { background: #f3f5f7 }
.small { color: #535b65; font-size: .88rem }
"""


def _section(record: runner.Record, folder: Path) -> str:
    name, device = record["experiment"], record["device"]
    module, picture = runner.experiment(name), folder / f"{name}.png"
    image = ""
    if picture.exists():
        data = base64.b64encode(picture.read_bytes()).decode()
        image = f'<img alt="{escape(EXPERIMENTS[name])}" src="data:image/png;base64,{data}">'
    tables = "".join(table.html() for table in module.tables(record["numbers"]))
    differences = "".join(f"<li>{escape(line)}</li>" for line in record["differences"])
    origin = (
        f"Preset {record['preset']}, seed {record['seed']}, on {device['count']} × "
        f"{device['kind']}, with JAX {record['versions']['jax']}. The numbers are in {name}.json."
    )
    return (
        f'<h2 id="{name}">{name}: {escape(EXPERIMENTS[name])}</h2><p>{escape(module.CLAIM)}</p>'
        f'{image}<div class="tables">{tables}</div><div class="small">'
        f"<p>How the settings differ from the paper's:</p><ul>{differences}</ul>"
        f"<p>{escape(origin)}</p></div>"
    )


def write(folder: Path) -> Path:
    """Writes report.html from what the folder holds, and returns its path."""
    records = runner.saved(folder)
    names = [record["experiment"] for record in records]
    sections = [_section(record, folder) for record in records]
    if (folder / "checks.json").exists():
        rows = storage.read_json(folder / "checks.json", "checks")["checks"]
        table = checks.table(
            [checks.Check(c, w, float("nan" if d is None else d), t) for c, w, d, t in rows]
        )
        names.append("checks")
        sections.append(
            f'<h2 id="checks">The theorems</h2><div class="tables">{table.html()}</div>'
        )
    links = "".join(f'<a href="#{name}">{name}</a> ' for name in names)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>ntkspec report</title><style>{_STYLE}</style>"
        "<h1>Paper, theory and measurement</h1><p>Basri, Jacobs, Kasten and Kritchman, <i>The "
        "Convergence Rate of Neural Networks for Learned Functions of Different Frequencies</i> "
        f"(2019), and neighbouring results, as reproduced by ntkspec. There is no fig5, since our "
        f"sources do not describe that figure.</p><nav>{links}</nav>"
        f"{''.join(sections)}</html>\n"
    )
    storage.write_bytes(folder / "report.html", page.encode())
    return folder / "report.html"
