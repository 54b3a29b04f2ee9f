import ast
from collections import Counter

from tests.test_packaging import source_files


def test_no_two_types_share_a_name():
    trees = (ast.parse(file.read_text()) for _, file in source_files() if file.suffix == ".py")
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
