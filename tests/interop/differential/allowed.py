"""Every way in which ours may differ from the original. `docs/python.md` must name each."""

from dataclasses import dataclass

import torch

DIFFERENCES = {}


@dataclass(frozen=True)
class Difference:
    # Words of the manual, which also serve as the difference's name.
    manual: str
    reason: str
    # For floats the relative L2 error, and for integers the share that are unequal.
    error: float = 0.0

    def __post_init__(self):
        assert DIFFERENCES.setdefault(self.name, self) is self

    @property
    def name(self):
        return f"{self.manual} ({self.error})"


# Rounding.
_NEAREST = "Blockwise codes are the nearest ones"
NEAREST_CODES = Difference(_NEAREST, "the original snaps to a grid that has no zero", 0.03)
NEAREST_SCALES = Difference(_NEAREST, "a few codes stand for a neighbouring value", 5e-3)
STATE_CODES = Difference(_NEAREST, "so are those of 8-bit optimizer state", 6e-3)
OFFSET = Difference("offset is summed in `float64`", "it is the same on every device", 1e-5)
TABLES = Difference("Tables may differ in the last bit", "they need no SciPy", 1e-6)
_SUMS = "Products sum in another order"
STRICT = Difference(_SUMS, "float32 sums are not associative", 1e-6)
FAST_F16 = Difference(_SUMS, "the original rounds the decoded weight to float16 first", 1e-3)
FAST_BF16 = Difference(_SUMS, "the original rounds the decoded weight to bfloat16 first", 8e-3)
REPACKING = Difference(
    "never repacks",
    "with AVX-512 BF16 the original infers in bfloat16, needs rows in multiples of 32,"
    " and takes gemv_4bit's weight to be repacked",
    8e-3,
)
INT8_CODES = Difference("codes from `float32` weights can differ by one", "no float16 step", 0.01)
INT8_SCALE = Difference("exactly 1/127²", "the original's constant is 1.8e-5 too large", 5e-5)
INT8_SCALE_16 = Difference("exactly 1/127²", "that decides some 16-bit roundings", 8e-3)
INT8_TRAINING = Difference(
    "int8 computes alike in training and evaluation",
    "on a CPU the original leaves the input unquantized while it trains",
    0.015,
)
_STEPS = "Steps are computed in `float32` and rounded once"
STEP = Difference(_STEPS, "the same bits on every backend", 2e-5)
STEP_16 = Difference(_STEPS, "a last bit of float32 can decide a 16-bit rounding", 5e-3)

# Calls on which the original raises or is wrong.
SHAPES = Difference("Shapes are kept", "the original adds or swaps dimensions")
BLOCKS_CROSS_ROWS = Difference("Blocks may cross rows", "its AVX-512 decoder assumes they do not")
WORKS_ON_CPU = Difference("work on a CPU", "the original has no CPU kernel for these")
NAN = Difference("a NaN spoils only its block", "the original's mean scale spreads it")
ZERO_BLOCKS = Difference("A block of zeros has the scale 0", "a short one has 1e-38 there")
INT8_ANY_RANK = Difference("for input of any rank", "the original assumes 2 or 3 dimensions")
INT8_RANGE = Difference("values such as 1e5 and 1e-8 survive", "float16 cannot hold them")
OWN_STATE = Difference("load their own `state_dict`", "the original's refuse it")
AUTOCAST = Difference("the output has the autocast type", "as a plain linear layer's does")
CASTS = Difference("never recasts the bias", "the original loses its precision for good")
MATMUL_OUT = Difference("`out=` works on `matmul`", "the original ignores it")
OUTLIER_OUTPUT = Difference("`OutlierAwareLinear` returns", "the original's returns None")
TRACED_FEATURES = Difference("`OutlierTracer` gives features", "the original gives tokens too")
UNSIGNED_MAPS = Difference("unsigned maps with fewer exponent bits", "the original miscounts them")
PICKLED_CLASS = Difference("A pickled `Params4bit` keeps its class", "the original's does not")
PYTORCH_LARS = Difference("`PytorchLARS` runs without momentum, and in 16 bits", "there it raises")
OVERRIDES = Difference("An override follows its parameter", "the original goes by its position")
LAMB_NORM = Difference("LAMB's norm includes the bias correction", "as the original's on a GPU")
ADEMAMIX_32 = Difference("`AdEMAMix32bit` works", "the original's state lacks a row")
SGD_OPTIONS = Difference("honour `nesterov` and `dampening`", "the original ignores them")
CLIPPING = Difference("8-bit LAMB and LARS clip", "the two widths must agree")

# Calls that ours refuses.
CHECKED_STATE = Difference("checks keys, types and lengths", "the original reads past the end")
GEMV_FLAGS = Difference("refuses `transposed_A`", "the original ignores them")
REFUSED_OPTIONS = Difference("These raise", "an option is honoured or refused, never ignored")

# Parameters that ours adds or gives another default, and the manual's words for that.
OTHER_PARAMETERS = {
    "MatmulLtState": (
        {"threshold", "has_fp16_weights", "is_training", "use_pool", "has_accumulated_gradients"},
        "`MatmulLtState` takes its flags as arguments",
    ),
    "Embedding": ({"dtype"}, "`Embedding` takes a `dtype`"),
    "MatMul8bitFp.forward": ({"state"}, "`MatMul8bitFp` defaults to a new state"),
}


def product(dtype):
    return {torch.float32: STRICT, torch.float16: FAST_F16, torch.bfloat16: FAST_BF16}[dtype]


def int8_scale(dtype):
    return INT8_SCALE if dtype == torch.float32 else INT8_SCALE_16


def step(dtype):
    return STEP if dtype == torch.float32 else STEP_16
