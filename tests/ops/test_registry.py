from importlib import import_module
from pathlib import Path

import opkit
import optable


def test_every_op_has_a_test():
    for path in Path(__file__).parent.glob("test_*.py"):
        import_module(path.stem)
    assert [op.spellings[0] for op in optable.public_ops() if op not in opkit.CLAIMED] == []


def test_the_table_in_the_docs_is_current():
    assert optable.PAGE.read_text() == optable.page(), "run: python tests/ops/optable.py"
