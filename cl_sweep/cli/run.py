"""The command without a name: one run, or a sweep."""

from cl_sweep.cli.completion import complete
from cl_sweep.cli.settings import composer_of, config_dirs, parse, settings_parser, warned
from cl_sweep.cli.views import INFO, config_text, show_info
from cl_sweep.compose.grid import expand
from cl_sweep.console import show
from cl_sweep.errors import UserError
from cl_sweep.sweep.launch import launch, prepare
from cl_sweep.version import __version__

DESCRIPTION = """\
Takes a language model through a stream of tasks with a continual-learning method.

  python -m cl_sweep experiment=demo                      learn, forget and replay, in minutes on a CPU
  python -m cl_sweep stream=long_seq method=olora         one run
  python -m cl_sweep method=olora schedule=gate           any method, with replay passes timed by any schedule
  python -m cl_sweep --multirun cue=kl,perf lambda=2,4    a sweep; on SLURM if a cluster answers
  python -m cl_sweep experiment=table1 dry_run=true       what a sweep would take; starts nothing

commands (each has its own --help):
  tune      choose each method's settings on held-out rows, and run the winners
  check     test that a method is deterministic and resumes exactly
  doctor    try, here or on a compute node, all that could fail a sweep overnight
  tables    turn finished runs into tables, statistics and a report
  export    copy scores, costs and provenance, with no task text or weights, for publishing
  status    show where each run stands
  stage     fetch the model and the data that a sweep needs
  inspect   audit a stream's data, without loading weights
"""


def main(arguments: list[str]) -> int:
    parser = settings_parser("", DESCRIPTION)
    add = parser.add_argument
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="show the composed config, and run nothing")
    add("-p", "--package", metavar="KEY", help="with --cfg: show that part only")
    add("--resolve", action="store_true", help="with --cfg: fill in the ${...} references")
    add("-i", "--info", nargs="?", const="all", choices=INFO, help="show how Hydra finds and merges the files")
    add("-sc", "--shell-completion", action="store_true", help='to turn it on: eval "$(cl-sweep -sc install=bash)"')
    add("--version", action="version", version=f"cl_sweep {__version__}")
    options = parse(parser, arguments)
    if options.shell_completion:
        return complete(options.settings)
    if options.package and not options.cfg:
        raise UserError("--package chooses what --cfg shows. Add --cfg job.")
    composer = composer_of(options)
    grid = expand(composer, options.settings, options.multirun)
    if options.info:
        show_info(composer, grid.points[0], options.info)
    elif options.cfg:
        shown = [config_text(point, options.cfg, options.package, options.resolve) for point in grid.points]
        show("---\n".join(shown), end="")
    else:
        return launch(prepare(warned(grid)), config_dirs(options))
    return 0
