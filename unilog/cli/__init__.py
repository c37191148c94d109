"""The ``unilog`` command. Each of its commands is a function in a file of its own."""

import sys

import typer

from unilog.cli import check, diff, export, importing, ls, plot, report, rm, run, show, sync, tag, why
from unilog.util.text import printable

app = typer.Typer(
    help="Run scripts through unilog, look at their runs, compare them, and send them to trackers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command("check")(check.check)
app.command("ls")(ls.ls)
app.command("show")(show.show)
app.command("why")(why.why)
app.command("diff")(diff.diff)
app.command("tag")(tag.tag)
app.command("rm")(rm.rm)
app.command("plot")(plot.plot)
app.command("report")(report.report)
app.command("export")(export.export)
app.command("sync")(sync.sync)
app.command("import")(importing.import_runs)


def main() -> None:
    try:
        app(prog_name="unilog")
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"unilog: {printable(str(error))}")
