"""The operators of ai.onnx.ml, against onnxruntime."""

import numpy as np
import pytest
from import_client import RefusalError
from onnx_nodes import Fed, agrees, integers, normal, one_node, run

ML = "ai.onnx.ml::"
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def floats(count):
    return normal(count).tolist()


def whole_features():
    """They often equal a threshold, and some are missing."""
    x = integers(np.int8, 41, 4, low=-1, high=2).astype(np.float32)
    return Fed(np.where(normal(41, 4) > 1, np.nan, x))


def forest(prefix, ids, weights=normal):
    """Six trees of three branches, whose leaves weigh each of `ids`."""
    leaves = [(tree, node, id_) for tree in range(6) for node in (2, 3, 5, 6) for id_ in ids]
    return {
        "nodes_treeids": np.repeat(range(6), 7),
        "nodes_nodeids": [*range(7)] * 6,
        "nodes_modes": [
            m for mode in MODES for m in [mode, mode, "LEAF", "LEAF", MODES[0], "LEAF", "LEAF"]
        ],
        "nodes_truenodeids": [1, 2, 0, 0, 5, 0, 0] * 6,
        "nodes_falsenodeids": [4, 3, 0, 0, 6, 0, 0] * 6,
        "nodes_featureids": np.random.randint(4, size=42),
        "nodes_values": np.random.randint(-1, 2, 42).astype(float),
        "nodes_missing_value_tracks_true": np.random.randint(2, size=42),
        f"{prefix}_weights": weights(len(leaves)).tolist(),
    } | {
        f"{prefix}_{name}": each
        for name, each in zip(["treeids", "nodeids", "ids"], zip(*leaves, strict=True), strict=True)
    }


def test_preprocessing(koila):
    x = Fed(normal(5, 4) * np.arange(5, dtype=np.float32)[:, None])
    agrees(koila, ML + "Scaler", [x], offset=floats(4), scale=floats(4))
    for norm in "MAX", "L1", "L2":
        agrees(koila, ML + "Normalizer", [x], norm=norm)
    agrees(
        koila,
        ML + "Imputer",
        [whole_features()],
        imputed_value_floats=floats(4),
        replaced_value_float=np.nan,
    )
    agrees(koila, ML + "FeatureVectorizer", [x, x], inputdimensions=[3, 5])
    ids = Fed(integers(np.int64, 9, 2, low=0, high=5))
    agrees(koila, ML + "Imputer", [ids], imputed_value_int64s=[7], replaced_value_int64=2)
    agrees(koila, ML + "OneHotEncoder", [ids], cats_int64s=[3, 1, 4])
    agrees(
        koila,
        ML + "LabelEncoder",
        [ids],
        keys_int64s=[3, 1],
        values_floats=[0.5, 2.0],
        default_float=9.0,
        default_string="_Unused",
    )
    agrees(
        koila,
        ML + "LabelEncoder",
        [whole_features()],
        keys_floats=[1.0, -1.0],
        values_int64s=[5, 6],
    )


def test_an_unknown_category_is_an_error_where_the_model_says_so(koila):
    agrees(koila, ML + "OneHotEncoder", [Fed(np.array([3, 1, 1]))], cats_int64s=[3, 1], zeros=0)
    with pytest.raises(RefusalError):
        run(
            koila,
            *one_node(ML + "OneHotEncoder", [Fed(np.array([3, 2]))], cats_int64s=[3, 1], zeros=0),
        )


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(koila, transform):
    x = [Fed(normal(9, 4))]
    settings = {"coefficients": floats(12), "intercepts": floats(3), "post_transform": transform}
    agrees(koila, ML + "LinearClassifier", x, "label y", classlabels_ints=[7, 2, 5], **settings)
    agrees(koila, ML + "LinearRegressor", x, targets=3, **settings)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "SIGMOID", "RBF"])
def test_support_vector_machines(koila, kernel):
    x = [Fed(normal(9, 4))]
    settings = {
        "kernel_type": kernel,
        "kernel_params": [0.2, 0.5, 3.0],
        "support_vectors": floats(24),
    }
    agrees(
        koila, ML + "SVMRegressor", x, n_supports=6, coefficients=floats(6), rho=[0.1], **settings
    )
    for counts in [4, 2], [1, 2, 2, 1]:
        n = len(counts)
        model = {
            "coefficients": floats(6 * (n - 1)),
            "rho": floats(n * (n - 1) // 2),
            "vectors_per_class": counts,
            "classlabels_ints": [7, 2, 5, 3][:n],
        }
        agrees(koila, ML + "SVMClassifier", x, "label y", **model, **settings)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressors(koila, aggregate):
    settings = forest("target", [0, 1]) | {"n_targets": 3, "base_values": [0.5, 2.0, 0.0]}
    step = agrees(
        koila,
        ML + "TreeEnsembleRegressor",
        [whole_features()],
        aggregate_function=aggregate,
        **settings,
    )
    assert step.chunks > 1


def test_tree_classifiers(koila):
    def classifies(labels, trees, **settings):
        x = [whole_features()]
        agrees(
            koila,
            ML + "TreeEnsembleClassifier",
            x,
            "label y",
            classlabels_int64s=labels,
            **trees,
            **settings,
        )

    classifies(
        [7, 2, 5], forest("class", [0, 1, 2]), post_transform="SOFTMAX", base_values=floats(3)
    )
    classifies([7, 2], forest("class", [0]), post_transform="LOGISTIC", base_values=[0.3])
    classifies([7, 2], forest("class", [0]))


def test_a_forest_of_two_classes_gives_both_probabilities(koila):
    """As scikit-learn does. onnxruntime 1.26 makes the first one negative."""
    trees = forest("class", [0], lambda count: np.full(count, 0.05))
    node = [ML + "TreeEnsembleClassifier", [whole_features()], "label y"]
    step = run(koila, *one_node(*node, classlabels_int64s=[7, 2], **trees))
    np.testing.assert_allclose(step.tensors["output/y"], [[0.7, 0.3]] * 41, rtol=1e-6)
    assert step.tensors["output/label"].tolist() == [7] * 41


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0, 5, 0, 0] * 6}, "cycle"),
        ({"nodes_truenodeids": [9] * 42}, "has no node 9"),
        ({"nodes_featureids": [4] * 42}, "has no feature 4"),
        ({"nodes_values": [1.0]}, "has 1 entries, not 42"),
        ({"n_targets": 1 << 40}, "targets must be"),
    ],
)
def test_a_damaged_forest_is_refused(koila, damage, message):
    settings = forest("target", [0]) | {"n_targets": 1} | damage
    with pytest.raises(RefusalError, match=message):
        run(koila, *one_node(ML + "TreeEnsembleRegressor", [whole_features()], **settings))


def test_one_score_under_the_second_class_is_refused(koila):
    settings = forest("class", [1]) | {"classlabels_int64s": [0, 1]}
    node = one_node(ML + "TreeEnsembleClassifier", [whole_features()], "label y", **settings)
    with pytest.raises(RefusalError, match="second class"):
        run(koila, *node)


def test_maps_of_probabilities_come_as_a_tensor(koila):
    x = normal(3, 2)
    step = run(koila, *one_node(ML + "ZipMap", [Fed(x)], classlabels_int64s=[7, 2]))
    np.testing.assert_array_equal(step.tensors["output/y"], x)
    assert any("a column for each label" in note for note in step.notes)
