"""The compiled kernels against TensorFlow's ops in float64, on each instruction set that this processor has."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

from resnet.model.kernels import gradients, library
from resnet.model.kernels.ops import Features, Norm
from resnet.training.optimizer import Optimizer
from tests.gradients import assert_close, with_gradients
from tests.learners import KERNEL_SETS, make_learner, random_batch, resolved_run, update, values_of

EPSILON = 1e-5


@pytest.fixture(scope="module", params=KERNEL_SETS)
def kernels(request):
    return library.load(request.param)


def plain_convolution(x, kernel, stride):
    margin = [kernel.shape[0] // 2] * 2
    return tf.nn.conv2d(tf.pad(x, [[0, 0], margin, margin, [0, 0]]), kernel, stride, "VALID")


def check_convolution(kernels, shape, filters, size, stride):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=shape), generator.normal(size=(size, size, shape[-1], filters))
    exact = with_gradients(functools.partial(plain_convolution, stride=stride), *inputs, dtype="float64")
    ours = functools.partial(gradients.convolve, kernels, stride=stride)
    assert_close(with_gradients(ours, *inputs), exact, 3e-5)


@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 19), st.integers(1, 19), st.integers(1, 70)),
    filters=st.integers(1, 70),
    size=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 3),
)
@example(shape=(1, 1, 1, 8), filters=8, size=3, stride=2)  # some phases have no pixels
@example(shape=(2, 9, 9, 600), filters=530, size=1, stride=2)  # several blocks in each direction
@example(shape=(3, 60, 60, 12), filters=20, size=3, stride=1)  # the kernel's gradient is summed in parts
def test_any_convolution(kernels, shape, filters, size, stride):
    check_convolution(kernels, shape, filters, size, stride)


@pytest.mark.parametrize(
    ("shape", "filters"),
    [((16, 14, 14, 64), 80), ((6, 9, 13, 272), 64), ((1, 23, 30, 64), 272), ((35, 3, 4, 64), 64), ((7, 33, 8, 96), 64)],
)
def test_the_shapes_that_take_winograds_method(kernels, shape, filters):
    check_convolution(kernels, shape, filters, 3, 1)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 2)])
@pytest.mark.parametrize(("channels", "density"), [(8, 0.3), (72, 0), (328, 0.3)])
def test_skipping_zeros_changes_no_bit(kernels, size, stride, channels, density):
    """Zeros are skipped only for multiples of 64 filters, so one filter more gives the dense product."""
    generator = np.random.default_rng(0)

    def noise(*shape):
        return tf.constant(generator.normal(size=shape), tf.float32)

    x = noise(2, 12, 16, channels).numpy() * (generator.random((2, 12, 16, channels)) < density)
    x[1, 2, 4, 5] = np.nan
    kernel, dy, bias = noise(size, size, channels, 129), noise(2, 12 // stride, 16 // stride, 129), noise(129)

    def results(x, kernel, dy, bias):
        y = kernels.convolve_packed(x, kernels.pack(kernel, False), stride, None, dy, bias, "relu")
        return y, kernels.convolve(x, kernel, stride).values, kernels.gradients(x, kernel, dy, stride)[-1]

    sparse = results(tf.constant(x), kernel[..., :128], dy[..., :128], bias[:128])
    for found, dense in zip(sparse, results(tf.constant(x), kernel, dy, bias), strict=True):
        assert np.isnan(found).any()
        np.testing.assert_array_equal(found, dense[..., :128])


def plain_norm(x, gamma, beta, moving, moments):
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    if moving:
        mean, variance = (tf.cast(each, x.dtype) for each in moving_for(gamma))
    else:
        moments += [mean, np.var(x, (0, 1, 2), ddof=1)]
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, EPSILON)


def moving_for(gamma):
    return [tf.linspace(-1.0, 2.0, len(gamma)), tf.linspace(3.0, 0.5, len(gamma))]


def our_norm(gamma, beta, moving):
    return gradients.BatchNorm(gamma, beta, EPSILON, moving_for(gamma) if moving else None)


def plain_block(kind, x, weights, strides, projects, moving):
    moments = []

    def unit(x, number):
        gamma, beta, kernel = weights[number]
        if kind == "preactivation":
            return plain_convolution(tf.nn.relu(plain_norm(x, gamma, beta, moving, moments)), kernel, strides[number])
        x = tf.nn.relu(x) if number > projects else x
        return plain_norm(plain_convolution(x, kernel, strides[number]), gamma, beta, moving, moments)

    shortcut = unit(x, 0) if projects else x
    y = shortcut + functools.reduce(unit, range(projects, len(weights)), x)
    if kind != "preactivation":
        return tf.nn.relu(y), moments
    return y, moments, [] if moving else tf.nn.moments(y, [0, 1, 2])


def our_block(kernels, kind, x, weights, strides, projects, moving):
    used = [
        (our_norm(gamma, beta, moving), gradients.Convolution(kernels, kernel, stride))
        for (gamma, beta, kernel), stride in zip(weights, strides, strict=True)
    ]
    units = used[0] if projects else None, used[projects:]
    if kind == "preactivation":
        y = gradients.preactivation_block(*units, Features(x))
    else:
        y = Features(gradients.residual_block(*units, x, x if kind == "standard" else tf.identity(x)))
    moments = [] if y.moments is None else tf.unstack(y.moments)
    return y.values, [] if moving else [norm.statistics for norm, _ in used], moments


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("kind", ["preactivation", "standard", "standard with a shortcut of its own"])
@pytest.mark.parametrize(
    ("shape", "units", "projects"),
    [
        ((3, 9, 7, 20), [(1, 20, 5, 1), (3, 5, 5, 1), (1, 5, 20, 1)], False),
        ((2, 11, 12, 6), [(1, 6, 40, 2), (1, 6, 10, 1), (3, 10, 10, 2), (1, 10, 40, 1)], True),
        ((2, 11, 12, 6), [(1, 6, 12, 2), (3, 6, 12, 2), (3, 12, 12, 1)], True),
        ((4, 12, 12, 64), [(3, 64, 64, 1), (3, 64, 64, 1)], False),
        ((2, 9, 9, 530), [(1, 530, 270, 1), (1, 270, 530, 1)], False),
    ],
)
def test_a_block_equals_its_layers(kernels, kind, shape, units, projects, moving):
    """A unit is its size, channels, filters and stride."""
    generator = np.random.default_rng(0)
    inputs = [generator.normal(3, 2, shape)]
    for size, channels, filters, _ in units:
        gamma, beta = generator.normal(size=(2, channels if kind == "preactivation" else filters))
        inputs += [gamma, beta, generator.normal(size=(size, size, channels, filters)) / size / channels**0.5]

    def run(block, x, *flat):
        weights = [flat[n : n + 3] for n in range(0, len(flat), 3)]
        return block(kind, x, weights, [unit[-1] for unit in units], projects, moving)

    exact = with_gradients(functools.partial(run, plain_block), *inputs, dtype="float64")
    ours = with_gradients(functools.partial(run, functools.partial(our_block, kernels)), *inputs)
    assert_close(ours, exact, 1e-4)


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("shape", [(3, 1, 1, 3), (2, 9, 8, 20), (3, 12, 7, 77)])
def test_the_stems_pool_equals_its_layers(kernels, shape, moving):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=shape), *generator.normal(size=(2, shape[-1]))

    def plain(x, gamma, beta):
        padded = tf.pad(tf.nn.relu(plain_norm(x, gamma, beta, moving, [])), [[0, 0], [1, 1], [1, 1], [0, 0]])
        return tf.nn.max_pool2d(padded, 3, 2, "VALID")

    def ours(x, gamma, beta):
        return gradients.norm_pool(kernels, our_norm(gamma, beta, moving), x)

    assert_close(with_gradients(ours, *inputs), with_gradients(plain, *inputs, dtype="float64"), 1e-4)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 13), st.integers(1, 13), st.sampled_from([3, 16, 21, 48, 272])),
    filters=st.sampled_from([1, 16, 27, 80]),
    size=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    function=st.sampled_from(["none", "relu", "gelu", "gelu_tanh"]),
    has_norm=st.booleans(),
)
@example(shape=(2, 9, 6, 272), filters=80, size=3, stride=1, function="relu", has_norm=True)  # Winograd's method
@example(shape=(2, 9, 6, 600), filters=530, size=1, stride=1, function="gelu", has_norm=False)  # several blocks
def test_a_packed_convolution_with_all_that_is_folded_in(kernels, shape, filters, size, stride, function, has_norm):
    generator, channels = np.random.default_rng(0), shape[-1]
    x, table, bias = (generator.normal(size=sides) for sides in (shape, (4, channels), filters))
    kernel = generator.normal(size=(size, size, channels, filters)) / size / channels**0.5
    sums = plain_convolution(np.maximum((x - table[0]) * table[1] + table[2], 0) if has_norm else x, kernel, stride)
    addend = generator.normal(size=sums.shape)
    sums += bias + addend
    functions = {"none": tf.identity, "relu": tf.nn.relu, "gelu": tf.nn.gelu}
    exact = tf.nn.gelu(sums, approximate=True) if function == "gelu_tanh" else functions[function](sums)

    x, table, bias, kernel, addend = (tf.constant(each, tf.float32) for each in (x, table, bias, kernel, addend))
    winograd = (size, stride) == (3, 1) and channels % 16 == filters % 16 == 0 and "gelu" not in function
    norm, packed = Norm(table) if has_norm else None, kernels.pack(kernel, winograd)
    found = kernels.convolve_packed(x, packed, stride, norm, addend, bias, function)
    np.testing.assert_allclose(found, exact, atol=3e-5 * np.abs(sums).max())


@pytest.mark.parametrize("pixels", [1, 2, 65, 200_000])
def test_the_variance_survives_a_far_mean_and_a_stray_first_pixel(kernels, pixels):
    x = np.random.default_rng(0).normal([0, 1e4, 5, 7], [1, 1, 1, 0], (1, 1, pixels, 4)).astype(np.float32)
    x[0, 0, 0, 2] = 300
    _, mean, variance = kernels.norm(Features(x), tf.ones(4), tf.zeros(4), EPSILON)
    exact = x.mean((0, 1, 2), float)
    assert (abs(mean.numpy() - exact) <= 1e-7 * abs(exact) + 1e-6 * x.std((0, 1, 2), float)).all()
    np.testing.assert_allclose(variance, x.var((0, 1, 2), float, ddof=min(1, pixels - 1)), rtol=1e-4)


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (np.nan, {}),
        (np.inf, {}),
        (np.nan, {"architecture": "v1.5", "freeze_bn": True, "freeze_stages": 1}),
        (np.inf, {"architecture": "vit", "resnet_size": 1, "width": 8, "image_size": 48}),
    ],
    ids=str,
)
def test_a_broken_pixel_is_not_hidden(kernels, value, settings):
    learner, batch = make_learner(cpu_kernels=kernels.instruction_set, **settings), random_batch(0)
    before = values_of(learner)
    batch.images[1, 20, 20, 0] = value
    assert not update(learner, batch).applied
    np.testing.assert_equal(values_of(learner), before)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"resnet_size": 50},
        {"freeze_bn": True},
        {"freeze_stages": 2},
        {"freeze_stages": 2, "freeze_bn": True},
        {"batch_size": 2},
        {"architecture": "v1.5"},
        {"architecture": "resnetd", "resnet_size": 26, "freeze_bn": True},
        {"architecture": "v1.5", "freeze_stages": 2, "freeze_bn": True},
        {"architecture": "dinov2", "resnet_size": 2, "width": 24, "image_size": 48},
        {"architecture": "dinov2", "resnet_size": 2, "width": 24, "image_size": 48, "freeze_stages": 1},
        {"architecture": "siglip", "resnet_size": 2, "width": 24, "image_size": 48, "freeze_stages": 1},
    ],
    ids=str,
)
def test_an_update_equals_that_on_tensorflows_ops(kernels, settings):
    changes = []
    for choice in ("tensorflow", kernels.instruction_set):
        learner = make_learner(cpu_kernels=choice, global_batch_size=4, **settings)
        before, size = values_of(learner), settings.get("batch_size", 4)
        assert update(learner, *(random_batch(seed, size) for seed in range(4 // size))).applied
        changes.append(np.concatenate([(value - before[name]).ravel() for name, value in values_of(learner).items()]))
    assert 0 < np.linalg.norm(changes[1] - changes[0]) < 1e-3 * np.linalg.norm(changes[0])


@pytest.mark.parametrize("rule", ["mom", "adamw"])
@pytest.mark.parametrize("count", [1, 17, 100_003])
def test_the_fused_update_gives_the_bits_of_tensorflows_and_leaves_a_snapshot_alone(kernels, count, rule):
    start, *gradients = np.random.default_rng(0).normal(size=(4, count)).astype(np.float32)
    results, scales = [], np.float32(10) ** -(np.arange(count, dtype=np.float32) % 25)  # some squares underflow
    for fused in (None, kernels):
        variable = tf.Variable(start)
        optimizer = Optimizer(resolved_run(optimizer=rule, weight_decay=0.03), {"a/kernel": variable}, fused)
        apply, snapshot = tf.function(optimizer.apply, autograph=False), variable.value()
        for number, gradient in enumerate(gradients, start=1):
            apply({"a/kernel": gradient * scales}, tf.constant(0.3), tf.constant(float(number)))
        np.testing.assert_array_equal(snapshot, start)
        results.append([variable.numpy(), *(slot["a/kernel"].numpy() for slot in optimizer.slots.values())])
    np.testing.assert_array_equal(*results)
    assert (results[0][0] != start).any()


def test_results_do_not_depend_on_timing(kernels):
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(8, 28, 28, 64)), generator.normal(size=(3, 3, 64, 64))
    for stride in (1, 2):
        convolve = functools.partial(gradients.convolve, kernels, stride=stride)
        assert len({b"".join(map(bytes, map(np.array, with_gradients(convolve, *inputs)))) for _ in range(10)}) == 1


@pytest.mark.parametrize(
    ("x", "kernel", "more", "message"),
    [
        ((1, 4, 4, 3), (3, 3, 5, 2), {}, "fit the channels"),
        ((1, 4, 4, 3), (2, 2, 3, 2), {}, "square, odd"),
        ((0, 4, 4, 3), (1, 1, 3, 2), {}, "some data"),
        ((1, 4, 4, 3), (1, 1, 3, 2), {"norm": (4, 2)}, r"needs \[4,3\], not \[4,2\]"),
        ((1, 4, 4, 3), (1, 1, 3, 2), {"addend": (1, 4, 4, 3)}, r"needs \[1,4,4,2\]"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(kernels, x, kernel, more, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        kernels.convolve(tf.ones(x), tf.ones(kernel), 1, **{name: tf.ones(shape) for name, shape in more.items()})
