"""`tune`: a grid on the holdout, and then each method's winner on the evaluated split."""

from cl_sweep.cli.settings import composer_of, config_dirs, parse, settings_parser, warned
from cl_sweep.compose.grid import expand
from cl_sweep.sweep.launch import goes_to_slurm
from cl_sweep.sweep.tuning.contests import EXTENSIONS, HOLDOUT_ROWS, TuneOptions, plan_contests
from cl_sweep.sweep.tuning.launch import tune

DESCRIPTION = """\
Runs a grid on rows held out of `train`, ranks it by OP for each method, and runs each winner on eval.split with every
stream, order and seed that you ask for. Neither `dev` nor `test` has a say in the choice. The learning rate is
tuned for every method, unless you type one, and a grid grows where its winner lies at an edge.

  python -m cl_sweep tune method=none,ewc,olora order=all seed=1,2,3     each method's default grid
  python -m cl_sweep tune method=ewc method.strength=10,1000 train.lr=1e-4,3e-4

The winners' runs go to the study (default: tuned), and the grid's to <study>-holdout. On SLURM it is one submission.
The same command resumes. See docs/sweeps.md.
"""
STUDY = "tuned"


def main(arguments: list[str]) -> int:
    parser = settings_parser("tune", DESCRIPTION)
    add = parser.add_argument
    add("--add-defaults", action="store_true", help="cross your grid with the other keys of each default grid")
    add("--each", action="append", default=[], metavar="KEY", help="choose a winner for each value of it, as of stream")
    add(
        "--rank-on",
        choices=["first", "all"],
        default="first",
        help="each stream's first order and seed (default), or the mean over all",
    )
    add("--holdout", type=int, metavar="ROWS", help=f"of each task (default: data.holdout, or else {HOLDOUT_ROWS})")
    add("--extend", type=int, default=EXTENSIONS, metavar="TIMES", help="that a grid may grow (default: %(default)s)")
    options = parse(parser, arguments)
    if options.extend < 0:
        parser.error(f"--extend {options.extend} should be a number from 0 up")
    if options.holdout is not None and options.holdout < 1:
        parser.error(f"--holdout {options.holdout} should be a number of rows from 1 up")

    composer = composer_of(options)
    grid = expand(composer, options.settings, multirun=True)
    is_named = any(choice.key == "study" for choice in grid.points[0].choices)
    if not is_named and {point.settings.study for point in grid.points} == {"default"}:
        # Untuned runs that happen to be there would stand in the winners' tables.
        grid = expand(composer, [*options.settings, f"study={STUDY}"], multirun=True)
    on_slurm = goes_to_slurm(warned(grid))
    asked = TuneOptions(options.each, options.add_defaults, options.rank_on == "all", options.holdout, options.extend)
    return tune(plan_contests(composer, grid.points, asked), on_slurm, config_dirs(options))
