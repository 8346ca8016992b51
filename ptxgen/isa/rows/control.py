"""Control flow, and control of the grid."""

from ptxgen.isa.forms import Family, Form
from ptxgen.isa.needs import HOPPER, only

FAMILIES = (
    Family(
        "Branches",
        "Jump, return or end the thread. `.uni` promises that the whole warp goes one way.",
        Form("bra [.uni]", "target:label"),
        Form("brx.idx [.uni]", "index:u32, targets:label"),
        Form("ret [.uni]"),
        Form("exit"),
    ),
    Family("Calls", "Call a function; the operands are those that it declares.", Form("call [.uni]")),
    Family(
        "Stops and pauses",
        "Abort the grid, stop in a debugger, sleep, or count a profiler event.",
        Form("trap|brkpt"),
        Form("nanosleep .u32", "nanoseconds:u32"),
        Form("pmevent", "event:#u32(0..15)"),
        Form("pmevent .mask", "event:#u32(0..65535)"),
    ),
    Family(
        "Dependent launch",
        "Let the next grid start, or wait until the one before has finished.",
        Form("griddepcontrol .launch_dependents|wait", "", HOPPER),
    ),
    Family(
        "setmaxnreg",
        "Raise or lower the registers of each thread of a warpgroup.",
        Form("setmaxnreg.inc|dec .sync.aligned.u32", "count:#u32(24..256..8)", only("8.0", "90a 100f 110f 120f")),
    ),
)
