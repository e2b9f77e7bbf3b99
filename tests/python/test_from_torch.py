"""Each module is compared with PyTorch itself, in float64."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from common import close, normal, sweep
from torch import nn
from torch.nn import functional as f

import shardwright as sw


class Formula(nn.Module):
    """Gives `function(w * x)`, so that every operator's gradient reaches a parameter."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.tensor(normal(*shape, seed=1)))

    def forward(self, x):
        return self.function(self.w * x)


def flat(outputs):
    return [y for y in torch.utils._pytree.tree_leaves(outputs) if isinstance(y, torch.Tensor)]


def loss_of(outputs, weights):
    pairs = zip(outputs, weights, strict=True)
    return sum((y * w).sum() for y, w in pairs if "float" in str(y.dtype))


def agrees(module, *inputs, tolerance=1e-10, **options):
    """In its outputs, its gradients, and its state after a step."""
    module = module.double()
    model = sw.from_torch(module, inputs)
    feeds = {tensor.name: x for tensor, x in zip(model.inputs, inputs, strict=True)}
    tensors = [torch.tensor(x) for x in inputs]
    for got, expected in zip(
        sw.forward(model.outputs, feeds), flat(copy.deepcopy(module).eval()(*tensors)), strict=True
    ):
        assert got.dtype == expected.detach().numpy().dtype
        close(got, expected.detach().numpy(), tolerance)
    weights = [normal(*y.shape, seed=2) for y in model.outputs]
    trained = copy.deepcopy(module)
    loss_of(flat(trained(*tensors)), map(torch.tensor, weights)).backward()
    torch.optim.SGD(trained.parameters(), 1).step()
    plan = sw.plan(loss_of(model.outputs, weights), sw.optim.SGD(1), precision="fp64", **options)
    with sw.launch(plan, "cpu") as job:
        job.step(feeds)
        module.load_state_dict(model.state_dict(job.parameters()))
    torch.testing.assert_close(
        module.state_dict(), trained.state_dict(), rtol=tolerance, atol=tolerance
    )
    return model


def ops_in(model):
    return {primitive.name for primitive in model.graph.primitives()}


def written(x):
    y = x.clone()
    y[:, 1] = x[:, 2] * 2
    y[1:3, ::2] += 1
    y[[0, -1], :, [1, 2]] = x[0, :, 0]
    y[:, [3, 0]] = 0.5 * x[:, :2]
    y[:, torch.tensor([True, False, False, False])] = 2
    y[x > 1] = -1
    return y.index_put((torch.tensor([1, 1]),), x[:2], accumulate=True)


def stopped(x):
    with torch.no_grad():
        scale = x.exp()
    return x * scale + x * x.detach()


def attended(x):
    later = torch.ones(4, 4).triu(1).bool()
    attend = f.scaled_dot_product_attention
    q = x.reshape(2, 2, 4, 6)
    return [
        attend(q, q, q, mask) for mask in (None, ~later, later.T | q[..., :4].gt(0), q[..., 2:])
    ]


IDS = torch.tensor([[0, 3, 1, 1, 2, 0], [2, 2, 0, 1, 3, 3]] * 2)
CLASS_WEIGHTS = torch.tensor([0.5, 1, 2, 3]).double()
UNARY = (
    "neg abs sign floor ceil round trunc reciprocal exp expm1 sin cos tan atan erf erfc exp2 sinh"
)
UNARY += " cosh asinh square sigmoid tanh frac isnan"
ON_THE_UNIT = "sqrt rsqrt log log1p log2 log10 asin acos atanh logit"
ACTIVATIONS = "relu relu6 silu mish gelu elu selu celu leaky_relu softplus softsign hardtanh"
ACTIVATIONS += " hardswish logsigmoid tanhshrink softshrink hardshrink glu normalize"
FORMULAS = {
    "math": lambda x: (
        [getattr(torch, name)(x) for name in UNARY.split()]
        + [getattr(torch, name)(x.sigmoid()) for name in ON_THE_UNIT.split()]
    ),
    "activations": lambda x: (
        [getattr(f, name)(x) for name in ACTIVATIONS.split()]
        + [f.gelu(x, approximate="tanh"), f.prelu(x, x[0, :, 0]), x.softmax(1), x.log_softmax(0)]
    ),
    "arithmetic": lambda x: [
        *(2 - x, 2 / x, 2**x, x**3, x % 0.7, x.fmod(0.7), torch.add(x, x[0], alpha=3)),
        *(x.div(0.3, rounding_mode="trunc"), (x * 9).long().div(2, rounding_mode="trunc")),
        *((x * 9).int() // 2, x.clamp(-0.5, 0.2), x.clamp(x[0], x[1]), x.lerp(x[0], 0.3)),
        *(torch.where((x > 0) & ~(x >= 1), x, 0.5), x.masked_fill(x < 0, 2), x.maximum(x[1])),
        *(torch.atan2(x, x[0]), torch.zeros_like(x) + x.new_ones(6), x * torch.arange(6)),
    ],
    "reductions": lambda x: [
        *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(1), x.prod(2), x.amax(1), x.min(), x.var(1)),
        *(*x.max(1), *x.min(2, True), x.std(correction=0), *torch.var_mean(x, 0), x.logsumexp(1)),
        *(
            x.norm(),
            x.norm(1, 2),
            x.argmax(),
            x.argmin(1),
            (x > 0).any(1),
            (x > 0).all(),
            x.cumsum(1),
        ),
        *(x.cumprod(2), *x.topk(2), *x.topk(2, 1, largest=False), *x.sort(), (x > 0).sum(1)),
    ],
    "shapes": lambda x: [
        *(x.flatten(1), x.mT, x.movedim(0, 2), x[None, 1:, -1, ::2], x[:, :1].expand(-1, 3, -1)),
        *(x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x.flip(0, 2), x.roll(1, 2), x.roll(3)),
        *(x.tril(1), *x.chunk(4, 2), *x.unbind(1), torch.stack([x, x], -1), x.diagonal(1, 1, 2)),
        *(x.diagonal(-1), x.unfold(1, 2, 1), torch.cat([x, torch.tensor([]), x[:, :1]], 1)),
        *(f.pad(x, (1, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        f.pixel_shuffle(x, 2),
    ],
    "indexing": lambda x: [
        *(x[IDS], x[:, IDS[0], [0, 1, 2, 3, 4, -1]], x[torch.arange(4), x[:, 0, :4].argmax(1)]),
        *(x[torch.arange(4)[:, None], torch.arange(4)], x[torch.arange(4), torch.arange(4)]),
        *(x[0].gather(0, IDS), written(x)),
        *(x.index_select(2, IDS[1]), x[0].scatter_add(0, IDS, x[1]), x[0].scatter(0, IDS[:2], 1.5)),
        *(x.index_add(2, IDS[0], x, alpha=2), f.one_hot(x.argmax(1), 4)),
        *(f.embedding(IDS, x[0], padding_idx=1), f.embedding_bag(IDS, x[0], padding_idx=1)),
        f.embedding_bag(IDS[0], x[0], torch.tensor([0, 1, 1]), mode="sum"),
    ],
    "products": lambda x: [
        *(x @ x.mT, x[0] @ x[1, 0], torch.einsum("abc,adc->bd", x, x), x[0, 0].outer(x[1, 1])),
        *(torch.addmm(x[0, 0, :4], x[1], x[2].T, beta=2, alpha=3), f.linear(x, x[0]), *attended(x)),
        f.cosine_similarity(x, x.flip(0)),
    ],
    "images": lambda x: [
        *(f.conv1d(x, x[:, :2, :3], groups=2, padding="same"), f.conv_transpose1d(x, x, stride=2)),
        *(f.max_pool1d(x, 2), *f.max_pool2d(x, 3, 2, 1, return_indices=True), f.avg_pool2d(x, 2)),
        *(f.adaptive_avg_pool2d(x, (3, 4)), f.adaptive_max_pool2d(x, 3), f.unfold(x[None], 2)),
        *(
            f.interpolate(x[None], (5, 9), mode=m)
            for m in ("nearest", "bilinear", "bicubic", "area")
        ),
        f.interpolate(x, scale_factor=1.7, mode="linear", align_corners=True),
        *(f.instance_norm(x), f.group_norm(x, 2, bias=x[0, :, 0]), f.rms_norm(x, (6,))),
    ],
    "losses": lambda x: [
        *(f.cross_entropy(x, IDS, label_smoothing=0.1), f.cross_entropy(x, x.flip(0).softmax(1))),
        *(
            f.cross_entropy(x, IDS, CLASS_WEIGHTS, ignore_index=2),
            f.nll_loss(x, IDS, reduction="sum"),
        ),
        *(loss(x, x.flip(0)) for loss in (f.mse_loss, f.l1_loss, f.smooth_l1_loss, f.huber_loss)),
        f.binary_cross_entropy(x.sigmoid(), (x > 1).double()),
        f.binary_cross_entropy_with_logits(x[0], IDS.double() / 4, pos_weight=IDS[0].double()),
    ],
    "stopped gradients": stopped,
}


@pytest.mark.parametrize(
    "name", sweep(FORMULAS, quick=["arithmetic", "shapes", "products", "losses"])
)
def test_operators_agree(name):
    agrees(Formula(FORMULAS[name], 4, 4, 6), normal(4, 4, 6))


class Twice(nn.Sequential):
    def forward(self, x):
        return super().forward(super().forward(x))


@pytest.mark.parametrize("devices", [1, 2])
def test_batch_norm_keeps_its_statistics_over_the_whole_batch(devices):
    norm = nn.BatchNorm2d(4, momentum=0.3)
    module = Twice(nn.Conv2d(2, 4, 3), norm, nn.ConvTranspose2d(4, 2, 2, 2))
    agrees(module, normal(4, 2, 5, 5), devices=devices, mode="data_parallel")
    assert norm.num_batches_tracked == 2


def test_a_module_in_evaluation_mode_stays_so_and_allows_micro_batches():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    module[1].running_mean += 1
    model = agrees(module, normal(4, 3))
    plan = sw.plan(model.outputs[0].sum(), sw.optim.SGD(), num_micro_batches=2)
    assert plan.verify({"input": normal(4, 3)}).error < 1e-12


def test_transformer_layers_arrive_as_fused_ops():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model = agrees(layer, normal(4, 5, 8), devices=2, mode="auto")
    assert {"ScaledDotProductAttention", "LayerNorm"} <= ops_in(model)
    assert "Softmax" not in ops_in(model)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    agrees(kind(3, 4, batch_first=True, bidirectional=True), normal(2, 3, 3))


def test_a_language_model_keeps_its_tied_weights_and_its_checkpointing():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 20}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    module = transformers.LlamaForCausalLM(config)
    module.activation_checkpointing_enable()
    # It computes its norms and its angles in float32, whatever its type.
    model = agrees(module, IDS.numpy(), tolerance=1e-4)
    plan = sw.plan(model.outputs[0].sum(), sw.optim.SGD())
    assert re.search(r"layers\.0\.mlp\.up_proj.*recomputed", str(plan))
    assert [y.name for y in model.inputs + model.outputs] == ["input_ids", "logits"]
    names = [one.name for one in model.graph.parameters()]
    assert "model.embed_tokens.weight" in names
    assert "lm_head.weight" not in names


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused, self.free = (nn.Linear(3, 3) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("offset", torch.ones(3), persistent=False)

    def forward(self, x):
        self.total += x.sum(0)
        return {"y": self.frozen(self.free(x)) + self.offset + self.total}


def test_frozen_and_unused_parameters_stay_and_buffers_change():
    model = agrees(Stateful(), normal(4, 3))
    assert [one.name for one in model.graph.buffers()] == ["total"]


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25)])
def test_dropout_drops_in_training_only(layer):
    x = np.ones((50, 40, 2))
    module = Formula(layer, 50, 40, 2)
    model = sw.from_torch(module, x)
    close(sw.forward(model.outputs[0], {"x": x}), module.w.detach().numpy())
    with sw.launch(sw.plan(model.outputs[0].sum(), sw.optim.SGD(), precision="fp64")) as job:
        mask = job.gradients({"x": x})["w"]
    close(np.unique(mask), [0, 4 / 3])
    assert abs((mask == 0).mean() - 0.25) < 0.04
    assert (mask[..., 0] == mask[..., 1]).all() == isinstance(layer, nn.Dropout1d)


def test_nodes_have_their_modules_paths_and_take_marks():
    block = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4, bias=False))
    model = sw.from_torch(nn.Sequential(block, copy.deepcopy(block)), torch.zeros(2, 4))
    names = [one.instance_name for one in model.graph.primitives("1.*")]
    assert len(names) == 4
    assert [one.name for one in model.graph.primitives("1.0*")] == ["MatMul", "Add"]
    for up in model.graph.primitives("?.0"):
        up.shard(((1, 1), (2, 1)))
    plan = sw.plan(model.outputs[0].sum(), sw.optim.SGD(), devices=2)
    assert plan.collectives()
    assert plan.verify({"input": normal(2, 4)}).error < 1e-12


def test_inputs_are_named_as_in_forward_and_other_arguments_are_fixed():
    class Many(nn.Module):
        def forward(self, pair, Scale=1, **more):
            return pair[0] * Scale - pair[1], None, more["z"] * 2

    x = torch.zeros(2, 3)
    model = sw.from_torch(Many(), {"z": x[0], "Scale": 3, "pair": (x, x)})
    feeds = {"pair.0": np.ones((2, 3)), "pair.1": np.full((2, 3), 5), "z": np.arange(3)}
    assert {one.name for one in model.inputs} == set(feeds)
    assert [one.name for one in model.outputs] == ["output.0", "output.2"]
    first, last = sw.forward(model.outputs, feeds)
    close(first, np.full((2, 3), -2))
    close(last, [0, 2, 4])


def test_everything_unsupported_is_listed_at_once_with_its_nodes():
    inner = Formula(lambda x: x.lgamma().sin().lgamma().digamma() + x[x > 0].sum(), 3)
    with pytest.raises(ValueError, match="not supported") as raised:
        sw.from_torch(nn.Sequential(nn.Identity(), inner), normal(3))
    assert str(raised.value).splitlines()[1:] == [
        "  aten.lgamma: 1.lgamma, 1.lgamma_1",
        "  aten.digamma: 1.digamma",
        "  aten.index.Tensor (its result is a number or a shape that depends on data): 1.index",
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
)
def test_control_flow_that_depends_on_data_is_refused(function):
    with pytest.raises(ValueError, match=r"control flow (that )?depends on data"):
        sw.from_torch(Formula(function, 3), normal(3))


def test_bad_arguments_name_themselves():
    with pytest.raises(TypeError, match="module"):
        sw.from_torch(torch.sin, normal(3))
    with pytest.raises(TypeError, match="example_inputs do not fit"):
        sw.from_torch(nn.ReLU(), {"x": normal(3)})
    with pytest.raises(ValueError, match='batch_dims names "x", but the inputs are: input'):
        sw.from_torch(nn.ReLU(), normal(3), batch_dims={"x": 0})
    with pytest.raises(ValueError, match="PyTorch cannot export"):
        sw.from_torch(nn.Linear(2, 2), torch.zeros(3))
