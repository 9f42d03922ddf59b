"""`harness.install()`, for a script, a REPL or a notebook. pytest and `pto-harness run` do the same by themselves."""

from harness import engines, standin
from harness.core.config import Inherited, RunConfig, set_default_config
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS, DEFAULT_PLATFORM


def install(platform: str | None = None, *, engine: str | None = None) -> None:
    """Make `import pypto.language` work in this process. Call it before that import.

    Where the real toolchain is installed it is left in place, unless `engine` is "embedded". `platform` and `engine`
    become the defaults of direct calls and of `TestRunner`.
    """
    if platform or engine:
        chosen = choose("PyPTO platform", platform or DEFAULT_PLATFORM, ALL_PLATFORM_IDS)
        config = RunConfig(platform=Inherited(chosen), engine=engine or "auto")
        engines.choose_engine(config.engine, chosen)  # A card is never silently simulated.
        set_default_config(config)
    standin.provide(engine or "auto")
