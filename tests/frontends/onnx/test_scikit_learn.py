import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import preprocessing
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline

from tests.passes.frontends import optimize_onnx

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FEATURES = np.random.default_rng(0).normal([5, -2, 0, 40], [1, 0.1, 30, 4], (60, 4)).astype(np.float32)
LABELS = np.arange(60) % 3


def optimized(*steps, **options):
    pipeline = make_pipeline(*steps).fit(FEATURES, LABELS)
    plain = {"zipmap": False} if hasattr(steps[-1], "predict_proba") else None
    return optimize_onnx(to_onnx(pipeline, FEATURES, options=plain), {"X": FEATURES}, **options)


@pytest.mark.parametrize("scaler", ["StandardScaler", "MinMaxScaler", "RobustScaler", "MaxAbsScaler"])
@pytest.mark.parametrize(
    "estimator",
    [
        MLPClassifier(8, max_iter=5),
        MLPRegressor(hidden_layer_sizes=8, max_iter=5),
        LogisticRegression(),
        LinearRegression(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scaler_folds_into_the_first_layer(scaler, estimator):
    result = optimized(getattr(preprocessing, scaler)(), estimator, ready_for="float32")
    assert (result.kinds[0], result.fates[0]) == ("input scaling", "folded")
    assert result.count("Scaler") == result.count("mul") == 0


def test_scaler_of_unlike_features_stays_before_a_layer_that_could_be_quantized():
    network = optimized(preprocessing.StandardScaler(), MLPClassifier(8, max_iter=5))
    linear = optimized(preprocessing.StandardScaler(), LogisticRegression())
    assert (network.fates[0], linear.fates[0]) == ("raw-features", "folded")


def test_quantile_transform_stays_and_the_scaler_behind_it_folds():
    quantiles = preprocessing.QuantileTransformer(n_quantiles=10)
    alone = optimized(quantiles, MLPClassifier(8, max_iter=5))
    scaled = optimized(quantiles, preprocessing.StandardScaler(), MLPClassifier(8, max_iter=5))
    assert (alone.fates, scaled.fates) == ([], ["folded"])
    assert scaled.operators.total() <= alone.operators.total()


def test_normalizer_is_an_l2_norm():
    result = optimized(preprocessing.Normalizer(), LinearRegression(), target="cpu")
    assert (result.kinds, result.fates) == (["L2 norm"], ["fused"])
