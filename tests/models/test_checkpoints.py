import argparse
import collections
import os
import pathlib
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from toys import striped

from robench import InputError
from robench.loading.model_and_data import load_model_and_data
from robench.models.architectures import build_architecture
from robench.models.checkpoints import read_checkpoint
from robench.models.weights import Checkpoint


def network():
    return nn.Sequential(
        collections.OrderedDict(conv=nn.Conv2d(3, 2, 3), bn=nn.BatchNorm2d(2), flat=nn.Flatten(), fc=nn.Linear(200, 3))
    )


torch.manual_seed(0)
STATE = {key: value.half().to(value.dtype) for key, value in network().state_dict().items()}
STALE = {key: value + 1 for key, value in STATE.items()}
STATISTICS = {"new_mean": torch.full((3, 1, 1), 0.5), "new_std": torch.full((3, 1, 1), 0.25)}


def under(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def loaded(path, key=None, into=None):
    into = into or network()
    Checkpoint(path, key).load_into(into)
    return into


def holds(model, state):
    return all(map(torch.equal, model.state_dict().values(), state.values()))


MADRY = {
    "model": under("module.model.")
    | under("module.attacker.model.")
    | under("module.normalizer.", STATISTICS)
    | under("module.attacker.normalize.", STATISTICS),
    "schedule": {"milestones": collections.Counter([50])},
}
LAYOUTS = {
    "bare": STATE,
    "DataParallel": under("module."),
    "compiled": {"model": under("_orig_mod.module.")},
    "tutorial": {"model_state_dict": STATE, "optimizer_state_dict": {"state": {0: STALE}}, "loss": torch.ones(())},
    "bystanders": {
        "state_dict": STATE,
        "args": argparse.Namespace(out=pathlib.Path("runs")),
        "best": np.float64(0.5),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
    },
    "Lightning": {"state_dict": under("net.") | {"criterion.weight": torch.ones(3)}, "hyper_parameters": {"lr": 1}},
    "timm": {"state_dict": STALE, "state_dict_ema": under("module.")},
    "averaged beside": {"state_dict": under("model.", STALE) | under("model_ema.module.")},
    "AveragedModel": under("module.") | {"n_averaged": torch.tensor(4)},
    "TRADES": under("module.") | under("module.sub_block1.", STALE),
    "Madry": MADRY,
    "half": {key: value.half() for key, value in STATE.items()},
    "before counters": {key: value for key, value in STATE.items() if "tracked" not in key},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_that_people_hold(tmp_path, layout, zipped):
    torch.save(LAYOUTS[layout], tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    assert holds(loaded(tmp_path / "w.pth"), STATE)


def test_a_checkpoint_from_before_torch_1_6_keeps_its_types_and_shared_values(tmp_path):
    values = torch.arange(12.0)
    state = {"a": values[2:8].view(2, 3).T, "b": values, "c": values.bfloat16(), "d": values > 4, "e": torch.empty(0)}
    torch.save(state, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(tmp_path / "w.pth")[""], state, rtol=0, atol=0)


@pytest.mark.parametrize("kept", [0.01, 0.3, 0.999])
def test_such_a_checkpoint_is_refused_if_it_is_cut_short(tmp_path, kept):
    torch.save(STATE, path := tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="cut short"):
        read_checkpoint(path)


def test_such_a_checkpoint_runs_no_code(tmp_path):
    class Touching:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w').close()",)

    torch.save(STATE | {"extra": Touching()}, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="would run pickled code"):
        read_checkpoint(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_safetensors_and_a_wrapped_network(tmp_path):
    save_file(STATE, tmp_path / "w.bin")
    assert holds(loaded(tmp_path / "w.bin", into=nn.Sequential(nn.Identity(), nn.DataParallel(network()))), STATE)


def test_saved_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(STATE, tmp_path / "w.pth")
    assert b"cuda:3" in (tmp_path / "w.pth").read_bytes()
    assert holds(loaded(tmp_path / "w.pth"), STATE)


def test_lightnings_own_dictionary(tmp_path, monkeypatch):
    name = "lightning.fabric.utilities.data"
    kind = type("AttributeDict", (dict,), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("lightning", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(AttributeDict=kind))
        torch.save({"state_dict": under("model."), "hyper_parameters": kind(lr=1, depth=2)}, tmp_path / "w.ckpt")
    assert holds(loaded(tmp_path / "w.ckpt"), STATE)


def test_a_key_chooses_among_weights(tmp_path):
    torch.save(LAYOUTS["timm"], tmp_path / "w.pth")
    assert holds(loaded(tmp_path / "w.pth", "state_dict"), STALE)
    with pytest.raises(InputError, match="did you mean 'state_dict_ema'"):
        loaded(tmp_path / "w.pth", "statedict_ema")


def test_a_saved_normalisation_applies_once_and_the_callers_weights_stay(tmp_path):
    torch.save(MADRY, tmp_path / "w.pt")
    model = network()
    source = {"weights": tmp_path / "w.pt", "dataset": striped(4)}
    assert load_model_and_data(model, **source).classifier.normalisation == ([0.5] * 3, [0.25] * 3)
    assert load_model_and_data(model, mean=0, std=1, **source).classifier.normalisation == ([0], [1])
    assert not holds(model, STATE)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({key: value for key, value in under("module.").items() if key != "module.fc.bias"}, "missing: fc.bias$"),
        (STATE | {"head.weight": torch.ones(1)}, "unexpected: head.weight$"),
        (under("backbone.") | {"head.weight": torch.ones(1)}, "unexpected: head.weight$"),
        (STATE | {"fc.bias": torch.ones(5)}, r"fc.bias is \(5,\) but should be \(3,\)"),
        ({"epoch": 3}, "holds no state dict"),
    ],
)
def test_a_mismatch_names_the_keys(tmp_path, state, cause):
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path / "w.pth")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_is_refused_and_never_run(tmp_path):
    for content in ({"state_dict": STATE, "extra": MakesFolder(tmp_path / "ran")}, network()):
        torch.save(content, tmp_path / "w.pth")
        with pytest.raises(InputError, match=r"would run pickled code.*state_dict\(\)"):
            loaded(tmp_path / "w.pth")
    with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
        archive.writestr("m/archive_format", "pt2")
        with archive.open("m/data/sample_inputs/model.pt", "w") as member:
            torch.save(MakesFolder(tmp_path / "ran"), member)
    with pytest.raises(InputError, match="would run pickled code"):
        load_model_and_data(tmp_path / "m.pt2")
    assert not (tmp_path / "ran").exists()


def test_what_is_no_checkpoint(tmp_path):
    path = tmp_path / "w.pth"
    with pytest.raises(InputError, match="does not exist"):
        loaded(path)
    torch.save(STATE, path)
    contents = {"cut short": path.read_bytes()[:900], "web page": b"\n<!DOCTYPE html>", "holds nothing": b""}
    for cause, content in (contents | {"Git LFS": b"version https://git-lfs.github.com/spec/v1"}).items():
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            loaded(path)


def test_an_architecture_takes_its_classes_and_channels_from_the_weights(tmp_path):
    trained = build_architecture("wrn-10-1", classes=17, channels=3, size=12).eval()
    save_file(trained.state_dict(), path := tmp_path / "w.safetensors")
    x = torch.rand(2, 3, 12, 12)
    for model, source in [
        (None, {"arch": "wrn-10-1", "weights": path}),
        ("wrn-10-1", {"weights": path}),
        (path, {"arch": "wrn-10-1"}),
    ]:
        loaded = load_model_and_data(model, dataset="digits", image_size=12, samples=2, **source)
        assert torch.equal(loaded.classifier.eval()(x), trained(x))
        assert load_model_and_data(**loaded.origin).checksum == loaded.checksum


def test_the_wrong_resnet18_gets_the_right_one_named(tmp_path):
    save_file(build_architecture("preact-resnet18", classes=3, channels=3, size=12).state_dict(), tmp_path / "w.st")
    with pytest.raises(InputError, match=r"missing: .* It does fit --arch preact-resnet18$"):
        load_model_and_data(None, arch="cifar-resnet18", weights=tmp_path / "w.st", dataset=striped(4))
