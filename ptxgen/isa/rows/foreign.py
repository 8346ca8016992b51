"""Forms that are checked and simulated in other compilers' PTX, but that the builder does not write."""

from ptxgen.isa.forms import Form
from ptxgen.isa.needs import only
from ptxgen.isa.rows.memory import EIGHT_NARROW_ELEMENTS

RETIRED = "Only for a `.target` below sm_70, or a `.version` below 6.4. It acts on the lanes that are active."
_LAST_TARGET = only("6.3", "75")

FOREIGN_FORMS = (
    Form("vote .all|any|uni.pred", "d:pred = a:pred", _LAST_TARGET, note=RETIRED),
    Form("vote .ballot.b32", "d:u32 = a:pred", _LAST_TARGET, note=RETIRED),
    Form("shfl .up|down|bfly|idx.b32", "d:T|pred? = a:T, lane:b32, clamp:b32", _LAST_TARGET, note=RETIRED),
    *EIGHT_NARROW_ELEMENTS,
)
