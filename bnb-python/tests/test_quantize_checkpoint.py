"""`bnb quantize` from Python."""

from pathlib import Path

import bitsandbytes as bnb
import pytest
import torch
import transformers
from tiny_clients import load

MODEL = Path(__file__).parents[2] / "bnb-llm/tests/fixtures/llama"
CALIBRATE = {"calibrate": True, "calibration_tokens": 512}


def test_plain_codes_are_those_of_loading(tmp_path):
    report = bnb.quantize_checkpoint(MODEL, tmp_path, double_quant=True)
    assert report["bytes_out"] < report["bytes_in"]
    found = load(tmp_path).state_dict()
    expected = load(MODEL, "Linear4bit").state_dict()
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(found[key], expected[key])
    with pytest.raises(FileExistsError, match="force=True"):
        bnb.quantize_checkpoint(MODEL, tmp_path)
    bnb.quantize_checkpoint(MODEL, tmp_path, "int8", force=True)
    assert load(tmp_path).state_dict()[key].dtype == torch.int8


class NovelConfig(transformers.PreTrainedConfig):
    model_type = "novel"


class NovelModel(transformers.PreTrainedModel):
    """Nothing in its names tells which matrices are linear layers."""

    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        self.first = torch.nn.Embedding(8, 64)
        self.second = transformers.pytorch_utils.Conv1D(128, 64)
        self.third = torch.nn.Linear(128, 64)
        self.last = torch.nn.Linear(64, 8, bias=False)
        self.post_init()


def test_the_installed_library_is_asked_about_a_type_that_the_table_lacks(tmp_path):
    NovelModel(NovelConfig()).save_pretrained(tmp_path / "float")
    with (
        pytest.warns(UserWarning, match="cannot build"),
        pytest.raises(ValueError, match="`novel`"),
    ):
        bnb.quantize_checkpoint(tmp_path / "float", tmp_path / "nf4")
    transformers.AutoConfig.register("novel", NovelConfig)
    transformers.AutoModel.register(NovelConfig, NovelModel)
    bnb.quantize_checkpoint(tmp_path / "float", tmp_path / "nf4")
    found = NovelModel.from_pretrained(tmp_path / "nf4").state_dict()
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    expected = NovelModel.from_pretrained(tmp_path / "float", quantization_config=config)
    torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=0)
    assert {key for key in found if key.endswith("absmax")} == {
        "second.weight.absmax",
        "third.weight.absmax",
    }


def test_calibration_lowers_the_divergence_and_can_be_interrupted(tmp_path):
    def interrupt(phase, done, total):
        if phase == "calibrating" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bnb.quantize_checkpoint(MODEL, tmp_path / "out", progress=interrupt, **CALIBRATE)
    report = bnb.quantize_checkpoint(MODEL, tmp_path / "out", **CALIBRATE)
    assert report["kl"] < report["plain_kl"]
    assert load(tmp_path / "out")(torch.tensor([[1, 2]])).logits.isfinite().all()


def test_transformers_loads_the_layout_that_calibration_chose(tmp_path):
    layout = bnb.quantize_checkpoint(MODEL, tmp_path, bits=7, **CALIBRATE)["layout"]
    assert layout["in_float"] and 32 in layout["block_sizes"]
    model = load(tmp_path)
    for name in layout["in_float"]:
        assert type(model.get_submodule(name.removesuffix(".weight"))) is torch.nn.Linear
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "nf3"}, "nf3"),
        ({"quant": "int8", "double_quant": True}, "need nf4 or fp4"),
        ({"quant": "int8", "calibrate": True}, "for nf4 and fp4"),
        ({"seed": 1}, "need calibrate=True"),
        ({"calibrate": True, "calibration_tokens": 3}, "calibration_tokens"),
        ({"calibrate": True, "bits": 3}, "from 4.13 to 8 bits"),
        ({"calibrate": True, "bits": 5, "block_size": 64}, "block_size"),
        ({"model": "no/such/folder"}, "no/such/folder"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        bnb.quantize_checkpoint(**{"model": MODEL, "out": tmp_path} | options)
