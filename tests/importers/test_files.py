import argparse
import zipfile

import pytest
import torch

import supple
from supple.errors import FileError
from tests.support.foreign import FastSac


def refused(path, message):
    with pytest.raises(FileError, match=message) as caught:
        supple.import_checkpoint(path)
    assert str(path) in str(caught.value)


def test_what_is_no_checkpoint(tmp_path):
    refused(tmp_path / "absent.pt", "No such file")
    refused(tmp_path, "Is a directory")
    for content in (b"", b"version https://git-lfs"):
        (tmp_path / "text.pt").write_bytes(content)
        refused(tmp_path / "text.pt", "not a checkpoint.*UniLab and holosoma.*Stable-Baselines3")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    refused(tmp_path / "other.zip", "a zip, but not of a checkpoint")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_export(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)).save(tmp_path / "policy.pt")
    refused(tmp_path / "policy.pt", "TorchScript")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.zeros(3), "holds a Tensor, and no FastSAC actor"),
        ({"model_state_dict": {}, "iter": 3}, r"\['model_state_dict', 'iter'\], and no FastSAC actor"),
        ({"actor": {"net.0.weight": torch.zeros(2, 2)}, "actor_target": {}}, "no FastSAC actor"),
        ({"actor": None}, "damaged"),
    ],
)
def test_another_algorithms_file(content, message, tmp_path):
    torch.save(content, tmp_path / "model.pt")
    refused(tmp_path / "model.pt", message)


def test_a_file_cut_short_or_with_a_flipped_bit(tmp_path):
    source = FastSac()
    path = source.save(tmp_path)
    content = bytearray(path.read_bytes())
    path.write_bytes(content[: len(content) // 2])
    refused(path, "damaged: its end is missing")
    content[content.index(source.actor.fc_mu.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(content)
    refused(path, "damaged.*CRC")


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    path = tmp_path / "model.pt"
    torch.save(FastSac("holosoma").content() | {"args": argparse.Namespace(gamma=0.9)}, path)
    refused(path, r"argparse\.Namespace, which would need unpickling")
    torch.save(FastSac().content() | {"extra": LeavesAMark(tmp_path / "mark")}, path)
    refused(path, "would need unpickling")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c["args"].update(use_cnn_encoder=True), "use_cnn_encoder"),
        (lambda c: c["args"].update(gamma=7), "settings that supple cannot use.*`gamma` got 7"),
        (lambda c: c.pop("qnet_target_state_dict"), "lacks 'qnet_target_state_dict'"),
        (lambda c: c["actor_state_dict"].pop("net.3.bias"), r"lacks 'net\.3\.bias'"),
        (lambda c: c["actor_state_dict"].update({"encoder.0.weight": torch.ones(1)}), r"layers.*'encoder\.0\.weight'"),
        (lambda c: c["actor_state_dict"].update({"net.3.weight": torch.ones(8, 9)}), "damaged"),
        (lambda c: c["qnet_state_dict"].update(q_support=torch.linspace(-1, 1, 7)), "do not fit"),
        (lambda c: c["actor_state_dict"]["net.0.bias"].fill_(torch.nan), "not finite"),
        (lambda c: c["obs_normalizer_state"]["_mean"].fill_(torch.inf), "not finite"),
        (lambda c: c["q_optimizer_state_dict"]["param_groups"][0]["params"].pop(), "damaged"),
    ],
)
def test_an_unsupported_or_inconsistent_checkpoint(spoil, message, tmp_path):
    source = FastSac("holosoma", normalized=["policy", "critic"])
    source.update(*source.experience(1))
    content = source.content()
    spoil(content)
    torch.save(content, tmp_path / "model.pt")
    refused(tmp_path / "model.pt", message)
