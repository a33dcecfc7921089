"""Our adapters in peft, and peft's in `bnb eval` and `bnb merge`."""

import math
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

CONTEXT, WINDOWS = 128, 2
TEXT = topics["specialnames"][:20_000]


@pytest.fixture(scope="module")
def source():
    patterns = ["*config.json", "tokenizer.json", "vocab.json", "merges.txt", "model.safetensors"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )


def nf4(source):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return load(source, quantization_config=config)


def their_perplexity(model, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(TEXT, add_special_tokens=False).input_ids[: CONTEXT * WINDOWS]
    windows = torch.tensor(tokens).view(WINDOWS, CONTEXT)
    with torch.no_grad():
        return math.exp(model.eval()(input_ids=windows, labels=windows).loss)


def our_perplexity(bnb, model, text, *flags):
    windows = ["--context", CONTEXT, "--windows", WINDOWS]
    return bnb("eval", model, "--text", text, *windows, *flags)["perplexity"]


@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_loads_our_adapter(bnb, source, text, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    bnb("finetune", source, adapter, "--data", text, "--steps", 8, "--context", CONTEXT)
    ours = our_perplexity(bnb, source, text, "--quant", "nf4", "--adapter", adapter)
    assert ours < 0.95 * our_perplexity(bnb, source, text, "--quant", "nf4")
    theirs = their_perplexity(peft.PeftModel.from_pretrained(nf4(source), adapter), source)
    print(f"perplexity: ours {ours:.4f}, peft's {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)

    bnb("merge", source, adapter, merged, "--quant", "nf4")
    assert their_perplexity(load(merged), source) == pytest.approx(ours, rel=0.001)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "lora_alpha": 16},
        {
            "target_modules": ["q_proj", "v_proj", "down_proj"],
            "layers_to_transform": list(range(3, 20)),
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3},
            "alpha_pattern": {r"layers\.1\d\.mlp.down_proj": 24},
        },
    ],
    ids=["plain", "patterns"],
)
def test_we_load_pefts_adapter(bnb, source, text, tmp_path, settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(nf4(source), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapter = tmp_path / "adapter"
    model.save_pretrained(adapter)
    ours = our_perplexity(bnb, source, text, "--quant", "nf4", "--adapter", adapter)
    assert ours > 1.05 * our_perplexity(bnb, source, text, "--quant", "nf4")
    theirs = their_perplexity(model, source)
    print(f"perplexity: ours {ours:.4f}, peft's {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005)
