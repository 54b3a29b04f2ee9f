import json
import zipfile

import pytest
import torch

from normfuse.errors import NormfuseError
from normfuse.formats import cuda_bundle
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import bundle
from normfuse.kernels.cuda.build import program_for
from normfuse.runtime.torch import operator_call
from tests.gpu.catalogue import TESTED

ROWS = TESTED["rows"]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_loaded", {})
    assert bundle.write([ROWS, TESTED["planes"], ROWS], "sm_80", tmp_path / "kernels.zip") == 2
    return tmp_path / "kernels.zip"


def test_serves_the_gpus_that_its_code_runs_on(path):
    bundle.load(path)
    assert bundle.find(ROWS, 80) == bundle.find(ROWS, 89) == program_for(ROWS, "sm_80")
    assert bundle.find(ROWS, 90) is bundle.find(TESTED["slabs"], 80) is None


@pytest.mark.parametrize("architecture", ["sm_75", "h100", "compute_90", ""])
def test_refuses_an_unknown_architecture(tmp_path, architecture):
    with pytest.raises(NormfuseError, match="use one of sm_80"):
        bundle.write([ROWS], architecture, tmp_path / "kernels.zip")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:5000] + bytes(8) + b[5008:]]
)
def test_refuses_a_damaged_bundle_whole(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(NormfuseError, match="not a readable kernel bundle"):
        bundle.load(path)
    assert bundle.find(ROWS, 80) is None


def test_refuses_another_version(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("normfuse-bundle.json", json.dumps({"version": 0}))
    with pytest.raises(NormfuseError, match="version 0"):
        bundle.load(path)


def test_a_models_variants_cover_every_layout():
    variant = TESTED["planes-with-all"]

    class Model(torch.nn.Module):
        def forward(self, x, vector):
            operator, arguments = operator_call(variant.spec, [x, vector, x, vector, vector, x, x])
            return operator(*arguments)

    program = torch.export.export(Model(), (torch.ones(2, 8, 3, 3).half(), torch.ones(8).half()))
    assert {variant, Variant(variant.spec)} <= set(bundle.variants_for(bundle.specs_in(program)))


def test_damage_to_any_byte_of_the_directory_is_harmless_or_refused(path):
    content, refused = path.read_bytes(), 0
    for position in range(content.index(b"PK\1\2"), len(content)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0xFF]) + content[position + 1 :])
        try:
            assert ROWS in cuda_bundle.read(path)[0]
        except NormfuseError:
            refused += 1
    assert refused
