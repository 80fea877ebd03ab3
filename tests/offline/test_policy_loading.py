import zipfile

import pytest
import torch
from torch import nn

from tdtorch.offline.policy_loading import resolve_policy


class DictPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 2, 3), nn.Linear(10, 4)

    def forward(self, obs):
        image, cell = obs["image"], obs["pair"][1]
        features = self.convolution(image / 255).relu().flatten(1)
        first, second = self.head(torch.cat([features, nn.functional.one_hot(cell, 2)], 1)).chunk(
            2, 1
        )
        return first.clamp(-torch.inf, 0.1) + second.max(1, keepdim=True).values * obs["pair"][0]


def create_obs(row_count):
    image = torch.randint(255, (row_count, 1, 4, 4), dtype=torch.uint8)
    return {"pair": (torch.randn(row_count, 1), torch.randint(2, (row_count,))), "image": image}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    module, path, axis = (
        DictPolicy(),
        tmp_path_factory.mktemp("export") / "policy.pt2",
        {0: torch.export.Dim("batch")},
    )
    shapes = {"pair": (axis, axis), "image": axis}
    torch.export.save(torch.export.export(module, (create_obs(3),), dynamic_shapes=(shapes,)), path)
    return module, path


def rewrite_archive(source, target, old, new):
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(target, "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, archive.read(name).replace(old, new))
    return str(target)


def test_exported_policy_matches_its_module_without_unpickling(exported, monkeypatch):
    monkeypatch.setattr(torch, "load", pytest.fail)
    module, path = exported
    obs = dict(reversed(create_obs(7).items()))
    assert torch.equal(resolve_policy(str(path))(obs), module(obs))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "is a pickled object"),
        (b"torch.ops.aten.relu.default", b"builtins.print", "builtins.print is not supported"),
        (b"aten.relu.default", b"aten.from_file.default", "from_file.default is not supported"),
        (b"graph_module", b"other", "cannot read .* as an exported policy"),
    ],
)
def test_programs_that_need_more_than_tensor_operators_are_rejected(
    exported, tmp_path, old, new, message
):
    with pytest.raises(ValueError, match=message):
        resolve_policy(rewrite_archive(exported[1], tmp_path / "edited.pt2", old, new))
