"""`pypto.language`."""

from harness.language.namespace import names
from harness.standin.jit import JITFunction, jit

NAMES = {**names(), "jit": jit, "JITFunction": JITFunction}
