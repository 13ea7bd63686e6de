"""Stock models, unchanged, stay on the fast path and agree with the loop."""

import runpy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradclock
from gradclock.torch_ext.batch import map_tensors, widen
from support import CASES, ROOT, Apply, by_definition, hold_samples, norms_of

REAL = {build.__name__: build for build in runpy.run_path(f"{CASES}/real.py")["MODELS"]}
SIZE, WORDS = 3, 50
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "vocab_size": WORDS, "pad_token_id": 0}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8}
TWO_SIDED = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    TWO_SIDED |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}

pytestmark = pytest.mark.filterwarnings("ignore")


def words():
    mask = (torch.arange(7) < torch.tensor([[7], [4], [5]])).long()
    ids = torch.randint(3, WORDS, (SIZE, 7)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def classes():
    return words() | {"labels": torch.randint(2, (SIZE,))}


def spans():
    inputs = {name: t for name, t in words().items() if name != "labels"}
    return inputs | {f"{end}_positions": torch.randint(4, (SIZE,)) for end in ("start", "end")}


def choices():
    inputs = {name: torch.stack([t, words()[name]], 1) for name, t in words().items()}
    return inputs | {"labels": torch.randint(2, (SIZE,))}


def images():
    return {"pixel_values": torch.randn(SIZE, 3, 32, 32), "labels": torch.randint(2, (SIZE,))}


def pixels():
    return images() | {"labels": torch.randint(2, (SIZE, 32, 32))}


def spectra():
    return {"input_features": torch.randn(SIZE, 8, 20), "labels": words()["labels"]}


def sounds():
    return {"input_values": torch.randn(SIZE, 200), "labels": torch.randint(2, (SIZE,))}


WAVES = SMALL | {"conv_dim": [8, 8], "conv_stride": [3, 2], "conv_kernel": [5, 3]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
STAGES = {"depths": [2, 1], "hidden_sizes": [8, 16]}
STOCK = {
    "OPTForCausalLM": (words, SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 8}),
    "BloomForCausalLM": (words, {"vocab_size": WORDS, "hidden_size": 16, "n_head": 2}),
    "GPTNeoXForCausalLM": (words, SMALL),
    "Gemma2ForCausalLM": (words, DECODER),
    "Qwen3ForCausalLM": (words, DECODER),
    "MixtralForCausalLM": (words, DECODER | {"num_local_experts": 4}),
    "MambaForCausalLM": (words, SMALL | {"state_size": 4}),
    "GPT2ForSequenceClassification": (classes, SMALL),
    "BertForPreTraining": (lambda: words() | {"next_sentence_label": classes()["labels"]}, SMALL),
    "RobertaForMaskedLM": (words, SMALL),
    "AlbertForQuestionAnswering": (spans, SMALL | {"embedding_size": 8}),
    "BertForMultipleChoice": (choices, SMALL),
    "DebertaV2ForSequenceClassification": (
        classes,
        SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    ),
    "BartForConditionalGeneration": (words, TWO_SIDED),
    "WhisperForConditionalGeneration": (
        spectra,
        TWO_SIDED | {"num_mel_bins": 8, "max_source_positions": 10},
    ),
    "Wav2Vec2ForSequenceClassification": (sounds, WAVES),
    "Wav2Vec2ForCTC": (lambda: sounds() | {"labels": words()["labels"]}, WAVES),
    "ConvNextForImageClassification": (images, STAGES | {"num_stages": 2}),
    "SwinForImageClassification": (
        images,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "Dinov2ForImageClassification": (images, SMALL | {"image_size": 16, "patch_size": 8}),
    "MobileNetV2ForImageClassification": (images, {"depth_multiplier": 0.1}),
    "SegformerForSemanticSegmentation": (
        pixels,
        STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 8},
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hold(request):
    def hold(model, inputs, targets=None, loss_fn=None):
        inputs, targets = gradclock.arrange(model.to(request.param), inputs, targets)
        samples = gradclock.sample_gradients(model, loss_fn, "layerwise")(inputs, targets)
        with torch.backends.cudnn.flags(enabled=False):  # its RNNs have no backward in eval mode
            hold_samples(samples, by_definition(model, loss_fn, inputs, targets), tolerance)

    tolerance = 1e-4 if request.param == "cpu" else 1e-2  # a GPU convolves in TF32
    return hold


@pytest.mark.parametrize("name", REAL)
def test_a_model_of_the_benchmark(name):
    """In float64, as float32 rounding flips a ReLU of the ResNet on some processors."""
    model, inputs, targets, loss_fn = REAL[name](3)
    inputs, targets = map_tensors(widen, (inputs, targets))
    clip = gradclock.clipped_sum(model.double(), loss_fn, max_norm=0.5)
    total, expected = clip(inputs, targets), by_definition(model, loss_fn, inputs, targets)
    factors = (0.5 / norms_of(expected)).clamp(max=1)
    assert (clip.method, clip.refusals) == ("layerwise", {})
    for name, rows in expected.items():
        torch.testing.assert_close(total[name], torch.tensordot(factors, rows, 1))


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_architecture(hold, name):
    kind, (inputs, settings) = getattr(transformers, name), STOCK[name]
    hold(kind(kind.config_class(**settings)).eval(), inputs())


def test_a_checkpointed_model(hold):
    model, inputs, _, _ = REAL["llama_lora"](3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    hold(model.train(), inputs)


def test_without_noise_the_private_training_example_takes_the_loops_steps():
    train, ends = runpy.run_path(f"{ROOT}/examples/private_training.py")["train"], []
    for method in ("layerwise", "loop"):
        torch.manual_seed(0)
        model, data, _, _ = REAL["gpt2"](3)
        before = model.lm_head.weight.clone()
        sizes = [len(losses) for losses, _ in train(model, data, 8, 0.0, method)]
        ends.append(model.lm_head.weight - before)
    assert {0, 1, 2} <= set(sizes) and ends[0].norm() > 1e-3
    torch.testing.assert_close(*ends, rtol=1e-3, atol=1e-7)


def packed(x, rnn):
    lengths = (x[:, :, 0] > 0).sum(1).clamp(min=1).cpu()
    states, _ = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(states, batch_first=True)[0].sum(1)


def last_state(x, rnn):
    states = rnn(x.transpose(0, 1))[1]
    return (torch.cat(states, 2) if isinstance(states, tuple) else states).sum(0)


@pytest.mark.parametrize("use", [packed, last_state])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(4, 4, 2, bidirectional=True),
        lambda: nn.LSTM(4, 4, bias=False),
        lambda: nn.LSTM(4, 6, proj_size=4),
        lambda: nn.GRU(4, 4, 2, bidirectional=True),
        lambda: nn.RNN(4, 4, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer(hold, layer, use):
    hold(Apply(use, layer()), torch.randn(4, 4, 4), torch.randn(4, 1), lambda y, t: (y * t).sum())


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}, {"kdim": 4, "batch_first": True}])
def test_torchs_own_attention(hold, options, need_weights):
    def attend(x, layer):
        x = x if layer.batch_first else x.transpose(0, 1)
        y, _ = layer(x, x[..., : layer.kdim], x.cos(), need_weights=need_weights)
        return y if layer.batch_first else y.transpose(0, 1)

    model = Apply(attend, nn.MultiheadAttention(6, 3, **options))
    hold(model, *torch.randn(2, 3, 3, 6), nn.MSELoss())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_recommender(hold, mode):
    def score(ids, users, history, items, bias):
        taste = users(ids[:, 0]) + history(ids[:, 1:])
        return (taste * items(ids[:, 1])).sum(1) + bias(ids[:, 1])[:, 0]

    tables = nn.Embedding(9, 4, sparse=True), nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2)
    model = Apply(score, *tables, nn.Embedding(9, 4), nn.Embedding(9, 1))
    hold(model, torch.randint(9, (6, 5)), torch.rand(6), nn.BCEWithLogitsLoss())
