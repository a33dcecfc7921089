"""`bitsandbytes.utils`, the outlier tools and the package's constants."""

import bitsandbytes as bnb
import torch
from bitsandbytes import utils
from bitsandbytes.autograd._functions import GlobalOutlierPooler

from . import allowed as A
from .case import both_refuse, case, original_may_fail, randn


@case()
def constants():
    formats = (
        utils.LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING,
        utils.INVERSE_LINEAR_8BIT_WEIGHTS_FORMAT_MAPPING,
    )
    sets = (sorted(bnb.features), sorted(bnb.supported_torch_devices))
    version = bnb.__version__.partition("+")[0]
    return formats, sets, version, bnb.cextension.HIP_ENVIRONMENT, utils.sync_gpu(torch.ones(1))


@case()
def packed_settings():
    packed = utils.pack_dict_to_tensor({"a": 9.5e-05, "b": [1, None], "é": "ü"})
    return packed, utils.unpack_tensor_to_dict(packed)


@case(skip=[("lm_head",), ("0",)], copy_weights=[False, True])
def replacing_layers(skip, copy_weights):
    class Marked(torch.nn.Linear):
        pass

    body = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 3, False))
    model = torch.nn.ModuleDict({"body": body, "lm_head": torch.nn.Linear(3, 2)})
    result = utils.replace_linear(model, Marked, skip, copy_weights)
    return result is model, [type(m).__name__ for m in model.modules()], model.state_dict()


@case(options=[{}, {"reduction_dim": 1}, {"zscore": 1.0}, {"topk": 3}, {"topk": 3, "rdm": True}])
def outlier_dimensions(options):
    weight = randn(64, 96)
    weight[:, 7] *= 9
    weight[:, 9] *= 3
    weight[5] *= 4
    return utils.find_outlier_dims(weight, **options)


@case()
def outlier_pool():
    pool = GlobalOutlierPooler.get_instance()
    pool.initialize()
    for columns, width in (([5, 1], 100), ([2], 50), ([5, 7], 100)):
        pool.add_outliers(torch.tensor(columns), width)
    return pool.get_current_outlier_idx().sort().values, pool.model_dim


@case(spread=[1.0, 1.2, 1.4, 3.0], peak=[5.9, 6.0, 6.1])
def tracing_outliers(spread, peak):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    for index, layer in enumerate(model):
        layer.weight.data[:, index] *= 1.1 * spread
    # The peak is the only outlier of the input, and does not widen its row or its column.
    x = 5.5 * randn(2, 64, 64).sign()
    x[0, 0, 30] = -peak
    x[1] *= torch.linspace(0.2, 1, 64)
    tracer = utils.OutlierTracer.get_instance()
    tracer.initialize(model)
    found = [tracer.get_outliers(model[0].weight), tracer.is_initialized()]
    for _ in range(2):
        model(x)
        found.append([(tracer.get_outliers(m.weight), len(m._forward_pre_hooks)) for m in model])
    return found, tracer.get_hvalue(model[0].weight) == model[0].weight.data_ptr()


@case()
def tracing_a_wide_feature():
    layer, x = torch.nn.Linear(64, 8), randn(128, 64) / 10
    x[:, 20] *= 10
    tracer = utils.OutlierTracer.get_instance()
    tracer.initialize(layer)
    layer(x)
    original_may_fail(A.TRACED_FEATURES)
    assert tracer.get_outliers(layer.weight).tolist() == [20]


class Rounded(bnb.nn.OutlierAwareLinear):
    def quantize_weight(self, w, outlier_idx):
        return w.round().index_copy(1, outlier_idx, w[:, outlier_idx])

    def forward_with_outliers(self, x, outlier_idx):
        return x @ self.weight.t()


@case(returns=[False, True])
def outlier_aware_layer(returns):
    layer, x = Rounded(64, 8), randn(4, 64)
    x[:, 3] *= 50
    utils.OutlierTracer.get_instance().initialize(layer)
    output = layer(x)
    original_may_fail(A.OUTLIER_OUTPUT, returns)
    assert not returns or torch.equal(output, x @ layer.weight.t())
    return layer.weight, layer.outlier_dim, layer.is_quantized


@case(method=["quantize_weight", "forward_with_outliers"])
def outlier_aware_base(method):
    layer = bnb.nn.OutlierAwareLinear(4, 4)
    both_refuse()
    getattr(layer, method)(layer.weight, None)
