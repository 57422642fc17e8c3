"""How figures look, and the colour and marker of each method."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cl_sweep.report.clock_study import ROWS
from cl_sweep.report.finished import Run
from cl_sweep.sweep.config_files import CONF

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
# After the first four, each is the colour that lies farthest in CIELAB from those before it, and shows on white.
PALETTE = """
    #7f7f7f #111111 #0072b2 #d55e00 #9fd720 #ff28a7 #480097 #00dfaf #006808 #871030
    #e7afff #e7bf78 #30d7ff #684800 #f78087 #0070ff #502860 #cf68f7 #ef1040 #ffb700
    #878f10 #005040 #00b748 #a7cfb7 #af6097 #009787 #9f088f #e7b7bf #97cf78 #584038
    #78afff #9f1000 #b77848 #0048a7 #004060 #8f78d7 #688750 #cf2868 #284000 #bf8708
"""
COLOURS = PALETTE.split()
MARKERS = "osD^vPX<>"  # their number shares no factor with that of the colours


@dataclass(frozen=True)
class Look:
    color: str
    marker: str


def method_looks(runs: Sequence[Run]) -> dict[str, Look]:
    """By label. A built-in method looks the same in every report, whichever others are in it.

    Its variants, and users' methods, take a free colour that depends on their label.
    """
    built_in = list(dict.fromkeys([*ROWS, *sorted(path.stem for path in (CONF / "method").glob("*.yaml"))]))
    places: dict[str, int] = {}
    taken: set[int] = set()
    for run in runs:
        if run.label not in places and run.method in built_in and not run.added_schedule:
            place = built_in.index(run.method)
            if place not in taken:
                places[run.label] = place
                taken.add(place)
    for label in sorted({run.label for run in runs} - places.keys()):
        lap = len(taken) // len(COLOURS) * len(COLOURS)  # colours come round again, with other markers
        start = zlib.crc32(label.encode())
        choices = (lap + (start + step) % len(COLOURS) for step in range(len(COLOURS)))
        places[label] = next(place for place in choices if place not in taken)
        taken.add(places[label])
    return {label: Look(COLOURS[at % len(COLOURS)], MARKERS[at % len(MARKERS)]) for label, at in places.items()}
